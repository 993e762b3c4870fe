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
          context->path == FP8K_CUDA_HARDWARE, context->skip};
}

fp8k_error amax(const fp8k_context* context, const void* x, fp8k_dtype dtype, int64_t count,
                float* out) {
  const Queue queue = queue_of(context);
  if (fp8k_error error = message(launch_clear(queue, out, 1, nullptr))) return error;
  return message(launch_amax(queue, x, dtype, count, out, nullptr));
}

fp8k_error quantize(const fp8k_context* context, const fp8k_quantize_args* arguments) {
  const fp8k_quantize_args& args = *arguments;
  const Queue queue = queue_of(context);
  if (args.block.rows == 1) return message(launch_cast_rows(queue, args));
  if (has_blocks(args.block)) return message(launch_cast_tall(queue, args));
  cudaError_t status = launch_clear(queue, args.amax, 1, args.scale_inv);
  // Only the device knows whether a delayed scale is there yet.
  if (!status && (!args.given_scale || args.delayed)) {
    const int64_t count = args.rows * args.cols;
    status = launch_amax(queue, args.x, args.dtype, count, args.amax, args.given_scale);
  }
  if (status) return message(status);
  return message(args.codes_t ? launch_cast_transpose(queue, args) : launch_cast(queue, args));
}

fp8k_error dequantize(const fp8k_context* context, const fp8k_dequantize_args* args) {
  return message(launch_dequantize(queue_of(context), *args));
}

fp8k_error transpose(const fp8k_context* context, const uint8_t* codes, int64_t rows, int64_t cols,
                     uint8_t* codes_t) {
  return message(launch_transpose(queue_of(context), codes, rows, cols, codes_t));
}

fp8k_error rescale(const fp8k_context* context, const fp8k_rescale_args* args) {
  return message(launch_rescale(queue_of(context), *args));
}

fp8k_error linear(const fp8k_context* context, const fp8k_linear_args* args) {
  const uintptr_t addresses = uintptr_t(args->x) | uintptr_t(args->codes);
  if ((addresses | args->depth | args->block.cols) % 16) return "it needs multiples of 16 on a GPU";
  if (larger(args->rows, args->depth) > 1 << 30) return "a side of the weight is too long";
  return message(launch_linear(queue_of(context), *args));
}

fp8k_error observe(const fp8k_context* context, const fp8k_observe_args* args) {
  return message(launch_observe(queue_of(context), *args));
}

fp8k_error update_histories(const fp8k_context* context, const fp8k_history* histories,
                            int64_t count) {
  return message(launch_update_histories(queue_of(context), histories, count));
}

fp8k_error is_capturing(const fp8k_context* context, int32_t* capturing) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const fp8k_error error = message(cudaStreamIsCapturing(queue_of(context).stream, &status));
  *capturing = status != cudaStreamCaptureStatusNone;
  return error;
}

}  // namespace
}  // namespace fp8k::cuda

const fp8k::Backend& fp8k::cuda_backend() {
  static const Backend backend = {
      cuda::check_path, cuda::amax,        cuda::quantize, cuda::dequantize,
      cuda::transpose,  cuda::rescale,     cuda::observe,  cuda::update_histories,
      cuda::linear,     cuda::is_capturing};
  return backend;
}
