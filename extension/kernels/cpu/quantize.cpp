// Quantizes with one scale, or with one for each row, column or block. A band is a row of blocks.
#include "cpu/tiles.h"

namespace fp8k::cpu {
namespace {

// The columns of a band that are read for their amaxes and then cast, while they are in the cache.
constexpr int64_t kStrip = 512;
// For blocks of one row, of which so few would not pay for a strip's own divisions and calls.
constexpr int64_t kRowStrip = 4096;

// Stores the amax and the scales of `count` blocks from `first` on.
void store_scales(const fp8k_quantize_args& given, int64_t first, int64_t count,
                  const uint32_t* amax_bits) {
  with_format(given.format, [=, args = given](auto fp8) {  // a copy, which the stores cannot alias
    for (int64_t block = first; block < first + count; ++block) {
      const float amax = bit_cast<float>(canonical(amax_bits[block - first]));
      const Scales scales = scales_for<decltype(fp8)>(args, block, amax);
      args.amax[block] = amax;
      args.scale[block] = scales.scale;
      args.scale_inv[block] = scales.scale_inv;
    }
  });
}

// Quantizes a strip of blocks that are one column wide. `block` is the first of them.
void cast_columns(const Kernels& kernels, const fp8k_quantize_args& args, Tile strip,
                  int64_t block) {
  uint32_t best[kStrip] = {};
  kernels.column_amax(strip, args.dtype, best);
  store_scales(args, block, strip.cols, best);
  kernels.cast_columns(strip, args.dtype, args.format, args.scale + block);
}

// Returns false if the strip is ragged or has a NaN, or the path has no kernels for whole blocks.
bool cast_whole_blocks(const Kernels& kernels, const fp8k_quantize_args& args, const Tile& strip,
                       int64_t block, int64_t count) {
  const int64_t width = args.block.cols;
  if (!kernels.cast_blocks || width % kWidestVector || count * width != strip.cols) return false;
  uint32_t best[kRowStrip / kWidestVector], largest = 0;
  kernels.block_amaxes(strip, args.dtype, width, best);
  for (int64_t i = 0; i < count; ++i) largest = larger(largest, best[i]);
  if (is_nan(largest)) return false;
  store_scales(args, block, count, best);
  kernels.cast_blocks(strip, args.dtype, args.format, width, args.scale + block);
  return true;
}

void cast_blocks(const Kernels& kernels, const fp8k_quantize_args& args, Tile strip,
                 int64_t block) {
  const int64_t width = args.block.cols, count = ceil_div(strip.cols, width);
  if (cast_whole_blocks(kernels, args, strip, block, count)) return;
  const auto part = [&](int64_t i) {
    Tile tile = strip;
    tile.from = advance(strip.from, args.dtype, i * width);
    tile.to += i * width;
    tile.cols = smaller(width, strip.cols - i * width);
    return tile;
  };
  // All the scales first, so that no cast waits for a division.
  for (int64_t i = 0; i < count; ++i) {
    const Tile tile = part(i);
    uint32_t best = 0;
    for (int64_t row = 0; row < tile.rows; ++row) {
      const void* x = advance(tile.from, args.dtype, row * tile.from_stride);
      best = larger(best, kernels.amax(x, args.dtype, tile.cols));
    }
    store_scales(args, block + i, 1, &best);
  }
  for (int64_t i = 0; i < count; ++i) {
    kernels.cast(part(i), args.dtype, args.format, args.scale[block + i]);
  }
}

void quantize_blocks(const fp8k_context& context, const fp8k_quantize_args& args) {
  const Kernels& kernels = *kernels_for(context.path);
  const int64_t height = smaller(args.block.rows, args.rows);
  const int64_t blocks_per_row = ceil_div(args.cols, args.block.cols);
  const int64_t wanted = height == 1 && args.block.cols > 1 ? kRowStrip : kStrip;
  const int64_t per_strip = ceil_div(wanted, args.block.cols),
                strips = ceil_div(blocks_per_row, per_strip);
  const int64_t width = smaller(per_strip * args.block.cols, args.cols);
  for_each_item(context, ceil_div(args.rows, height) * strips, height * width, [&](int64_t i) {
    const int64_t band = i / strips, top = band * height, left = i % strips * width;
    const int64_t at = top * args.cols + left;
    const Tile strip = {advance(args.x, args.dtype, at),
                        args.cols,
                        args.data + at,
                        args.cols,
                        smaller(height, args.rows - top),
                        smaller(width, args.cols - left)};
    const auto cast = args.block.cols == 1 ? cast_columns : cast_blocks;
    cast(kernels, args, strip, band * blocks_per_row + i % strips * per_strip);
  });
}

}  // namespace
}  // namespace fp8k::cpu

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
