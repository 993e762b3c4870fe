// The PTX conversions as the PTX manual defines them, in double arithmetic that shares nothing
// with the kernels' integer path.
#pragma once

#include <cmath>
#include <cstdlib>

#include "cuda_runtime.h"

#define FP8K_FIRST_FP8_ARCH 89

namespace fp8k::ptx {

struct Layout {
  int bits, mantissa, bias;
  uint32_t largest, infinity;  // codes; with `satfinite`, a result stops at the first

  uint32_t encode(double x, bool satfinite) const {
    const uint32_t sign = 1u << (bits - 1);
    if (std::isnan(x)) return sign - 1;
    const double magnitude = std::fmin(std::fabs(x), 1e300);
    const int exponent = std::ilogb(std::fmax(magnitude, std::ldexp(1.0, 1 - bias)));
    const double steps = std::nearbyint(std::ldexp(magnitude, mantissa - exponent));
    const double code = std::ldexp(exponent + bias - 1, mantissa) + steps;
    return uint32_t(std::fmin(code, satfinite ? largest : infinity)) | (std::signbit(x) ? sign : 0);
  }

  double decode(uint32_t code) const {
    const uint32_t sign = 1u << (bits - 1), magnitude = code & (sign - 1);
    const int field = magnitude >> mantissa, steps = magnitude & ((1 << mantissa) - 1);
    double value = field ? std::ldexp(steps + (1 << mantissa), field - bias - mantissa)
                         : std::ldexp(steps, 1 - bias - mantissa);
    if (magnitude > largest) value = magnitude == infinity ? INFINITY : NAN;
    return code & sign ? -value : value;
  }
};

constexpr Layout kE4M3 = {8, 3, 7, 0x7e, 0}, kE5M2 = {8, 2, 15, 0x7b, 0x7c};
constexpr Layout kF16 = {16, 10, 15, 0x7bff, 0x7c00}, kBF16 = {16, 7, 127, 0x7f7f, 0x7f80};

inline void trap_without_fp8() {
  if (emulator::kArchitectures[emulator::device] < FP8K_FIRST_FP8_ARCH) std::abort();
}

inline uint16_t cvt_e4m3x2_f32(float upper, float lower) {
  trap_without_fp8();
  return kE4M3.encode(upper, true) << 8 | kE4M3.encode(lower, true);
}

inline uint16_t cvt_e5m2x2_f32(float upper, float lower) {
  trap_without_fp8();
  return kE5M2.encode(upper, true) << 8 | kE5M2.encode(lower, true);
}

inline uint32_t cvt_f16x2_f32(float upper, float lower) {
  return kF16.encode(upper, false) << 16 | kF16.encode(lower, false);
}

inline uint32_t cvt_bf16x2_f32(float upper, float lower) {
  return kBF16.encode(upper, false) << 16 | kBF16.encode(lower, false);
}

inline uint32_t cvt_f16x2_e4m3x2(uint16_t codes) {
  trap_without_fp8();
  return cvt_f16x2_f32(kE4M3.decode(codes >> 8), kE4M3.decode(codes & 0xff));
}

inline float cvt_f32_f16(uint16_t half) { return kF16.decode(half); }

}  // namespace fp8k::ptx
