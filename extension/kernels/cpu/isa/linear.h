// Scalar helpers of the portable and the SIMD linear kernel.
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

}  // namespace
}  // namespace fp8k::cpu
