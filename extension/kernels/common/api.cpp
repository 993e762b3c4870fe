// The C entry points: check the arguments, then hand over to the path's back end.
#include <fp8kernels.h>
#include <fp8kernels_config.h>

#include "common/backend.h"
#include "common/numerics.h"
#include "cpu/subnormals.h"

namespace {

using fp8k::Backend;

// Only for a path that passed fp8k_check_path().
const Backend& backend_of([[maybe_unused]] fp8k_path path) {
#if FP8K_WITH_CUDA
  if (path >= FP8K_CUDA_INTEGER) return fp8k::cuda_backend();
#endif
  return fp8k::cpu_backend();
}

template <class Operation, class... Args>
fp8k_error dispatch(Operation Backend::* operation, const fp8k_context* context, Args... args) {
  if (fp8k_error error = fp8k_check_path(context->path, context->device)) return error;
  // On a GPU, the kernels read the flag.
  if (context->path < FP8K_CUDA_INTEGER && context->skip && *context->skip) return nullptr;
  const fp8k::cpu::KeepSubnormals keep;
  return (backend_of(context->path).*operation)(context, args...);
}

fp8k_error check_sizes(int64_t rows, int64_t cols, fp8k_block block = {}) {
  if (rows < 0 || cols < 0 || block.rows < 0 || block.cols < 0) return "a size is negative";
  return (block.rows == 0) == (block.cols == 0) ? nullptr : "a block is empty";
}

bool is_margin(int margin) { return margin >= 0 && margin <= FP8K_MAX_MARGIN; }

}  // namespace

int32_t fp8k_abi_version(void) { return FP8K_ABI_VERSION; }

fp8k_error fp8k_check_path(fp8k_path path, int32_t device) {
  if (path >= FP8K_CUDA_INTEGER && !FP8K_WITH_CUDA) return "fp8kernels was built without CUDA";
  return backend_of(path).check_path(path, device);
}

fp8k_error fp8k_is_capturing(const fp8k_context* context, int32_t* capturing) {
  *capturing = 0;
  return context->path < FP8K_CUDA_INTEGER ? nullptr
                                           : dispatch(&Backend::is_capturing, context, capturing);
}

fp8k_error fp8k_amax(const fp8k_context* context, const void* x, fp8k_dtype dtype, int64_t count,
                     float* amax) {
  if (fp8k_error error = check_sizes(1, count)) return error;
  return dispatch(&Backend::amax, context, x, dtype, count, amax);
}

fp8k_error fp8k_quantize(const fp8k_context* context, const fp8k_quantize_args* args) {
  if (fp8k_error error = check_sizes(args->rows, args->cols, args->block)) return error;
  if (!is_margin(args->margin)) return "the margin is out of range";
  const bool empty = args->rows == 0 || args->cols == 0, blocks = fp8k::has_blocks(args->block);
  if (!empty && !args->codes && (blocks || !args->codes_t)) return "the codes have no output";
  if (!blocks) return dispatch(&Backend::quantize, context, args);
  if (args->delayed) return "delayed scaling takes no blocks";
  if (empty) return nullptr;
  const fp8k_error error = dispatch(&Backend::quantize, context, args);
  if (error || !args->codes_t) return error;
  return fp8k_transpose(context, args->codes, args->rows, args->cols, args->codes_t);
}

fp8k_error fp8k_dequantize(const fp8k_context* context, const fp8k_dequantize_args* args) {
  if (fp8k_error error = check_sizes(args->rows, args->cols, args->block)) return error;
  if (args->rows == 0 || args->cols == 0) return nullptr;
  if (fp8k::has_blocks(args->block) && !args->scale_inv) return "the blocks have no scales";
  return dispatch(&Backend::dequantize, context, args);
}

fp8k_error fp8k_transpose(const fp8k_context* context, const uint8_t* codes, int64_t rows,
                          int64_t cols, uint8_t* codes_t) {
  if (fp8k_error error = check_sizes(rows, cols)) return error;
  if (rows == 0 || cols == 0) return nullptr;
  return dispatch(&Backend::transpose, context, codes, rows, cols, codes_t);
}

fp8k_error fp8k_rescale(const fp8k_context* context, const fp8k_rescale_args* args) {
  if (fp8k_error error = check_sizes(args->rows, args->cols)) return error;
  if (args->rows == 0 || args->cols == 0) return nullptr;
  return dispatch(&Backend::rescale, context, args);
}

fp8k_error fp8k_linear(const fp8k_context* context, const fp8k_linear_args* given) {
  fp8k_linear_args args = *given;
  if (fp8k_error error = check_sizes(args.tokens, args.depth)) return error;
  if (fp8k_error error = check_sizes(args.rows, args.depth, args.block)) return error;
  if (args.tokens == 0 || args.rows == 0) return nullptr;
  if (args.depth == 0) return "the weight has no columns";
  const auto fit = [](int64_t size, int64_t all) { return size && size < all ? size : all; };
  args.block = {fit(args.block.rows, args.rows), fit(args.block.cols, args.depth)};
  return dispatch(&Backend::linear, context, &args);
}

fp8k_error fp8k_observe(const fp8k_context* context, const fp8k_observe_args* args) {
  const fp8k_quantize_args& cast = args->cast;
  if (fp8k_error error = check_sizes(cast.rows, cast.cols, cast.block)) return error;
  if (args->pending && fp8k::has_blocks(cast.block)) return "delayed scaling takes no blocks";
  if (cast.rows == 0 || cast.cols == 0) return nullptr;
  return dispatch(&Backend::observe, context, args);
}

fp8k_error fp8k_update_histories(const fp8k_context* context, const fp8k_history* histories,
                                 int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if (histories[i].length < 1) return "a history is empty";
    if (!is_margin(histories[i].margin)) return "the margin is out of range";
  }
  return dispatch(&Backend::update_histories, context, histories, count);
}
