// From tensors to checked pointers and sizes, and back.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <fp8kernels.h>
#include <sys/mman.h>

namespace fp8ext {
namespace {

using at::Tensor;
using MaybeTensor = c10::optional<Tensor>;

fp8k_dtype kernel_dtype(at::ScalarType dtype) {
  if (dtype == at::kFloat) return FP8K_FLOAT32;
  if (dtype == at::kHalf) return FP8K_FLOAT16;
  TORCH_CHECK_TYPE(dtype == at::kBFloat16, "expected float32, float16 or bfloat16, not ", dtype);
  return FP8K_BFLOAT16;
}

fp8k_format kernel_format(int64_t format) {
  TORCH_CHECK_VALUE(format == FP8K_E4M3 || format == FP8K_E5M2, "unknown format ", format);
  return fp8k_format(format);
}

void check_codes(const Tensor& codes) {
  TORCH_CHECK_TYPE(codes.scalar_type() == at::kByte, "codes must be uint8, not ",
                   codes.scalar_type());
}

void check_matrix(const Tensor& x) {
  TORCH_CHECK_VALUE(x.dim() == 2, "a transpose needs 2 dimensions, but the shape is ", x.sizes());
}

// The data of `x`, which must be `count` contiguous elements of `dtype` beside `data`.
void* checked(const char* name, const Tensor& x, at::ScalarType dtype, int64_t count,
              const Tensor& data) {
  TORCH_CHECK_VALUE(x.device() == data.device(), name, " is on ", x.device(),
                    ", but the tensor is on ", data.device(), ". Move both to one device.");
  TORCH_CHECK_TYPE(x.scalar_type() == dtype, name, " must be ",
                   dtype == at::kFloat ? "float32" : c10::toString(dtype), ", not ",
                   c10::toString(x.scalar_type()));
  TORCH_CHECK_VALUE(x.numel() == count, name, " must have ",
                    count == 1 ? "one element" : std::to_string(count) + " elements",
                    ", but its shape is ", x.sizes());
  TORCH_CHECK_VALUE(x.is_contiguous(), name, " must be contiguous");
  return x.data_ptr();
}

float* floats(const char* name, const MaybeTensor& x, int64_t count, const Tensor& data) {
  return x ? static_cast<float*>(checked(name, *x, at::kFloat, count, data)) : nullptr;
}

uint8_t* bytes(const char* name, const MaybeTensor& x, const Tensor& data) {
  return x ? static_cast<uint8_t*>(checked(name, *x, at::kByte, data.numel(), data)) : nullptr;
}

MaybeTensor contiguous(const MaybeTensor& x) { return x ? MaybeTensor(x->contiguous()) : x; }

// A tensor as a matrix of its last dimension by all the others, cut into blocks. In `sizes`, 0
// stands for all the rows or all the columns.
struct Layout {
  int64_t rows = 1, cols = 1;
  fp8k_block block = {};
  at::DimVector scale_shape;
  int64_t scale_count = 1;

  Layout(at::IntArrayRef shape, at::IntArrayRef sizes) {
    TORCH_CHECK_VALUE(sizes.size() == 2 && sizes[0] >= 0 && sizes[1] >= 0, "a bad block: ", sizes);
    const at::IntArrayRef leading = shape.slice(0, std::max<size_t>(shape.size(), 1) - 1);
    for (const int64_t size : leading) rows *= size;
    if (!shape.empty()) cols = shape.back();
    if (sizes[0] == 0 && sizes[1] == 0) return;
    const auto fit = [](int64_t size, int64_t all) {
      return std::max<int64_t>(1, size ? std::min(size, all) : all);
    };
    block = {fit(sizes[0], rows), fit(sizes[1], cols)};
    const int64_t down = (rows + block.rows - 1) / block.rows;
    const int64_t across = (cols + block.cols - 1) / block.cols;
    if (sizes[0] == 1) {
      scale_shape.assign(leading.begin(), leading.end());
    } else {
      scale_shape.push_back(down);
    }
    scale_shape.push_back(across);
    scale_count = down * across;
  }
};

// A large block often comes fresh from the system, and faulting it in 4 KiB at a time takes several
// times as long as the cast. This is only a hint, so its result does not matter.
void prefer_huge_pages(const Tensor& x) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(x.data_ptr());
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + x.nbytes()) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

Tensor allocate(at::IntArrayRef shape, at::ScalarType dtype, const Tensor& beside) {
  Tensor out = at::empty(shape, beside.options().dtype(dtype));
  if (out.is_cpu()) prefer_huge_pages(out);
  return out;
}

}  // namespace
}  // namespace fp8ext
