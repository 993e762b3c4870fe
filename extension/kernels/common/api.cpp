// The C entry points: check the arguments, then hand over to the path's back end.
#include <fp8kernels.h>
#include <fp8kernels_config.h>

#include "common/backend.h"

namespace {

// Only for a path that passed fp8k_check_path().
const fp8k::Backend& backend_of([[maybe_unused]] fp8k_path path) {
#if FP8K_WITH_CUDA
  if (path >= FP8K_CUDA_INTEGER) return fp8k::cuda_backend();
#endif
  return fp8k::cpu_backend();
}

fp8k_error check(const fp8k_context* context, int64_t rows, int64_t cols = 1) {
  if (rows < 0 || cols < 0) return "a size is negative";
  return fp8k_check_path(context->path, context->device);
}

}  // namespace

int32_t fp8k_abi_version(void) { return FP8K_ABI_VERSION; }

fp8k_error fp8k_check_path(fp8k_path path, int32_t device) {
  if (path >= FP8K_CUDA_INTEGER && !FP8K_WITH_CUDA) return "fp8kernels was built without CUDA";
  return backend_of(path).check_path(path, device);
}

fp8k_error fp8k_amax(const fp8k_context* context, const void* x, fp8k_dtype dtype, int64_t count,
                     float* amax) {
  if (fp8k_error error = check(context, count)) return error;
  return backend_of(context->path).amax(context, x, dtype, count, amax);
}

fp8k_error fp8k_quantize(const fp8k_context* context, const fp8k_quantize_args* args) {
  if (fp8k_error error = check(context, args->rows, args->cols)) return error;
  if (args->margin < 0 || args->margin > FP8K_MAX_MARGIN) return "the margin is out of range";
  const bool empty = args->rows == 0 || args->cols == 0;
  if (!empty && !args->codes && !args->codes_t) return "there is no output for the codes";
  return backend_of(context->path).quantize(context, args);
}

fp8k_error fp8k_dequantize(const fp8k_context* context, const fp8k_dequantize_args* args) {
  if (fp8k_error error = check(context, args->count)) return error;
  if (args->count == 0) return nullptr;
  return backend_of(context->path).dequantize(context, args);
}

fp8k_error fp8k_transpose(const fp8k_context* context, const uint8_t* codes, int64_t rows,
                          int64_t cols, uint8_t* codes_t) {
  if (fp8k_error error = check(context, rows, cols)) return error;
  if (rows == 0 || cols == 0) return nullptr;
  return backend_of(context->path).transpose(context, codes, rows, cols, codes_t);
}
