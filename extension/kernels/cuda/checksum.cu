#include "common/checksum.h"
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"

namespace fp8k::cuda {
namespace {

constexpr int kWarps = kThreads / 32;

// Returns this lane's share of a chunk's checksum.
template <bool Whole>
__device__ __forceinline__ uint64_t lane_sum(const fp8k_checksum_args& args, int64_t chunk) {
  uint64_t sum = 0;
#pragma unroll
  for (int k = 0; k < FP8K_CHECKSUM_CHUNK / (32 * 16); ++k) {
    const int word = (k * 32 + threadIdx.x % 32) * 4;
    const int64_t at = chunk * (FP8K_CHECKSUM_CHUNK / 2) + 2 * word;
    const Packet<16> packet =
        load<16, Whole>(static_cast<const uint16_t*>(args.x), at, args.bytes / 2 - at);
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      sum += checksum_term(packet.word[i] + checksum_key(word + i),
                           packet.word[i + 1] + checksum_key(word + i + 1));
    }
  }
  return sum;
}

// Each warp takes a chunk.
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    checksum_kernel(Skip skip, fp8k_checksum_args args) {
  if (skip) return;
  const int64_t chunks = ceil_div(args.bytes, FP8K_CHECKSUM_CHUNK);
  const int64_t whole = is_aligned(args.x, 16) ? args.bytes / FP8K_CHECKSUM_CHUNK : 0;
  for (int64_t chunk = first_item() / 32; chunk < chunks; chunk += item_stride() / 32) {
    uint64_t sum = chunk < whole ? lane_sum<true>(args, chunk) : lane_sum<false>(args, chunk);
    for (int lanes = 16; lanes > 0; lanes /= 2) {
      const uint64_t high = __shfl_xor_sync(0xffffffff, uint32_t(sum >> 32), lanes);
      sum += high << 32 | __shfl_xor_sync(0xffffffff, uint32_t(sum), lanes);
    }
    if (threadIdx.x % 32 == 0 && args.sums[chunk] != sum) {
      args.sums[chunk] = sum;
      *args.unchanged = 0;
    }
  }
}

}  // namespace

fp8k_error checksum(const fp8k_context& context, const fp8k_checksum_args& args) {
  return launch(context, checksum_kernel, ceil_div(args.bytes, kWarps * FP8K_CHECKSUM_CHUNK), args);
}

}  // namespace fp8k::cuda
