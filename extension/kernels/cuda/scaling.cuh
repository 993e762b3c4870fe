// The amax of a block, and the scale of a cast. Both stay on the device.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/packet.cuh"

namespace fp8k::cuda {
namespace {

// For floats without a sign, whose bits order as they do, with NaN on top.
__device__ __forceinline__ void raise_to(float* address, uint32_t bits) {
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
      // which is the larger, and across() drops it.
      best_ = larger(best_, word & kMagnitudeMask);
      if constexpr (sizeof(T) == 2) best_ = larger(best_, (word << 16) & kMagnitudeMask);
    }
  }

  // The float32 bits of the maximum in each group of `lanes`. The whole warp must call this.
  __device__ __forceinline__ uint32_t across(int lanes) const {
    uint32_t best = magnitude_bits(element<T>({{best_}}, sizeof(T) == 2));
    for (lanes /= 2; lanes > 0; lanes /= 2) {
      best = larger(best, __shfl_xor_sync(0xffffffff, best, lanes));
    }
    return canonical(best);
  }

  // Raises `*amax` to the block's maximum with one atomic, and returns that maximum to thread 0.
  // Every thread must call this.
  __device__ __forceinline__ uint32_t publish(float* amax) const {
    __shared__ uint32_t of_warp[kThreads / 32];
    uint32_t best = across(32);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = best;
    __syncthreads();
    if (threadIdx.x == 0) {
#pragma unroll
      for (uint32_t other : of_warp) best = larger(best, other);
      raise_to(amax, best);
    }
    return best;
  }

 private:
  uint32_t best_ = 0;
};

// Every thread works out the scale for itself, which saves a launch. The first one stores it.
template <class F>
__device__ __forceinline__ float begin_cast(const fp8k_quantize_args& args) {
  const Scales scales = scales_for<F>(args, 0, has_scale(args) ? 0 : *args.amax);
  if (first_item() == 0) {
    *args.scale = scales.scale;
    raise_to(args.scale_inv, bit_cast<uint32_t>(scales.scale_inv));  // a NaN may be there already
  }
  return scales.scale;
}

// For a cast that has found the amax on its way.
template <class T>
__device__ __forceinline__ void end_cast(const fp8k_quantize_args& args, const Amax<T>& best) {
  const uint32_t bits = best.publish(args.amax);
  if (args.delayed && threadIdx.x == 0 && bits >= kExponentMask) raise_to(args.scale_inv, kNanBits);
}

// After an amax pass a cast goes backwards, because the end of the input is still in the L2 cache.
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
