// Surveys and histories, in shares: the CPU takes the only share, and on a GPU each thread has one.
#pragma once

#include "common/scalar.h"

namespace fp8k {
namespace {

// A survey reads this many runs of elements, evenly spread, and at most so many scales.
constexpr int kSampleRuns = 256, kSampleRunLength = 16, kSampleBlocks = 16384;

struct Tally {
  uint32_t amax = 0;
  uint32_t inverted_scale = 0;  // of its bits, so that the maximum is the smallest scale
  uint32_t seen = 0, saturated = 0, flushed = 0;
};

template <class T, class F>
FP8K_INLINE Tally tally(const fp8k_quantize_args& cast, int share, int shares) {
  Tally found;
  const int64_t blocks = block_count(cast), step = ceil_div(blocks, kSampleBlocks);
  for (int64_t block = share * step; block < blocks; block += shares * step) {
    found.amax = larger(found.amax, magnitude_bits(cast.amax[block]));
    found.inverted_scale = larger(found.inverted_scale, ~bit_cast<uint32_t>(cast.scale[block]));
  }
  const int64_t count = cast.rows * cast.cols;
  const int64_t gap = larger<int64_t>(count / kSampleRuns, kSampleRunLength);
  for (int run = share; run < kSampleRuns; run += shares) {
    // The offset keeps the runs from all lying in the same columns.
    const int64_t start = run * gap + run * 7919 % (gap - kSampleRunLength + 1);
    int64_t block = 0, block_end = has_blocks(cast.block) ? start : count;
    for (int64_t at = start; at < smaller(start + kSampleRunLength, count); ++at) {
      if (at == block_end) {  // the divisions cost more than all the rest
        const int64_t row = at / cast.cols, across = at % cast.cols / cast.block.cols;
        block = row / cast.block.rows * ceil_div(cast.cols, cast.block.cols) + across;
        block_end = row * cast.cols + smaller((across + 1) * cast.block.cols, cast.cols);
      }
      const float x = to_float(static_cast<const T*>(cast.x)[at]), scaled = x * cast.scale[block];
      found.seen += 1;
      // Rounding may put the amax itself a few last places above the largest value.
      found.saturated += magnitude_bits(scaled) > F::kMaxBits + 4;
      found.flushed += x != 0 && encode<F>(scaled) % 128 == 0;
    }
  }
  return found;
}

FP8K_INLINE void write_survey(const Tally& all, float* survey) {
  survey[FP8K_SURVEY_AMAX] = bit_cast<float>(all.amax);
  survey[FP8K_SURVEY_SCALE] = bit_cast<float>(~all.inverted_scale);
  survey[FP8K_SURVEY_SATURATED] = float(all.saturated) / float(all.seen);
  survey[FP8K_SURVEY_FLUSHED] = float(all.flushed) / float(all.seen);
}

}  // namespace
}  // namespace fp8k
