// The checksum of a chunk: NH, the hash of UMAC (RFC 4418). It is a sum of terms, in any order.
#pragma once

#include "common/numerics.h"

namespace fp8k {
namespace {

// Returns the key of the 32-bit word at `index` in its chunk.
FP8K_INLINE uint32_t checksum_key(uint32_t index) {
  const uint32_t spread = (index + 1) * 0x9e3779b9u;
  return (spread ^ spread >> 15) * 0x85ebca6bu;
}

// Returns the term of two neighbouring words, to each of which its key has been added.
FP8K_INLINE uint64_t checksum_term(uint32_t first, uint32_t second) {
  return uint64_t{first} * second;
}

}  // namespace
}  // namespace fp8k
