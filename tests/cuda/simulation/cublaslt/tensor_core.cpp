// All arithmetic here is exact in float32. The loops over lanes are for the compiler to vectorise.
#include "tensor_core.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

namespace {

constexpr int kFractionBits = 13, kLanes = 64;

inline float masked(float x, uint32_t mask) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  bits &= mask;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

inline float larger(float a, float b) { return a > b ? a : b; }

// Two to the exponent of `x`, or 0 for a zero. It is finite, so that infinity and NaN pass through.
inline float binade(float x, float smallest_normal) {
  const float power = larger(masked(x, 0x7f800000), smallest_normal);
  return x == 0 ? 0 : power < 0x1p50f ? power : 0x1p50f;
}

struct Lanes {
  float values[kLanes], binades[kLanes];
};

#ifdef __x86_64__
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
void add_group(const float* a, float smallest_normal, const Lanes* b, int count,
               float* __restrict sums) {
  float top[kLanes], per_unit[kLanes], units[kLanes];
  for (int j = 0; j < kLanes; ++j) top[j] = larger(binade(sums[j], 0), 0x1p-100f);
  for (int k = 0; k < count; ++k) {
    const float own = binade(a[k], smallest_normal);
    for (int j = 0; j < kLanes; ++j) top[j] = larger(top[j], own * b[k].binades[j]);
  }
  for (int j = 0; j < kLanes; ++j) {
    per_unit[j] = (1 << kFractionBits) / top[j];
    units[j] = std::trunc(sums[j] * per_unit[j]);
  }
  for (int k = 0; k < count; ++k) {
    for (int j = 0; j < kLanes; ++j) units[j] += std::trunc(a[k] * b[k].values[j] * per_unit[j]);
  }
  for (int j = 0; j < kLanes; ++j) {
    sums[j] = masked(units[j] / per_unit[j], ~0u << (23 - kFractionBits));
  }
}

}  // namespace

int tensor_core_group(int capability) { return capability == 89 ? 16 : 32; }

int tensor_core_promotion_interval() { return 128; }

void tensor_core_accumulate(const TensorCoreOperand* a, const TensorCoreOperand* b, int64_t depth,
                            int group, float* sums) {
  std::vector<Lanes> panel(depth);
  for (int64_t first = 0; first < b->rows; first += kLanes) {
    const int64_t width = std::min<int64_t>(kLanes, b->rows - first);
    for (int64_t k = 0; k < depth; ++k) {
      for (int j = 0; j < width; ++j) {
        panel[k].values[j] = b->values[(first + j) * b->stride + k];
        panel[k].binades[j] = binade(panel[k].values[j], b->smallest_normal);
      }
    }
    for (int64_t i = 0; i < a->rows; ++i) {
      float own[kLanes] = {}, *const row = sums + i * b->rows + first;
      std::copy_n(row, width, own);
      for (int64_t k = 0; k < depth; k += group) {
        const int count = int(std::min<int64_t>(group, depth - k));
        add_group(a->values + i * a->stride + k, a->smallest_normal, &panel[k], count, own);
      }
      std::copy_n(own, width, row);
    }
  }
}
