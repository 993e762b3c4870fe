// Launching, and the launchers that the .cu files offer each other.
#pragma once

#include <cuda_runtime.h>

#include "common/numerics.h"

namespace fp8k::cuda {

struct Queue {
  cudaStream_t stream;
  int multiprocessors;
  bool hardware_convert;
  const uint32_t* skip;
};

// Zeroes `count` amaxes, and `*scale_inv` unless that is null. The three launchers after it only
// raise these. launch_amax() does nothing where `*unless` is not 0.
cudaError_t launch_clear(const Queue&, float* amax, int64_t count, float* scale_inv);
cudaError_t launch_amax(const Queue&, const void* x, fp8k_dtype, int64_t count, float* amax,
                        const float* unless);
cudaError_t launch_cast(const Queue&, const fp8k_quantize_args&);
cudaError_t launch_cast_transpose(const Queue&, const fp8k_quantize_args&);

cudaError_t launch_cast_rows(const Queue&, const fp8k_quantize_args&);
cudaError_t launch_cast_tall(const Queue&, const fp8k_quantize_args&);
cudaError_t launch_transpose(const Queue&, const uint8_t* codes, int64_t rows, int64_t cols,
                             uint8_t* codes_t);
cudaError_t launch_dequantize(const Queue&, const fp8k_dequantize_args&);
cudaError_t launch_rescale(const Queue&, const fp8k_rescale_args&);
cudaError_t launch_linear(const Queue&, const fp8k_linear_args&);
cudaError_t launch_observe(const Queue&, const fp8k_observe_args&);
cudaError_t launch_update_histories(const Queue&, const fp8k_history* histories, int64_t count);

namespace {

constexpr int kThreads = 256;

// For kernels in which nvcc otherwise spends 128 registers on ragged edges.
constexpr int kResidentBlocks = 3;

// The flat kernels work in spans: each thread has this many packets in flight before it uses one.
constexpr int kPacketsPerThread = 4;

template <class T>
constexpr int kSpan = kThreads * kPacketsPerThread * (16 / sizeof(T));

// Where packet `k` of this thread starts, so that each access of a warp is contiguous.
template <class T>
__device__ __forceinline__ int64_t packet_start(int64_t span, int k) {
  return span * kSpan<T> + (k * kThreads + threadIdx.x) * (16 / sizeof(T));
}

// For kernels in which each thread takes one item at a time.
__device__ __forceinline__ int64_t first_item() {
  return int64_t{blockIdx.x} * kThreads + threadIdx.x;
}
__device__ __forceinline__ int64_t item_stride() { return int64_t{gridDim.x} * kThreads; }

// The first parameter of every kernel.
struct Skip {
  const uint32_t* flag;
  __device__ __forceinline__ explicit operator bool() const { return flag && *flag; }
};

// Blocks loop over the pieces of work. There are enough for several waves, so that the last one
// matters little, and few enough that their atomics on the amax do not.
template <class Args>
cudaError_t launch(const Queue& queue, void (*kernel)(Skip, Args), int64_t pieces, Args args) {
  const int64_t blocks = larger<int64_t>(1, smaller<int64_t>(pieces, 32 * queue.multiprocessors));
  Skip skip = {queue.skip};
  void* parameters[] = {&skip, &args};
  // Older toolkits cannot deduce the kernel's type.
  return cudaLaunchKernel<void(Skip, Args)>(kernel, dim3(unsigned(blocks)), dim3(kThreads),
                                            parameters, 0, queue.stream);
}

}  // namespace
}  // namespace fp8k::cuda
