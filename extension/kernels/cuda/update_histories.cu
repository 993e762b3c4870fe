// Advances the amax histories of many layers in one launch.
#include "common/history.h"
#include "cuda/scaling.cuh"

namespace fp8k::cuda {
namespace {

// The layers travel as kernel parameters, which a CUDA graph keeps, and which hold 4 KiB.
constexpr int kLayersPerLaunch = 250;

struct Histories {
  int count;
  fp8k_history layers[kLayersPerLaunch];
};

// A warp takes a row. Its shuffles also keep lane 0 from writing before the others have read.
__global__ void __launch_bounds__(kThreads) update_histories_kernel(Skip skip, Histories all) {
  if (skip) return;
  const int lane = threadIdx.x % 32;
  for (int64_t i = first_item() / 32; i < all.count * FP8K_STATE_ROWS; i += item_stride() / 32) {
    const fp8k_history history = all.layers[i / FP8K_STATE_ROWS];
    AmaxHistory amaxes(history, int(i % FP8K_STATE_ROWS));
    Amax<float> best;
    best.add({{amaxes.max_amax(lane, 32)}});
    const uint32_t max_amax = best.reduce_lanes(32);
    if (lane == 0) amaxes.advance(max_amax);
  }
}

}  // namespace

fp8k_error update_histories(const fp8k_context& context, const fp8k_update_histories_args& args) {
  for (int64_t first = 0; first < args.count; first += kLayersPerLaunch) {
    Histories batch = {int(smaller<int64_t>(kLayersPerLaunch, args.count - first)), {}};
    memcpy(batch.layers, args.histories + first, batch.count * sizeof(fp8k_history));
    const int64_t pieces = ceil_div(batch.count * FP8K_STATE_ROWS, kThreads / 32);
    if (fp8k_error error = launch(context, update_histories_kernel, pieces, batch)) return error;
  }
  return nullptr;
}

}  // namespace fp8k::cuda
