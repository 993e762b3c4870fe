// The small kernels of a training step. With them, no amax or scale ever visits the host.
#include "common/stats.h"
#include "cuda/scaling.cuh"

namespace fp8k::cuda {
namespace {

// One block does it all.
template <class T, class F>
__global__ void __launch_bounds__(kThreads) observe_kernel(Skip skip, fp8k_observe_args args) {
  if (skip) return;
  if (threadIdx.x == 0 && args.pending && is_finite(*args.cast.amax)) {
    raise_to(args.pending, magnitude_bits(*args.cast.amax));
  }
  if (!args.survey) return;
  __shared__ uint32_t of_warp[kThreads / 32][5];
  const auto merge = [](Tally& all, auto other) {
    all.amax = larger(all.amax, other(0, all.amax));
    all.inverted_scale = larger(all.inverted_scale, other(1, all.inverted_scale));
    all.seen += other(2, all.seen);
    all.saturated += other(3, all.saturated);
    all.flushed += other(4, all.flushed);
  };
  Tally all = tally<T, F>(args.cast, threadIdx.x, kThreads);
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    merge(all, [=](int, uint32_t own) { return __shfl_xor_sync(0xffffffff, own, lanes); });
  }
  if (threadIdx.x % 32 == 0) {
    const uint32_t fields[] = {all.amax, all.inverted_scale, all.seen, all.saturated, all.flushed};
#pragma unroll
    for (int i = 0; i < 5; ++i) of_warp[threadIdx.x / 32][i] = fields[i];
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / 32; ++warp) {
      merge(all, [&](int field, uint32_t) { return of_warp[warp][field]; });
    }
    write_survey(all, args.survey);
  }
}

// The layers travel as kernel parameters, which a CUDA graph keeps, and which hold 4 KiB.
constexpr int kLayersPerLaunch = 250;

struct Histories {
  int count;
  fp8k_history of_layer[kLayersPerLaunch];
};

// A warp takes a row. Its shuffles also keep lane 0 from writing before the others have read.
__global__ void __launch_bounds__(kThreads) update_histories_kernel(Skip skip, Histories all) {
  if (skip) return;
  const int lane = threadIdx.x % 32;
  for (int64_t i = first_item() / 32; i < all.count * FP8K_STATE_ROWS; i += item_stride() / 32) {
    const fp8k_history history = all.of_layer[i / FP8K_STATE_ROWS];
    Ring ring(history, int(i % FP8K_STATE_ROWS));
    Amax<float> best;
    best.add({{ring.peak(lane, 32)}});
    const uint32_t peak = best.across(32);
    if (lane == 0) ring.advance(peak);
  }
}

}  // namespace

cudaError_t launch_observe(const Queue& queue, const fp8k_observe_args& args) {
  return with_types(args.cast.dtype, args.cast.format, [&](auto element, auto fp8) {
    return launch(queue, observe_kernel<decltype(element), decltype(fp8)>, 1, args);
  });
}

cudaError_t launch_update_histories(const Queue& queue, const fp8k_history* histories,
                                    int64_t count) {
  for (int64_t first = 0; first < count; first += kLayersPerLaunch) {
    Histories some = {int(smaller<int64_t>(kLayersPerLaunch, count - first)), {}};
    memcpy(some.of_layer, histories + first, some.count * sizeof *histories);
    const int64_t pieces = ceil_div(some.count * FP8K_STATE_ROWS, kThreads / 32);
    if (cudaError_t status = launch(queue, update_histories_kernel, pieces, some)) return status;
  }
  return cudaSuccess;
}

}  // namespace fp8k::cuda
