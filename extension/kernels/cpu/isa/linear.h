// What the portable and the SIMD product with FP8 weights have in common.
#pragma once

#include "common/scalar.h"
#include "cpu/isa/kernels.h"

namespace fp8k::cpu {
namespace {

template <class F>
FP8K_INLINE float value_of(uint32_t code) {
  return to_float(Half(code_to_half<F>(code << 8))) * F::kHalfFactor;
}

inline void finish(const fp8k_linear_args& args, int64_t token, int64_t row, float sum) {
  with_type(args.dtype, [&](auto element) {
    using T = decltype(element);
    const float bias = args.bias ? to_float(static_cast<const T*>(args.bias)[row]) : 0.0f;
    assign(static_cast<T*>(args.out)[token * args.rows + row], sum + bias);
  });
}

}  // namespace
}  // namespace fp8k::cpu
