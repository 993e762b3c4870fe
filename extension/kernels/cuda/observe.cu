// Records an amax and samples statistics on the GPU, so that neither is copied to the host.
#include "common/stats.h"
#include "cuda/scaling.cuh"

namespace fp8k::cuda {
namespace {

// Runs as a single block.
template <class T, class F>
__global__ void __launch_bounds__(kThreads) observe_kernel(Skip skip, fp8k_observe_args args) {
  if (skip) return;
  if (threadIdx.x == 0 && args.pending && is_finite(*args.quantized.amax)) {
    atomic_max(args.pending, magnitude_bits(*args.quantized.amax));
  }
  if (!args.stats) return;
  __shared__ uint32_t per_warp[kThreads / 32][5];
  const auto merge = [](SampleStats& all, auto other) {
    all.amax = larger(all.amax, other(0, all.amax));
    all.inverted_scale = larger(all.inverted_scale, other(1, all.inverted_scale));
    all.seen += other(2, all.seen);
    all.saturated += other(3, all.saturated);
    all.flushed += other(4, all.flushed);
  };
  SampleStats all = sample_stats<T, F>(args.quantized, threadIdx.x, kThreads);
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    merge(all, [=](int, uint32_t own) { return __shfl_xor_sync(0xffffffff, own, lanes); });
  }
  if (threadIdx.x % 32 == 0) {
    const uint32_t fields[] = {all.amax, all.inverted_scale, all.seen, all.saturated, all.flushed};
#pragma unroll
    for (int i = 0; i < 5; ++i) per_warp[threadIdx.x / 32][i] = fields[i];
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / 32; ++warp) {
      merge(all, [&](int field, uint32_t) { return per_warp[warp][field]; });
    }
    write_stats(all, args.stats);
  }
}

}  // namespace

fp8k_error observe(const fp8k_context& context, const fp8k_observe_args& args) {
  return with_types(args.quantized.dtype, args.quantized.format, [&](auto element, auto fp8) {
    return launch(context, observe_kernel<decltype(element), decltype(fp8)>, 1, args);
  });
}

}  // namespace fp8k::cuda
