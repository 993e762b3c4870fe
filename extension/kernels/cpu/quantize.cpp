// The CPU back end, and its operations with one scale.
#include "common/backend.h"
#include "cpu/parallel.h"

namespace fp8k::cpu {
namespace {

// A tile's codes stay in a buffer between the cast and the transpose. Its padded rows keep a
// column from falling into a single cache set, as it would in a matrix of 4096 columns.
constexpr int64_t kTileRows = 256;
constexpr int64_t kTileCols = 512;
constexpr int64_t kBufferStride = kTileCols + 64;

// For each tile of a rows x cols matrix: `fill(start, tile)` puts the codes from element `start`
// on into the buffer at `tile.to`, and they go on from there to `codes_t`.
template <class Fill>
uint32_t run_tiles(const fp8k_context& context, int64_t rows, int64_t cols, uint8_t* codes_t,
                   Order order, Fill fill) {
  const int64_t across = ceil_div(cols, kTileCols);
  return run(context, ceil_div(rows, kTileRows) * across, order, [&](int64_t i) {
    alignas(64) uint8_t buffer[kTileRows * kBufferStride];
    const int64_t row = i / across * kTileRows, col = i % across * kTileCols;
    const int64_t height = smaller(kTileRows, rows - row), width = smaller(kTileCols, cols - col);
    const uint32_t best =
        fill(row * cols + col, Tile{nullptr, cols, buffer, kBufferStride, height, width});
    kernels_for(context.path)
        ->transpose({buffer, kBufferStride, codes_t + col * rows + row, rows, height, width});
    return best;
  });
}

void copy_rows(const Tile& tile) {
  for (int64_t row = 0; row < tile.rows; ++row) {
    const auto* from = static_cast<const uint8_t*>(tile.from) + row * tile.from_stride;
    memcpy(tile.to + row * tile.to_stride, from, tile.cols);
  }
}

fp8k_error check_path(fp8k_path path, int32_t) {
  return kernels_for(path) ? nullptr : "this processor lacks the instructions";
}

fp8k_error amax(const fp8k_context* context, const void* x, fp8k_dtype dtype, int64_t count,
                float* out) {
  const Kernels& kernels = *kernels_for(context->path);
  const uint32_t best = run_chunks(*context, count, Order::kForward, [&](int64_t at, int64_t size) {
    return kernels.amax(advance(x, dtype, at), dtype, size);
  });
  *out = bit_cast<float>(canonical(best));
  return nullptr;
}

fp8k_error quantize(const fp8k_context* context, const fp8k_quantize_args* arguments) {
  const fp8k_quantize_args& args = *arguments;
  if (has_blocks(args.block)) {
    quantize_blocks(*context, args);
    return nullptr;
  }
  const Kernels& kernels = *kernels_for(context->path);
  const int64_t count = args.rows * args.cols;
  const bool one_pass = has_scale(args);
  float largest = 0;
  if (!one_pass) amax(context, args.x, args.dtype, count, &largest);
  const Scales scales = with_format(
      args.format, [&](auto fp8) { return scales_for<decltype(fp8)>(args, 0, largest); });
  const auto cast = [&](int64_t at, Tile tile) {
    tile.from = advance(args.x, args.dtype, at);
    return kernels.cast(tile, args.dtype, args.format, scales.scale);
  };

  // After an amax pass, each thread starts with what it read last, which is still in its cache.
  const Order order = one_pass ? Order::kForward : Order::kBackward;
  uint32_t best;
  if (args.codes_t) {
    const auto fill = [&](int64_t at, const Tile& tile) {
      const uint32_t seen = cast(at, tile);
      if (args.codes) {
        copy_rows({tile.to, tile.to_stride, args.codes + at, args.cols, tile.rows, tile.cols});
      }
      return seen;
    };
    best = run_tiles(*context, args.rows, args.cols, args.codes_t, order, fill);
  } else {
    best = run_chunks(*context, count, order, [&](int64_t at, int64_t size) {
      return cast(at, {nullptr, size, args.codes + at, size, 1, size});
    });
  }
  *args.amax = bit_cast<float>(canonical(best));
  *args.scale = scales.scale;
  *args.scale_inv = (args.delayed && !is_finite(*args.amax) ? poisoned_scales() : scales).scale_inv;
  return nullptr;
}

fp8k_error dequantize(const fp8k_context* context, const fp8k_dequantize_args* args) {
  if (has_blocks(args->block)) {
    dequantize_blocks(*context, *args);
    return nullptr;
  }
  const float scale_inv = args->scale_inv ? *args->scale_inv : 1.0f;
  run_chunks(*context, args->rows * args->cols, Order::kForward, [&](int64_t at, int64_t size) {
    void* out = const_cast<void*>(advance(args->out, args->dtype, at));
    kernels_for(context->path)
        ->decode({args->codes + at, args->format, size, &scale_inv, out, args->dtype});
    return 0u;
  });
  return nullptr;
}

fp8k_error transpose(const fp8k_context* context, const uint8_t* codes, int64_t rows, int64_t cols,
                     uint8_t* codes_t) {
  run_tiles(*context, rows, cols, codes_t, Order::kForward, [&](int64_t at, Tile tile) {
    tile.from = codes + at;
    copy_rows(tile);
    return 0u;
  });
  return nullptr;
}

}  // namespace
}  // namespace fp8k::cpu

const fp8k::Backend& fp8k::cpu_backend() {
  static const Backend backend = {
      cpu::check_path, cpu::amax,    cpu::quantize,         cpu::dequantize, cpu::transpose,
      cpu::rescale,    cpu::observe, cpu::update_histories, cpu::linear};
  return backend;
}
