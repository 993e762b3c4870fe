// Launching, and the launchers that the .cu files offer each other.
#pragma once

#include <cuda_runtime.h>

#include "common/numerics.h"

namespace fp8k::cuda {

struct Queue {
  cudaStream_t stream;
  int multiprocessors;
  bool hardware_convert;
};

// A launcher that finds an amax raises `*amax`, which the caller has zeroed.
cudaError_t launch_amax(const Queue&, const void* x, fp8k_dtype, int64_t count, float* amax);
cudaError_t launch_cast(const Queue&, const fp8k_quantize_args&);
cudaError_t launch_cast_transpose(const Queue&, const fp8k_quantize_args&);
cudaError_t launch_transpose(const Queue&, const uint8_t* codes, int64_t rows, int64_t cols,
                             uint8_t* codes_t);
cudaError_t launch_dequantize(const Queue&, const fp8k_dequantize_args&);

namespace {

constexpr int kThreads = 256;

// The flat kernels work in spans: each thread has this many packets in flight before it uses one.
constexpr int kPacketsPerThread = 4;

template <class T>
constexpr int kSpan = kThreads * kPacketsPerThread * (16 / sizeof(T));

// Where packet `k` of this thread starts, so that each access of a warp is contiguous.
template <class T>
__device__ __forceinline__ int64_t packet_start(int64_t span, int k) {
  return span * kSpan<T> + (k * kThreads + threadIdx.x) * (16 / sizeof(T));
}

// Blocks loop over the pieces of work. There are enough for several waves, so that the last one
// matters little, and few enough that their atomics on the amax do not.
template <class Args>
cudaError_t launch(const Queue& queue, void (*kernel)(Args), int64_t pieces, Args args) {
  const int64_t blocks = larger<int64_t>(1, smaller<int64_t>(pieces, 32 * queue.multiprocessors));
  void* parameters[] = {&args};
  // Older toolkits cannot deduce the kernel's type.
  return cudaLaunchKernel<void(Args)>(kernel, dim3(unsigned(blocks)), dim3(kThreads), parameters, 0,
                                      queue.stream);
}

}  // namespace
}  // namespace fp8k::cuda
