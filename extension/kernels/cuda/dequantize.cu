// The output is the larger side here, so it is the stores that are 16 bytes wide.
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"

namespace fp8k::cuda {
namespace {

// The value of code `i` of a packet. `i` must be a constant after unrolling.
template <class F, bool Hardware, int Bytes>
__device__ __forceinline__ float decode(const Packet<Bytes>& codes, int i) {
  const uint16_t pair = uint16_t(codes.word[i / 4] >> (i / 2 % 2 * 16));
  if constexpr (Hardware && std::is_same_v<F, E4M3>) {
    return ptx::cvt_f32_f16(uint16_t(ptx::cvt_f16x2_e4m3x2(pair) >> (i % 2 * 16)));
  } else {
    const uint32_t shifted = (i % 2 ? pair : pair << 8) & 0xff00;
    return ptx::cvt_f32_f16(uint16_t(code_to_half<F>(shifted))) * F::kHalfFactor;
  }
}

template <class T, class F, bool Hardware>
__device__ __forceinline__ Packet<16> decode_packet(const Codes<T>& codes, float scale_inv) {
  const auto value = [&](int i) { return decode<F, Hardware>(codes, i) * scale_inv; };
  Packet<16> out;
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    if constexpr (std::is_same_v<T, float>) {
      out.word[w] = bit_cast<uint32_t>(value(w));
    } else if constexpr (std::is_same_v<T, Half>) {
      out.word[w] = ptx::cvt_f16x2_f32(value(2 * w + 1), value(2 * w));
    } else {
      out.word[w] = ptx::cvt_bf16x2_f32(value(2 * w + 1), value(2 * w));
    }
  }
  return out;
}

template <class T, class F, bool Hardware, bool Whole>
__device__ __forceinline__ void dequantize_span(const fp8k_dequantize_args& args, int64_t span,
                                                float scale_inv) {
  Codes<T> codes[kPacketsPerThread];
#pragma unroll
  for (int k = 0; k < kPacketsPerThread; ++k) {
    const int64_t at = packet_start<T>(span, k);
    codes[k] = load<kPerPacket<T>, Whole>(args.codes, at, args.count - at);
  }
#pragma unroll
  for (int k = 0; k < kPacketsPerThread; ++k) {
    const int64_t at = packet_start<T>(span, k);
    store<Whole>(static_cast<T*>(args.out), at, args.count - at,
                 decode_packet<T, F, Hardware>(codes[k], scale_inv));
  }
}

template <class T, class F, bool Hardware>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(fp8k_dequantize_args args) {
  const int64_t spans = ceil_div(args.count, kSpan<T>);
  const bool aligned = is_aligned(args.out, 16) && is_aligned(args.codes, kPerPacket<T>);
  const int64_t whole = aligned ? args.count / kSpan<T> : 0;
  const float scale_inv = *args.scale_inv;
  for (int64_t span = blockIdx.x; span < spans; span += gridDim.x) {
    span < whole ? dequantize_span<T, F, Hardware, true>(args, span, scale_inv)
                 : dequantize_span<T, F, Hardware, false>(args, span, scale_inv);
  }
}

}  // namespace

cudaError_t launch_dequantize(const Queue& queue, const fp8k_dequantize_args& args) {
  return with_types(args.dtype, args.format, [&](auto element, auto fp8) {
    using T = decltype(element);
    using F = decltype(fp8);
    constexpr bool kCanUseHardware = std::is_same_v<F, E4M3>;  // E5M2 needs only a shift
    const auto kernel = queue.hardware_convert ? dequantize_kernel<T, F, kCanUseHardware>
                                               : dequantize_kernel<T, F, false>;
    return launch(queue, kernel, ceil_div(args.count, kSpan<T>), args);
  });
}

}  // namespace fp8k::cuda
