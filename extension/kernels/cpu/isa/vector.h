// All that differs between AVX2 and AVX-512. FP8K_VECTOR_BYTES selects one.
//
// MM(name) is the intrinsic of that name at the selected width. Packs and unpacks work within
// 16-byte lanes, so their results need one of the two reorder functions.
#pragma once

// GCC 12 takes the undefined vectors in its own AVX-512 header for uninitialised ones.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#include "common/numerics.h"

namespace fp8k::cpu {
namespace {

constexpr int kVectorBytes = FP8K_VECTOR_BYTES;

using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));

FP8K_INLINE __m128i load_lane(const uint8_t* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}

// Returns the largest unsigned 16-bit element. There is an instruction only for the smallest.
FP8K_INLINE uint16_t largest_short(__m256i v) {
  const __m128i lane = _mm_max_epu16(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
  return uint16_t(~_mm_cvtsi128_si32(_mm_minpos_epu16(~lane)));
}

#if FP8K_VECTOR_BYTES == 64

#define MM(name) _mm512_##name
#define FP8K_KERNELS avx512
using Ints = __m512i;
using Floats = __m512;
using HalfVector = __m256i;

FP8K_INLINE Ints reorder_packed_once(Ints v) {
  return _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), v);
}

FP8K_INLINE Ints reorder_packed_twice(Ints v) {
  const Ints order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  return _mm512_permutexvar_epi32(order, v);
}

FP8K_INLINE HalfVector lower_half(Ints v) { return _mm512_castsi512_si256(v); }
FP8K_INLINE HalfVector upper_half(Ints v) { return _mm512_extracti64x4_epi64(v, 1); }

FP8K_INLINE uint16_t largest_short(Ints v) {
  return largest_short(_mm256_max_epu16(lower_half(v), upper_half(v)));
}

FP8K_INLINE bool has_byte_of_ones(Ints v) { return _mm512_cmpeq_epi8_mask(v, MM(set1_epi8)(-1)); }

// Lane i comes from `from + i * stride`.
FP8K_INLINE Ints load_lanes(const uint8_t* from, int64_t stride) {
  Ints v = _mm512_castsi128_si512(load_lane(from));
  v = _mm512_mask_broadcast_i32x4(v, 0x00f0, load_lane(from + stride));
  v = _mm512_mask_broadcast_i32x4(v, 0x0f00, load_lane(from + 2 * stride));
  return _mm512_mask_broadcast_i32x4(v, 0xf000, load_lane(from + 3 * stride));
}

#else

#define MM(name) _mm256_##name
#define FP8K_KERNELS avx2
using Ints = __m256i;
using Floats = __m256;
using HalfVector = __m128i;

FP8K_INLINE Ints reorder_packed_once(Ints v) { return _mm256_permute4x64_epi64(v, 0xd8); }

FP8K_INLINE Ints reorder_packed_twice(Ints v) {
  return _mm256_permutevar8x32_epi32(v, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

FP8K_INLINE HalfVector lower_half(Ints v) { return _mm256_castsi256_si128(v); }
FP8K_INLINE HalfVector upper_half(Ints v) { return _mm256_extracti128_si256(v, 1); }

FP8K_INLINE bool has_byte_of_ones(Ints v) {
  return _mm256_movemask_epi8(_mm256_cmpeq_epi8(v, MM(set1_epi8)(-1)));
}

FP8K_INLINE Ints load_lanes(const uint8_t* from, int64_t stride) {
  const Ints low = _mm256_castsi128_si256(load_lane(from));
  return _mm256_inserti128_si256(low, load_lane(from + stride), 1);
}

#endif

constexpr int kFloats = kVectorBytes / 4;
constexpr int kCacheLine = 64;

template <int Bytes, int Locality = 3>
FP8K_INLINE void prefetch(const void* base, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;  // may be past the end
  for (int i = 0; i < Bytes; i += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + i), 0, Locality);
  }
}

template <class V>
FP8K_INLINE V load(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
FP8K_INLINE void store(void* to, V v) {
  memcpy(to, &v, sizeof v);
}

}  // namespace
}  // namespace fp8k::cpu
