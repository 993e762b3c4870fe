// Reduces amaxes and computes scales. Both stay on the device.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/packet.cuh"

namespace fp8k::cuda {
namespace {

// Raises a float without a sign, whose bits order as its value does, with NaN on top.
__device__ __forceinline__ void atomic_max(float* address, uint32_t bits) {
  atomicMax(reinterpret_cast<uint32_t*>(address), bits);
}

// One thread's largest magnitude.
template <class T>
class Amax {
 public:
  __device__ __forceinline__ void add(const Packet<16>& packet) {
#pragma unroll
    for (uint32_t word : packet.word) {
      // Two 16-bit elements are compared at the top of a word. What lies below cannot change
      // which is the larger, and reduce_lanes() drops it.
      best_ = larger(best_, word & kMagnitudeMask);
      if constexpr (sizeof(T) == 2) best_ = larger(best_, (word << 16) & kMagnitudeMask);
    }
  }

  // Returns the float32 bits of the maximum in each group of `lanes`. The whole warp must call it.
  __device__ __forceinline__ uint32_t reduce_lanes(int lanes) const {
    uint32_t best = magnitude_bits(element<T>({{best_}}, sizeof(T) == 2));
    for (lanes /= 2; lanes > 0; lanes /= 2) {
      best = larger(best, __shfl_xor_sync(0xffffffff, best, lanes));
    }
    return canonical(best);
  }

  // Raises `*amax` to the block's maximum with one atomic, and returns that maximum to thread 0.
  // Every thread must call this.
  __device__ __forceinline__ uint32_t reduce_block_into(float* amax) const {
    __shared__ uint32_t per_warp[kThreads / 32];
    uint32_t best = reduce_lanes(32);
    if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32] = best;
    __syncthreads();
    if (threadIdx.x == 0) {
#pragma unroll
      for (uint32_t other : per_warp) best = larger(best, other);
      atomic_max(amax, best);
    }
    return best;
  }

 private:
  uint32_t best_ = 0;
};

// Returns the scale. Every thread computes it, which saves a launch, and the first one stores it.
template <class F>
__device__ __forceinline__ float begin_cast(const fp8k_quantize_args& args) {
  const Scales scales = scales_for<F>(args, 0, has_scale(args) ? 0 : *args.amax);
  if (first_item() == 0) {
    *args.scale = scales.scale;
    atomic_max(args.scale_inv, bit_cast<uint32_t>(scales.scale_inv));  // a NaN may be there already
  }
  return scales.scale;
}

// Stores the amax that a single-pass kernel has found.
template <class T>
__device__ __forceinline__ void end_cast(const fp8k_quantize_args& args, const Amax<T>& best) {
  const uint32_t bits = best.reduce_block_into(args.amax);
  if (args.delayed && threadIdx.x == 0 && bits >= kExponentMask)
    atomic_max(args.scale_inv, kNanBits);
}

// Orders the pieces: backwards after an amax pass, which leaves the input's end in the L2 cache.
__device__ __forceinline__ int64_t piece_at(bool one_pass, int64_t i, int64_t pieces) {
  return one_pass ? i : pieces - 1 - i;
}

__device__ __forceinline__ void store_scales(const fp8k_quantize_args& args, int64_t block,
                                             Scales scales) {
  args.scale[block] = scales.scale;
  args.scale_inv[block] = scales.scale_inv;
}

}  // namespace
}  // namespace fp8k::cuda
