// The amax of a block, and the scale of a cast. Both stay on the device.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/packet.cuh"

namespace fp8k::cuda {
namespace {

// One thread's largest magnitude.
template <class T>
class Amax {
 public:
  __device__ __forceinline__ void add(const Packet<16>& packet) {
#pragma unroll
    for (uint32_t word : packet.word) {
      // Two 16-bit elements are compared at the top of a word. What lies below cannot change
      // which is the larger, and publish() drops it.
      best_ = larger(best_, word & kMagnitudeMask);
      if constexpr (sizeof(T) == 2) best_ = larger(best_, (word << 16) & kMagnitudeMask);
    }
  }

  // Raises `*amax` to the block's maximum with one atomic. Every thread must call this.
  __device__ __forceinline__ void publish(float* amax) const {
    __shared__ uint32_t of_warp[kThreads / 32];
    uint32_t best = magnitude_bits(element<T>({{best_}}, sizeof(T) == 2));
#pragma unroll
    for (int lanes = 16; lanes > 0; lanes /= 2) {
      best = larger(best, __shfl_xor_sync(0xffffffff, best, lanes));
    }
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = best;
    __syncthreads();
    if (threadIdx.x == 0) {
#pragma unroll
      for (uint32_t other : of_warp) best = larger(best, other);
      atomicMax(reinterpret_cast<uint32_t*>(amax), canonical(best));
    }
  }

 private:
  uint32_t best_ = 0;
};

// Every thread works out the scale for itself, which saves a launch. The first one stores it.
template <class F>
__device__ __forceinline__ float begin_cast(const fp8k_quantize_args& args) {
  const Scales scales = scales_for<F>(args);
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    *args.scale = scales.scale;
    *args.scale_inv = scales.scale_inv;
  }
  return scales.scale;
}

// After an amax pass a cast goes backwards, because the end of the input is still in the L2 cache.
__device__ __forceinline__ int64_t piece_at(const fp8k_quantize_args& args, int64_t i,
                                            int64_t pieces) {
  return args.given_scale ? i : pieces - 1 - i;
}

}  // namespace
}  // namespace fp8k::cuda
