// Threads share the work of a large group, and take small groups whole.
#include "common/groups.h"
#include "cpu/parallel.h"

fp8k_error fp8k::validate(const fp8k_quantize_groups_args& args) {
  if (fp8k_error error = check_sizes(args.rows, args.cols)) return error;
  if (fp8k_error error = check_sizes(args.groups, args.group_rows)) return error;
  if (fp8k_error error = check_margin(args.margin)) return error;
  if (args.group_rows && args.groups * args.group_rows != args.rows) {
    return "groups of one size must cover the rows";
  }
  if (args.groups == 0 || args.cols == 0) return kNothingToDo;
  if (!args.along[0].data && !args.along[1].data) return "the FP8 data has no output";
  const bool is_delayed = args.delayed_scale || args.pending;
  return is_delayed && args.scaling != FP8K_PER_TENSOR ? "delayed scaling takes no blocks"
                                                       : nullptr;
}

fp8k_error fp8k::cpu::quantize_groups(const fp8k_context& context,
                                      const fp8k_quantize_groups_args& args) {
  for (int64_t group = 0; group < args.groups; ++group) {
    if (args.bounds[group] < 0 || args.bounds[group] > args.bounds[group + 1]) {
      return "the groups' bounds do not ascend";
    }
  }
  if (first_row_of(args, args.groups) > args.rows) return "the groups end after the rows";
  std::atomic<fp8k_error> failure{nullptr};
  const auto run = [&](const fp8k_context& threads, int64_t group, bool small) {
    const fp8k_quantize_operand_args own = matrix_of(args, group);
    if ((own.rows * own.cols < 8 * kChunk) != small) return;
    if (own.rows == 0) {
      if (own.column_sums)
        memset(own.column_sums, 0, own.cols * (own.sums_dtype == FP8K_FLOAT32 ? 4 : 2));
    } else if (fp8k_error error = quantize_operand(threads, own)) {
      failure = error;
    }
  };
  fp8k_context alone = context;
  alone.parallel_for = nullptr;
  for_each_item(context, args.groups, args.rows * args.cols / args.groups,
                [&](int64_t group) { run(alone, group, true); });
  for (int64_t group = 0; group < args.groups; ++group) run(context, group, false);
  return failure;
}
