// What a training step needs on the CPU besides casts.
#include "common/stats.h"
#include "cpu/parallel.h"

namespace fp8k::cpu {

fp8k_error rescale(const fp8k_context* context, const fp8k_rescale_args* args) {
  const Kernels& kernels = *kernels_for(context->path);
  run_items(*context, args->rows, args->cols,
            [&](int64_t row) { kernels.rescale_row(*args, row); });
  return nullptr;
}

fp8k_error observe(const fp8k_context*, const fp8k_observe_args* args) {
  const fp8k_quantize_args& cast = args->cast;
  if (args->pending && is_finite(*cast.amax)) *args->pending = larger(*args->pending, *cast.amax);
  if (args->survey) {
    with_types(cast.dtype, cast.format, [&](auto element, auto fp8) {
      write_survey(tally<decltype(element), decltype(fp8)>(cast, 0, 1), args->survey);
    });
  }
  return nullptr;
}

fp8k_error update_histories(const fp8k_context*, const fp8k_history* histories, int64_t count) {
  for (int64_t i = 0; i < count * FP8K_STATE_ROWS; ++i) {
    Ring ring(histories[i / FP8K_STATE_ROWS], int(i % FP8K_STATE_ROWS));
    ring.advance(ring.peak(0, 1));
  }
  return nullptr;
}

}  // namespace fp8k::cpu
