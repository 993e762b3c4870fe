// Stands in for CUDA, so that the host compiler can build the kernels' own .cu files.
//
// Blocks run one after the other. Each thread of a block is a fiber that runs as far as it can,
// which is the schedule most likely to show a missing barrier.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncthreads() emulator::sync_block(__FILE__, __LINE__)

// Aligned as on a GPU, so that UndefinedBehaviorSanitizer sees a misaligned access.
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct dim3 {
  explicit dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};
inline dim3 threadIdx, blockIdx, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidDevice, cudaErrorInvalidResourceHandle };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
struct cudaFuncAttributes {
  int ptxVersion;
};

// A stream belongs to one device, and work on it is refused while another is current.
struct Stream {
  int device;
};
using cudaStream_t = Stream*;

namespace emulator {

constexpr int kArchitectures[] = {80, 90};  // of the two devices, each with one multiprocessor

inline int device = 0;
inline bool reverse = false;           // the order of threads and of blocks
inline const char* dropped = nullptr;  // "FILE:LINE" of a barrier to leave out

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
void sync_block(const char* file, int line);
uint32_t exchange(uint32_t value, unsigned from_thread);

inline cudaError_t check(cudaStream_t stream) {
  return stream && stream->device == device ? cudaSuccess : cudaErrorInvalidResourceHandle;
}

}  // namespace emulator

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline uint32_t __shfl_xor_sync(uint32_t, uint32_t value, int lanes) {
  return emulator::exchange(value, threadIdx.x ^ lanes);
}

inline void atomicMax(uint32_t* address, uint32_t value) {
  uint32_t old;
  std::memcpy(&old, address, sizeof old);
  if (value > old) std::memcpy(address, &value, sizeof value);
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device" : "the stream is not this device's";
}

inline cudaError_t cudaSetDevice(int device) {
  if (device > 1) return cudaErrorInvalidDevice;
  emulator::device = device;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 1;
  return cudaSuccess;
}

inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)()) {
  attributes->ptxVersion = emulator::kArchitectures[emulator::device];
  return cudaSuccess;
}

template <class First, class Second>
void call_kernel(void (*kernel)(First, Second), void** parameters) {
  static_assert(sizeof(First) + sizeof(Second) <= 4096, "too many bytes of parameters");
  kernel(*static_cast<First*>(parameters[0]), *static_cast<Second*>(parameters[1]));
}

template <class Kernel>
cudaError_t cudaLaunchKernel(Kernel* kernel, dim3 grid, dim3 block, void** parameters, size_t,
                             cudaStream_t stream) {
  emulator::run_grid(grid.x, block.x, [=] { call_kernel(kernel, parameters); });
  return emulator::check(stream);
}
