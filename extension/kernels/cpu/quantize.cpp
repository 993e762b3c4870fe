// quantize on the CPU. This file has the case of one scale, and cast_blocks.cpp the others.
#include "cpu/tiles.h"

fp8k_error fp8k::validate(const fp8k_quantize_args& args) {
  if (fp8k_error error = check_sizes(args.rows, args.cols, args.block)) return error;
  if (fp8k_error error = check_margin(args.margin)) return error;
  const bool empty = args.rows == 0 || args.cols == 0, blocks = has_blocks(args.block);
  if (!empty && !args.data && (blocks || !args.data_t)) return "the FP8 data has no output";
  if (blocks && args.delayed) return "delayed scaling takes no blocks";
  return blocks && empty ? kNothingToDo : nullptr;
}

fp8k_error fp8k::cpu::quantize(const fp8k_context& context, const fp8k_quantize_args& args) {
  if (has_blocks(args.block)) {
    quantize_blocks(context, args);
    if (!args.data_t) return nullptr;
    return transpose(context, {args.data, args.rows, args.cols, args.data_t});
  }
  const Kernels& kernels = *kernels_for(context.path);
  const int64_t count = args.rows * args.cols;
  const bool one_pass = has_scale(args);
  float largest = 0;
  if (!one_pass) amax(context, {args.x, args.dtype, count, &largest});
  const Scales scales = with_format(
      args.format, [&](auto fp8) { return scales_for<decltype(fp8)>(args, 0, largest); });
  const auto cast = [&](int64_t at, Tile tile) {
    tile.from = advance(args.x, args.dtype, at);
    return kernels.cast(tile, args.dtype, args.format, scales.scale);
  };

  // After an amax pass, each thread starts with what it read last, which is still in its cache.
  const Direction direction = one_pass ? Direction::kForward : Direction::kBackward;
  uint32_t best;
  if (args.data_t) {
    const auto fill = [&](int64_t at, const Tile& tile) {
      const uint32_t seen = cast(at, tile);
      if (args.data) {
        copy_rows({tile.to, tile.to_stride, args.data + at, args.cols, tile.rows, tile.cols});
      }
      return seen;
    };
    best = for_each_tile(context, args.rows, args.cols, args.data_t, direction, fill);
  } else {
    best = for_each_chunk(context, count, direction, [&](int64_t at, int64_t size) {
      return cast(at, {nullptr, size, args.data + at, size, 1, size});
    });
  }
  *args.amax = bit_cast<float>(canonical(best));
  *args.scale = scales.scale;
  *args.scale_inv = (args.delayed && !is_finite(*args.amax) ? nan_scales() : scales).scale_inv;
  return nullptr;
}
