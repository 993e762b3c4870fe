// Cuts a matrix into tiles that are transposed, for transpose and for quantize.
#pragma once

#include "cpu/parallel.h"

namespace fp8k::cpu {
namespace {

// A tile's FP8 data stays in a buffer between the cast and the transpose. Its padded rows keep a
// column from falling into a single cache set, as it would in a matrix of 4096 columns.
constexpr int64_t kTileRows = 256;
constexpr int64_t kTileCols = 512;
constexpr int64_t kBufferStride = kTileCols + 64;

// For each tile of a rows x cols matrix: `fill(start, tile)` puts the FP8 data from element `start`
// on into the buffer at `tile.to`, and it is transposed from there into `data_t`.
template <class Fill>
uint32_t for_each_tile(const fp8k_context& context, int64_t rows, int64_t cols, uint8_t* data_t,
                       Direction direction, Fill fill) {
  const int64_t tiles_per_row = ceil_div(cols, kTileCols);
  return parallel_max(
      context, ceil_div(rows, kTileRows) * tiles_per_row, direction, [&](int64_t i) {
        alignas(64) uint8_t buffer[kTileRows * kBufferStride];
        const int64_t row = i / tiles_per_row * kTileRows, col = i % tiles_per_row * kTileCols;
        const int64_t height = smaller(kTileRows, rows - row),
                      width = smaller(kTileCols, cols - col);
        const uint32_t best =
            fill(row * cols + col, Tile{nullptr, cols, buffer, kBufferStride, height, width});
        kernels_for(context.path)
            ->transpose({buffer, kBufferStride, data_t + col * rows + row, rows, height, width});
        return best;
      });
}

inline void copy_rows(const Tile& tile) {
  for (int64_t row = 0; row < tile.rows; ++row) {
    const auto* from = static_cast<const uint8_t*>(tile.from) + row * tile.from_stride;
    memcpy(tile.to + row * tile.to_stride, from, tile.cols);
  }
}

}  // namespace
}  // namespace fp8k::cpu
