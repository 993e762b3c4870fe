// The places of a group's rows and results in quantize_groups, shared by the CPU and CUDA kernels.
#pragma once

#include "common/operand.h"

namespace fp8k {
namespace {

FP8K_INLINE int64_t first_row_of(const fp8k_quantize_groups_args& args, int64_t group) {
  return args.group_rows ? group * args.group_rows : args.bounds[group];
}

FP8K_INLINE int64_t rows_of(const fp8k_quantize_groups_args& args, int64_t group) {
  const int64_t count = args.bounds[group + 1] - args.bounds[group];
  return count && args.group_rows ? args.group_rows : count;
}

FP8K_INLINE int64_t scale_slot_of(const fp8k_quantize_groups_args& args, int64_t group) {
  return FP8K_GROUP_SLOT(first_row_of(args, group), group, FP8K_SCALE_UNIT);
}

template <class T>
FP8K_INLINE T* offset_or_null(T* base, int64_t count) {
  return base ? base + count : nullptr;
}

// Returns the group as a matrix of its own.
FP8K_INLINE fp8k_quantize_operand_args matrix_of(const fp8k_quantize_groups_args& args,
                                                 int64_t group) {
  const auto bytes = [](fp8k_dtype dtype) { return dtype == FP8K_FLOAT32 ? 4 : 2; };
  const int64_t first = first_row_of(args, group), slot = scale_slot_of(args, group);
  const int64_t at = FP8K_GROUP_SLOT(first, group, FP8K_DATA_UNIT) * FP8K_DATA_UNIT * args.cols;
  fp8k_quantize_operand_args own = {};
  own.x = static_cast<char*>(const_cast<void*>(args.x)) + first * args.cols * bytes(args.dtype);
  own.dtype = args.dtype;
  own.rows = rows_of(args, group);
  own.cols = args.cols;
  own.format = args.format;
  own.scaling = args.scaling;
  own.margin = args.margin;
  own.power_of_two = args.power_of_two;
  own.delayed_scale = offset_or_null(args.delayed_scale, group * args.history_stride);
  own.padded_rows = args.is_padded ? ceil_div(own.rows, FP8K_DATA_UNIT) * FP8K_DATA_UNIT : own.rows;
  own.for_tensor_cores = args.for_tensor_cores;
  own.along[0] = {offset_or_null(args.along[0].data, at),
                  offset_or_null(args.along[0].scale_inv, slot * args.scales_per_slot[0])};
  own.along[1] = {offset_or_null(args.along[1].data, at),
                  offset_or_null(args.along[1].scale_inv, slot * args.scales_per_slot[1])};
  own.stats = offset_or_null(args.stats, group * args.stats_stride);
  own.pending = offset_or_null(args.pending, group * args.history_stride);
  own.column_sums = offset_or_null(static_cast<char*>(args.column_sums),
                                   group * args.cols * bytes(args.sums_dtype));
  own.sums_dtype = args.sums_dtype;
  return own;
}

}  // namespace
}  // namespace fp8k
