// Quantizes a matrix of every expert, with one call of fp8k_quantize_groups.
#pragma once

#include "cast.h"
#include "expert_rows.h"

namespace fp8ext {
namespace {

// The experts' matrices, quantized for GEMMs that contract one axis. The sizes of its two tensors
// do not depend on how the rows are shared out, so torch.compile knows them.
class GroupOperands {
 public:
  // `transposed` data is laid out for tensor cores. `group_rows` is 0 for tokens.
  GroupOperands(const LayerSettings& settings, Role role, int axis, bool transposed,
                const ExpertRows& rows, int64_t group_rows, int64_t cols, const Tensor& like)
      : is_padded(like.is_cuda() && role != kWeight),
        slot_(settings, role, axis, FP8K_SCALE_UNIT, cols),
        rows_(rows),
        group_rows_(group_rows),
        is_transposed_(transposed && axis == 0),
        like_(like) {
    slot_.has_tensor_core_scales = transposed && slot_.has_blocks();
    scales_per_slot = round_up(Cast::scale_count(slot_), 256 / sizeof(float));  // for cuBLASLt
    const int64_t all = group_rows ? rows.experts * group_rows : rows.total();
    bytes_ = FP8K_GROUP_SLOT(all, rows.experts, FP8K_DATA_UNIT) * FP8K_DATA_UNIT * cols;
    scales_ = FP8K_GROUP_SLOT(all, rows.experts, FP8K_SCALE_UNIT) * scales_per_slot;
  }

  // Makes room for the results, and has `args` write to it.
  void allocate_for(fp8k_quantize_groups_args& args) {
    data = allocate({bytes_}, at::kByte, like_);
    scale_inv = allocate({scales_}, at::kFloat, like_);
    args.along[slot_.axis] = {data.data_ptr<uint8_t>(), scale_inv.data_ptr<float>()};
    args.scales_per_slot[slot_.axis] = scales_per_slot;
    args.is_padded = is_padded;
  }

  void take(const Tensor& earlier_data, const Tensor& earlier_scale_inv) {
    checked("the FP8 data", data = earlier_data, at::kByte, bytes_, like_);
    floats("scale_inv", scale_inv = earlier_scale_inv, scales_, like_);
  }

  Operand operator[](int64_t expert) const {
    const int64_t first = group_rows_ ? expert * group_rows_ : rows_.first(expert);
    const int64_t count = group_rows_ ? group_rows_ : rows_.count(expert);
    const int64_t top = FP8K_GROUP_SLOT(first, expert, FP8K_DATA_UNIT) * FP8K_DATA_UNIT;
    const int64_t slot = FP8K_GROUP_SLOT(first, expert, FP8K_SCALE_UNIT);
    Operand q = slot_;
    q.shape[0] = is_padded ? round_up(count, FP8K_DATA_UNIT) : count;
    (is_transposed_ ? q.data_t : q.data) = part_of(data, top * q.shape[1], q.numel());
    q.scale_inv = part_of(scale_inv, slot * scales_per_slot, Cast::scale_count(q));
    return q;
  }

  const bool is_padded;
  int64_t scales_per_slot;
  Tensor data, scale_inv;

 private:
  Operand slot_;  // a matrix as tall as a slot of scales, without data
  const ExpertRows& rows_;
  int64_t group_rows_, bytes_, scales_;
  bool is_transposed_;
  const Tensor& like_;
};

// The experts' fp8_state, which they may lack, and their statistics.
class GroupState {
 public:
  GroupState(const MaybeTensor& state, const Tensor& stats, int64_t experts, const Tensor& like)
      : width_(state ? state->size(-1) : 0),
        history_(floats("fp8_state", state, experts * kRoles * width_, like)),
        stats_(floats("the statistics", stats, experts * kRoles * FP8K_STATS_SIZE, like)) {
    TORCH_CHECK_VALUE(!state || width_ > FP8K_STATE_RING,
                      "fp8_state is too small to hold an amax history");
  }

  // Returns the arguments for casts of `role`, but for the matrix and its results.
  fp8k_quantize_groups_args args_for(const LayerSettings& settings, Role role,
                                     bool record_amax) const {
    fp8k_quantize_groups_args args = {};
    args.format = settings.format_of(role);
    args.scaling = settings.scaling_of(role);
    args.margin = settings.margin;
    args.power_of_two = settings.power_of_two;
    args.for_tensor_cores = settings.cublaslt;
    float* const row = history_ ? history_ + role * width_ : nullptr;
    args.delayed_scale = row && settings.delayed ? row + FP8K_STATE_SCALE : nullptr;
    args.pending = row && record_amax ? row + FP8K_STATE_PENDING : nullptr;
    args.history_stride = kRoles * width_;
    args.stats = role == kWeight ? nullptr : stats_ + int(role) * FP8K_STATS_SIZE;
    args.stats_stride = int(kRoles) * FP8K_STATS_SIZE;
    return args;
  }

 private:
  int64_t width_;
  float *history_, *stats_;
};

// Quantizes the contiguous `x`: sorted tokens, or with three dimensions the weights.
void run_quantize_groups(Context& context, fp8k_quantize_groups_args args, const Tensor& x,
                         const Tensor& bounds) {
  args.groups = bounds.numel() - 2;
  args.bounds = static_cast<int64_t*>(checked("the bounds", bounds, at::kLong, bounds.numel(), x));
  args.x = x.data_ptr();
  args.dtype = kernel_dtype(x.scalar_type());
  args.group_rows = x.dim() == 3 ? x.size(1) : 0;
  args.rows = x.dim() == 3 ? x.size(0) * x.size(1) : x.size(0);
  args.cols = x.size(-1);
  Tensor partial_sums;
  if (args.column_sums && x.is_cuda()) {
    const int64_t slots = FP8K_GROUP_SLOT(args.rows, args.groups, FP8K_SCALE_UNIT);
    partial_sums = allocate({slots, args.cols}, at::kFloat, x);
    args.partial_sums = partial_sums.data_ptr<float>();
  }
  const int64_t lines = args.scaling == FP8K_PER_ROW ? args.rows + args.groups * args.cols : 0;
  context.reserve_zeros(FP8K_GROUP_ZEROS(args.groups, lines), false);
  context.call(fp8k_quantize_groups, &args);
}

}  // namespace
}  // namespace fp8ext
