// Samples saturation and underflow. The CPU is one worker, and on a GPU each thread is one.
#pragma once

#include "common/scalar.h"

namespace fp8k {
namespace {

// A sample has this many runs of elements, evenly spread, and at most so many scales.
constexpr int kSampleRuns = 256, kSampleRunLength = 16, kSampleBlocks = 16384;

struct SampleStats {
  uint32_t amax = 0;
  uint32_t inverted_scale = 0;  // of its bits, so that the maximum is the smallest scale
  uint32_t seen = 0, saturated = 0, flushed = 0;
};

template <class T, class F>
FP8K_INLINE SampleStats sample_stats(const fp8k_quantize_args& quantized, int worker, int workers) {
  SampleStats found;
  const int64_t blocks = block_count(quantized), step = ceil_div(blocks, kSampleBlocks);
  for (int64_t block = worker * step; block < blocks; block += workers * step) {
    found.amax = larger(found.amax, magnitude_bits(quantized.amax[block]));
    found.inverted_scale =
        larger(found.inverted_scale, ~bit_cast<uint32_t>(quantized.scale[block]));
  }
  const int64_t count = quantized.rows * quantized.cols;
  const int64_t gap = larger<int64_t>(count / kSampleRuns, kSampleRunLength);
  for (int run = worker; run < kSampleRuns; run += workers) {
    // The offset keeps the runs from all lying in the same columns.
    const int64_t start = run * gap + run * 7919 % (gap - kSampleRunLength + 1);
    int64_t block = 0, block_end = has_blocks(quantized.block) ? start : count;
    for (int64_t at = start; at < smaller(start + kSampleRunLength, count); ++at) {
      if (at == block_end) {  // the divisions cost more than all the rest
        const int64_t row = at / quantized.cols,
                      block_col = at % quantized.cols / quantized.block.cols;
        block =
            row / quantized.block.rows * ceil_div(quantized.cols, quantized.block.cols) + block_col;
        block_end =
            row * quantized.cols + smaller((block_col + 1) * quantized.block.cols, quantized.cols);
      }
      const float x = to_float(static_cast<const T*>(quantized.x)[at]),
                  scaled = x * quantized.scale[block];
      found.seen += 1;
      // Rounding may put the amax itself a few last places above the largest value.
      found.saturated += magnitude_bits(scaled) > F::kMaxBits + 4;
      found.flushed += x != 0 && encode<F>(scaled) % 128 == 0;
    }
  }
  return found;
}

FP8K_INLINE void write_stats(const SampleStats& all, float* stats) {
  stats[FP8K_STATS_AMAX] = bit_cast<float>(all.amax);
  stats[FP8K_STATS_SCALE] = bit_cast<float>(~all.inverted_scale);
  stats[FP8K_STATS_SATURATED] = float(all.saturated) / float(all.seen);
  stats[FP8K_STATS_FLUSHED] = float(all.flushed) / float(all.seen);
}

}  // namespace
}  // namespace fp8k
