// Plain C++ that compilers vectorise well as it stands. Each instruction set gets its own copy.
#pragma once

#include "common/scalar.h"
#include "cpu/isa/kernels.h"

namespace fp8k::cpu {
namespace {

template <class F>
FP8K_INLINE float fp8_to_float(uint32_t byte) {
  return to_float(Half(fp8_to_half<F>(byte << 8))) * F::kHalfFactor;
}

inline void store_output(const fp8k_linear_args& args, int64_t token, int64_t row, float sum) {
  with_type(args.dtype, [&](auto element) {
    using T = decltype(element);
    const float bias = args.bias ? to_float(static_cast<const T*>(args.bias)[row]) : 0.0f;
    assign(static_cast<T*>(args.out)[token * args.rows + row], sum + bias);
  });
}

void column_amax(const Tile& whole, fp8k_dtype dtype, uint32_t* best) {
  with_type(dtype, [tile = whole, best](auto element) {
    for (int64_t row = 0; row < tile.rows; ++row) {
      const auto* x = static_cast<const decltype(element)*>(tile.from) + row * tile.from_stride;
#pragma GCC ivdep
      for (int64_t i = 0; i < tile.cols; ++i) {
        best[i] = larger<int32_t>(best[i], magnitude_bits(to_float(x[i])));
      }
    }
  });
}

template <class In, class Out, class Scale, class Bias>
FP8K_INLINE void rescale_span(const In* x, int64_t count, float row_scale, Scale scale, Bias bias,
                              Out* out) {
#pragma GCC ivdep  // `out` may be `x`, but each element depends only on itself
  for (int64_t i = 0; i < count; ++i) {
    assign(out[i], to_float(x[i]) * row_scale * scale(i) + bias(i));
  }
}

// Calls `body` with a function that gives `each[i]`, or `otherwise` if there is no `each`.
template <class Body>
FP8K_INLINE void with_column_values(const float* each, float otherwise, Body body) {
  each ? body([=](int64_t i) { return each[i]; }) : body([=](int64_t) { return otherwise; });
}

void rescale_row(const fp8k_rescale_args& args, int64_t row) {
  const float row_scale = args.row_scale ? args.row_scale[args.scale_each_row ? row : 0] : 1.0f;
  const float col_scale = args.col_scale ? *args.col_scale : 1.0f;
  with_type(args.dtype, [&](auto in) {
    with_type(args.out_dtype, [&](auto out) {
      with_column_values(
          args.scale_each_col ? args.col_scale : nullptr, col_scale, [&](auto scale) {
            with_column_values(args.bias, 0.0f, [&](auto bias) {
              rescale_span(static_cast<const decltype(in)*>(args.x) + row * args.cols, args.cols,
                           row_scale, scale, bias,
                           static_cast<decltype(out)*>(args.out) + row * args.cols);
            });
          });
    });
  });
}

}  // namespace
}  // namespace fp8k::cpu
