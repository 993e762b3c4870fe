// Stands in for torch's header, which a CPU build cannot use. ../../../../torch/ implements it.
#pragma once

#include <c10/core/Device.h>
#include <cuda_runtime_api.h>

namespace c10 {
namespace cuda {

struct CUDAStream {
  cudaStream_t handle;
  cudaStream_t stream() const { return handle; }
};

__attribute__((visibility("default"))) CUDAStream getCurrentCUDAStream(DeviceIndex device = -1);

}  // namespace cuda
}  // namespace c10
