// Loads, stores and prefetches of any vector type, at any alignment.
#pragma once

#include "common/numerics.h"

namespace fp8k::cpu {
namespace {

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
