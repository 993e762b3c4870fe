// Quantizes blocks that are one row high: whole rows, or runs such as 1 x 128.
//
// A few lanes of a warp take a block. One of up to 2 KiB stays in their registers between the amax
// and the cast, so it is read once. A longer one is read again, backwards, out of the cache.
#include "cuda/scaling.cuh"

namespace fp8k::cuda {
namespace {

template <class T>
FP8K_INLINE int lanes_for(int64_t width) {
  int lanes = 1;
  while (lanes < 32 && lanes * kPacketsPerThread * kPerPacket<T> < width) lanes *= 2;
  return lanes;
}

// Quantizes one block. With `Whole`, every packet is aligned and wholly inside or outside it.
// Otherwise a thread takes one packet at a time: several ragged ones would not fit its registers.
template <class T, class F, bool Hardware, bool Whole>
__device__ __forceinline__ void cast_block(const fp8k_quantize_args& args, int64_t block,
                                           int lanes) {
  constexpr int kPackets = Whole ? kPacketsPerThread : 1;
  const int lane = threadIdx.x % lanes, step = lanes * kPerPacket<T>, batch = kPackets * step;
  const int64_t blocks_per_row = ceil_div(args.cols, args.block.cols);
  const int64_t row = block / blocks_per_row, left = block % blocks_per_row * args.block.cols;
  const int64_t start = row * args.cols + left + lane * kPerPacket<T>;
  // Lanes past the last block only join the shuffles.
  const int64_t width = row < args.rows ? smaller(args.block.cols, args.cols - left) : 0;
  const int64_t valid = width - lane * kPerPacket<T>;  // from `start` on
  Packet<16> x[kPackets];
  const auto read = [&](int64_t at) {
#pragma unroll
    for (int k = 0; k < kPackets; ++k, at += step) {
      x[k] = at < valid ? load<16, Whole>(static_cast<const T*>(args.x), start + at, valid - at)
                        : Packet<16>{};
    }
  };

  Amax<T> best;
  int64_t last = 0;
#pragma unroll 1
  for (;; last += batch) {
    read(last);
#pragma unroll
    for (const Packet<16>& packet : x) best.add(packet);
    if (last + batch >= width) break;
  }
  const float amax = bit_cast<float>(best.reduce_lanes(lanes));
  if (width == 0) return;
  const Scales scales = scales_for<F>(args, block, amax);
  if (lane == 0) {
    args.amax[block] = amax;
    store_scales(args, block, scales);
  }
#pragma unroll 1
  for (;; read(last -= batch)) {
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      const int64_t at = last + k * step;
      const Fp8Packet<T> data = encode_packet<T, F, Hardware>(x[k], scales.scale);
      if (at < valid) store<Whole>(args.data, start + at, valid - at, data);
    }
    if (last == 0) break;
  }
}

template <class T, class F, bool Hardware>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    cast_rows_kernel(Skip skip, fp8k_quantize_args args) {
  if (skip) return;
  const int lanes = lanes_for<T>(args.block.cols), groups = kThreads / lanes;
  const bool whole = args.cols % kPerPacket<T> == 0 && args.block.cols % kPerPacket<T> == 0 &&
                     is_aligned(args.x, 16) && is_aligned(args.data, kPerPacket<T>);
  const int64_t blocks = block_count(args);
  for (int64_t first = int64_t{blockIdx.x} * groups; first < blocks; first += gridDim.x * groups) {
    const int64_t block = first + threadIdx.x / lanes;
    whole ? cast_block<T, F, Hardware, true>(args, block, lanes)
          : cast_block<T, F, Hardware, false>(args, block, lanes);
  }
}

}  // namespace

fp8k_error launch_cast_rows(const fp8k_context& context, const fp8k_quantize_args& args) {
  return with_types(args.dtype, args.format, [&](auto element, auto fp8) {
    using T = decltype(element);
    using F = decltype(fp8);
    const auto kernel =
        is_hardware(context) ? cast_rows_kernel<T, F, true> : cast_rows_kernel<T, F, false>;
    const int groups = kThreads / lanes_for<T>(args.block.cols);
    return launch(context, kernel, ceil_div(block_count(args), groups), args);
  });
}

}  // namespace fp8k::cuda
