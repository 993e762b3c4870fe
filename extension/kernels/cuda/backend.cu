// The CUDA back end: what each device can do, and which kernels a call enqueues.
#include <atomic>
#include <ptx.cuh>

#include "common/backend.h"
#include "cuda/launch.cuh"

namespace fp8k::cuda {
namespace {

constexpr int kMaxDevices = 128;

struct Device {
  std::atomic<int> multiprocessors{0};  // 0 until the device has been asked
  // The architecture that the loaded code was compiled for. It is below the GPU's own when the
  // library has nothing newer, and then the code has no FP8 instructions.
  std::atomic<int> code_arch{0};
};
Device devices[kMaxDevices];

__global__ void probe_kernel() {}

fp8k_error message(cudaError_t status) {
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();  // reported here, so do not leave it for the next caller
  return cudaGetErrorString(status);
}

// The runtime is linked statically, so it is not the caller's: tell it the device every time.
fp8k_error select_device(int index) {
  if (index < 0 || index >= kMaxDevices) return "the device index is out of range";
  if (fp8k_error error = message(cudaSetDevice(index))) return error;
  Device& device = devices[index];
  if (device.multiprocessors) return nullptr;
  cudaFuncAttributes attributes;
  int count = 0;
  cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
  if (!status) status = cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, index);
  if (status) return message(status);
  device.code_arch = attributes.ptxVersion;
  device.multiprocessors = count;
  return nullptr;
}

// Every call passes through here first, so the functions below find their device selected.
fp8k_error check_path(fp8k_path path, int32_t index) {
  if (fp8k_error error = select_device(index)) return error;
  if (path == FP8K_CUDA_HARDWARE && devices[index].code_arch < FP8K_FIRST_FP8_ARCH) {
    return "the FP8 convert needs a GPU of capability 8.9 or newer, and kernels built for it";
  }
  return nullptr;
}

Queue queue_of(const fp8k_context* context) {
  return {static_cast<cudaStream_t>(context->stream), devices[context->device].multiprocessors,
          context->path == FP8K_CUDA_HARDWARE};
}

fp8k_error clear(const Queue& queue, float* amax) {
  return message(cudaMemsetAsync(amax, 0, sizeof *amax, queue.stream));
}

fp8k_error amax(const fp8k_context* context, const void* x, fp8k_dtype dtype, int64_t count,
                float* out) {
  const Queue queue = queue_of(context);
  if (fp8k_error error = clear(queue, out)) return error;
  return message(launch_amax(queue, x, dtype, count, out));
}

fp8k_error quantize(const fp8k_context* context, const fp8k_quantize_args* args) {
  const Queue queue = queue_of(context);
  const fp8k_error error =
      args->given_scale ? clear(queue, args->amax)
                        : amax(context, args->x, args->dtype, args->rows * args->cols, args->amax);
  if (error) return error;
  return message(args->codes_t ? launch_cast_transpose(queue, *args) : launch_cast(queue, *args));
}

fp8k_error dequantize(const fp8k_context* context, const fp8k_dequantize_args* args) {
  return message(launch_dequantize(queue_of(context), *args));
}

fp8k_error transpose(const fp8k_context* context, const uint8_t* codes, int64_t rows, int64_t cols,
                     uint8_t* codes_t) {
  return message(launch_transpose(queue_of(context), codes, rows, cols, codes_t));
}

}  // namespace
}  // namespace fp8k::cuda

const fp8k::Backend& fp8k::cuda_backend() {
  static const Backend backend = {cuda::check_path, cuda::amax, cuda::quantize, cuda::dequantize,
                                  cuda::transpose};
  return backend;
}
