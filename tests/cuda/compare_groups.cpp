// Compares quantize_groups, which on the CPU is quantize_operand for each group.
#include "harness.h"

namespace {

struct Groups {
  Case c;
  fp8k_scaling scaling;
  std::vector<int64_t> bounds;
  int64_t group_rows = 0;
  int axes = 3;  // a bit for each
  bool for_tensor_cores = true;
  bool has_sums = false;  // of halves, which are exact in any order
  bool has_nan = false;
};

void compare_cast(const Groups& g) {
  const Case& c = g.c;
  const int64_t groups = g.bounds.size() - 1, per_slot = 2 * 128 + c.cols + 128;
  const int64_t bytes = FP8K_GROUP_SLOT(c.rows, groups, FP8K_DATA_UNIT) * FP8K_DATA_UNIT * c.cols;
  const int64_t slots = FP8K_GROUP_SLOT(c.rows, groups, FP8K_SCALE_UNIT);
  Bytes input = (g.has_sums ? halves : mixed)(c.rows * c.cols, c.dtype);
  if (g.has_nan) std::fill_n(input.end() - 4, 4, 0xff);
  const std::string name = ", scaling " + std::to_string(g.scaling);
  compare("groups" + c.name() + name, [&](const fp8k_context& context) {
    Buffer x(input, c.shift * size_of(c.dtype)), partial(slots * c.cols * 4, 0);
    Buffer data[] = {{size_t(bytes), size_t(c.shift)}, {size_t(bytes), size_t(c.shift)}};
    Buffer scale_inv[] = {{size_t(slots * per_slot * 4), 0}, {size_t(slots * per_slot * 4), 0}};
    Buffer sums(groups * c.cols * size_of(c.dtype), 0), stats(groups * FP8K_STATS_SIZE * 4, 0);
    Buffer history(Bytes(groups * 2 * 4), 0);
    history.floats()[2 * (groups - 1)] = 3.3f;  // only the last group has a delayed scale
    fp8k_quantize_groups_args args = {x.data(), c.dtype,         c.rows,      c.cols,
                                      groups,   g.bounds.data(), g.group_rows};
    args.format = c.format;
    args.scaling = g.scaling;
    args.margin = c.rows % 2;
    args.power_of_two = c.cols % 2;
    args.is_padded = !g.group_rows;
    args.for_tensor_cores = g.for_tensor_cores;
    for (int axis = 0; axis < 2; ++axis) {
      if (g.axes >> axis & 1) args.along[axis] = {data[axis].data(), scale_inv[axis].floats()};
      args.scales_per_slot[axis] = per_slot;
    }
    if (g.scaling == FP8K_PER_TENSOR) {
      args.delayed_scale = history.floats();
      args.pending = history.floats() + 1;
      args.history_stride = 2;
    }
    args.stats = stats.floats();
    args.stats_stride = FP8K_STATS_SIZE;
    args.column_sums = g.has_sums ? sums.data() : nullptr;
    args.sums_dtype = c.dtype;
    args.partial_sums = partial.floats();
    check(fp8k_quantize_groups(&context, &args));
    return Buffer::joined(
        {&data[0], &data[1], &scale_inv[0], &scale_inv[1], &sums, &stats, &history});
  });
}

}  // namespace

void compare_groups() {
  // So many tiles that a piece has two.
  const Case wide = {FP8K_BFLOAT16, FP8K_E5M2, 140, 136, 0};
  std::vector<int64_t> many(40, 0);
  many.insert(many.end(), {131, 131, 138});
  compare_cast({wide, FP8K_PER_TENSOR, many, 0, 3, true, true});
  for (const fp8k_scaling scaling :
       {FP8K_PER_ROW, FP8K_PER_TENSOR, FP8K_PER_1X128, FP8K_PER_128X128}) {
    compare_cast({wide, scaling, many});
    const Case odd = {FP8K_FLOAT16, FP8K_E4M3, 21, 133, 1};
    compare_cast({odd, scaling, {0, 3, 3, 21}, 0, 3, false, false, true});
    for (const int axes : {1, 2}) {
      compare_cast({{FP8K_FLOAT32, FP8K_E4M3, 27, 40, 0}, scaling, {0, 5, 5, 6}, 9, axes});
    }
  }
}
