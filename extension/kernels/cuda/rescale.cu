// A GEMM's epilogue: applies the scales and the bias in one pass.
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"

namespace fp8k::cuda {
namespace {

constexpr int kRun = 8;  // the elements of a row that a thread takes: one or two packets

template <class T>
struct Run {
  Packet<16> packets[kRun / kPerPacket<T>] = {};

  __device__ __forceinline__ void read(const void* base, int64_t at, int64_t valid) {
#pragma unroll
    for (int i = 0; i < kRun; i += kPerPacket<T>) {
      packets[i / kPerPacket<T>] = load<16, false>(static_cast<const T*>(base), at + i, valid - i);
    }
  }

  __device__ __forceinline__ float operator[](int i) const {
    return element<T>(packets[i / kPerPacket<T>], i % kPerPacket<T>);
  }
};

template <class In, class Out>
__global__ void __launch_bounds__(kThreads) rescale_kernel(Skip skip, fp8k_rescale_args args) {
  if (skip) return;
  const int64_t runs = ceil_div(args.cols, kRun);
  const bool each_col = args.col_scale && args.scale_each_col;
  const float col_scale = args.col_scale ? *args.col_scale : 1.0f;
  for (int64_t item = first_item(); item < args.rows * runs; item += item_stride()) {
    const int64_t row = item / runs, col = item % runs * kRun;
    const int64_t at = row * args.cols + col, valid = args.cols - col;
    const float row_scale = args.row_scale ? args.row_scale[args.scale_each_row ? row : 0] : 1.0f;
    Run<In> x;
    Run<float> scales, bias;
    x.read(args.x, at, valid);
    if (each_col) scales.read(args.col_scale, col, valid);
    if (args.bias) bias.read(args.bias, col, valid);
#pragma unroll
    for (int first = 0; first < kRun; first += kPerPacket<Out>) {
      const Packet<16> out = pack<Out>([&](int i) {
        i += first;
        return x[i] * row_scale * (each_col ? scales[i] : col_scale) + bias[i];
      });
      store<false>(static_cast<Out*>(args.out), at + first, valid - first, out);
    }
  }
}

}  // namespace

fp8k_error rescale(const fp8k_context& context, const fp8k_rescale_args& args) {
  const int64_t pieces = ceil_div(args.rows * ceil_div(args.cols, kRun), kThreads);
  return with_type(args.dtype, [&](auto in) {
    return with_type(args.out_dtype, [&](auto out) {
      return launch(context, rescale_kernel<decltype(in), decltype(out)>, pieces, args);
    });
  });
}

}  // namespace fp8k::cuda
