// A GEMM of a few tokens with FP8 weights, which are decoded in registers. Part of simd.cpp.
#pragma once

#include "cpu/isa/loops.h"
#include "cpu/isa/vector.h"

namespace fp8k::cpu {
namespace {

FP8K_INLINE float sum_of(Floats v) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kVectorBytes / 16], sum = {};
  store(quads, v);
  for (const Quad quad : quads) sum += quad;
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Computes `Rows` rows from `first` on, for `Tokens` tokens from `token` on. Returns false, with
// nothing written, if it meets an FP8 NaN, which the loop would take for 480.
template <int Tokens, int Rows>
bool linear_tile(const fp8k_linear_args& args, const float* all_x, int64_t token, int64_t first) {
  const int64_t k = args.k, width = args.block.cols;
  const float* x = all_x + token * k;
  const uint8_t* data[Rows];
  const float* scales[Rows];
  for (int r = 0; r < Rows; ++r) {
    const int64_t row = smaller(first + r, args.rows - 1);
    data[r] = args.data + row * k;
    scales[r] = args.scale_inv + row / args.block.rows * ceil_div(k, width);
  }
  Floats totals[Rows][Tokens] = {};
  float edges[Rows][Tokens] = {};
  Ints highest = {};
  for (int64_t start = 0, block = 0; start < k; start += width, ++block) {
    const int64_t end = smaller(start + width, k);
    Floats sums[Rows][Tokens] = {};
    int64_t i = start;
    for (; i + kVectorBytes <= end; i += kVectorBytes) {
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) {
        prefetch<1>(data[r] + i, Rows * k);
        highest = max_bytes(highest, load<Ints>(data[r] + i) | all_bytes(-128));
      }
#pragma GCC unroll 2
      for (int at = 0; at < kVectorBytes; at += 2 * kFloats) {
#pragma GCC unroll 4
        for (int r = 0; r < Rows; ++r) {
          // Extending the sign puts it in the top bit, whatever the shift.
          const Ints halves = load_signed_bytes<7>(data[r] + i + at) & all_shorts(int16_t(0xbf80));
          const Floats low = low_floats(halves);
          const Floats high = high_floats(halves);
#pragma GCC unroll 4
          for (int t = 0; t < Tokens; ++t) {
            const float* from = x + t * k + i + at;
            sums[r][t] = multiply_add(low, load<Floats>(from), sums[r][t]);
            sums[r][t] = multiply_add(high, load<Floats>(from + kFloats), sums[r][t]);
          }
        }
      }
    }
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      const Floats scale = all_floats(scales[r][block]);
#pragma GCC unroll 4
      for (int t = 0; t < Tokens; ++t) totals[r][t] = multiply_add(sums[r][t], scale, totals[r][t]);
    }
    for (; i < end; ++i) {
      for (int r = 0; r < Rows; ++r) {
        const float value = fp8_to_float<E4M3>(data[r][i]) * scales[r][block];
        for (int t = 0; t < Tokens; ++t) edges[r][t] += value * x[t * k + i];
      }
    }
  }
  if (has_byte_of_ones(highest)) return false;
  for (int r = 0; r < smaller<int64_t>(Rows, args.rows - first); ++r) {
    for (int t = 0; t < Tokens; ++t) {
      store_output(args, token + t, first + r,
                   sum_of(totals[r][t]) * E4M3::kHalfFactor + edges[r][t]);
    }
  }
  return true;
}

// Computes a band, as many rows at once as there are registers for their sums.
template <int Tokens>
bool linear_band(const fp8k_linear_args& args, const float* x, int64_t token, int64_t first) {
  if constexpr (Tokens <= 2 || kRegisters == 32) {
    return linear_tile<Tokens, kBandRows>(args, x, token, first);
  } else {
    return linear_tile<Tokens, 2>(args, x, token, first) &&
           linear_tile<Tokens, 2>(args, x, token, first + 2);
  }
}

void linear_rows(const fp8k_linear_args& args, const float* x, int64_t first) {
  constexpr decltype(&linear_band<1>) kBands[] = {linear_band<1>, linear_band<2>, linear_band<3>,
                                                  linear_band<4>};
  for (int64_t token = 0; token < args.tokens; token += 4) {
    const auto band = kBands[smaller<int64_t>(4, args.tokens - token) - 1];
    if (!band(args, x, token, first)) return portable.linear_rows(args, x, first);
  }
}

}  // namespace
}  // namespace fp8k::cpu
