// The rows of a matrix that is sorted by expert.
#pragma once

#include "tensors.h"

namespace fp8ext {
namespace {

// Returns a contiguous view of the contiguous `x`, from its element `first` on.
Tensor part_of(const Tensor& x, int64_t first, int64_t count) {
  return x.as_strided({count}, {1}, x.storage_offset() + first);
}

Tensor rows_of(const Tensor& x, int64_t first, int64_t count) {
  const int64_t cols = x.sizes().back();
  return x.as_strided({count, cols}, {cols, 1}, x.storage_offset() + first * cols);
}

// Where each expert's rows start. After the last expert's come the rows that go to none.
class ExpertRows {
 public:
  ExpertRows(const Tensor& host_bounds, const Tensor& x, const Tensor& weight)
      : experts(weight.size(0)) {
    check_matrix(x);
    TORCH_CHECK_VALUE(weight.dim() == 3 && weight.numel(), "the experts' weight is ",
                      weight.sizes());
    TORCH_CHECK_VALUE(weight.device() == x.device(), "the weight is on another device");
    TORCH_CHECK_VALUE(host_bounds.is_cpu(), "the experts' bounds must be on the host");
    bounds_ = static_cast<const int64_t*>(
        checked("the experts' bounds", host_bounds, at::kLong, experts + 2, host_bounds));
    TORCH_CHECK_INDEX(bounds_[0] == 0 && bounds_[experts + 1] == x.size(0) &&
                          std::is_sorted(bounds_, bounds_ + experts + 2),
                      "a token is routed to an expert that does not exist: there are ", experts);
  }

  int64_t total() const { return bounds_[experts + 1]; }
  int64_t first(int64_t expert) const { return bounds_[expert]; }
  int64_t count(int64_t expert) const { return bounds_[expert + 1] - bounds_[expert]; }

  // Zeroes the rows of a result that no expert has written.
  void clear_unrouted(const Tensor& out) const {
    if (count(experts)) rows_of(out, first(experts), count(experts)).zero_();
  }

  const int64_t experts;

 private:
  const int64_t* bounds_;
};

}  // namespace
}  // namespace fp8ext
