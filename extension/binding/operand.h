// A quantized matrix, as one side of a GEMM.
#pragma once

#include "quantize.h"
#include "settings.h"

namespace fp8ext {
namespace {

// What ran a GEMM, from the slowest. fp8ext's Python has the same order.
enum Backend { kNoGemm, kFloat32, kBFloat16, kCublasLt };

struct Operand {
  Role role;
  int axis;  // that its GEMM contracts
  fp8k_format format;
  fp8k_scaling scaling;
  std::array<int64_t, 2> shape;
  Block block;
  Tensor data, data_t;                  // contiguous, of any shape; one of them may be undefined
  Tensor scale_inv;                     // for the blocks of `data`
  bool has_tensor_core_scales = false;  // which are blocks, laid out as fp8k_scaling says
  Tensor decoded;

  Operand() = default;
  Operand(const LayerSettings& settings, Role role, int axis, int64_t rows, int64_t cols)
      : role(role),
        axis(axis),
        format(settings.format_of(role)),
        scaling(settings.scaling_of(role)),
        shape{rows, cols},
        block(settings.block_of(role, axis)) {}

  int64_t numel() const { return shape[0] * shape[1]; }
  bool has_blocks() const { return scaling == FP8K_PER_1X128 || scaling == FP8K_PER_128X128; }

  const float* scales() const {
    return floats("scale_inv", scale_inv, Layout(shape, block).scale_count, scale_inv);
  }

  void make_scales_row_major() {
    if (!has_tensor_core_scales) return;
    const int64_t rows = ceil_div(shape[0], block[0]), cols = ceil_div(shape[1], block[1]);
    std::array<int64_t, 2> strides = {axis ? 1 : cols, axis ? rows : 1};
    if (scaling == FP8K_PER_128X128) {
      strides = {axis ? round_up(cols, 4) : 1, axis ? 1 : round_up(rows, 4)};
    }
    scale_inv = scale_inv.as_strided({rows, cols}, strides).contiguous();
    has_tensor_core_scales = false;
  }

  // Returns the FP8 data, or its transpose. Whichever is missing is made from the other.
  const Tensor& fp8_data(const Context& context, bool transposed) {
    Tensor &wanted = transposed ? data_t : data, &other = transposed ? data : data_t;
    if (wanted.defined()) return wanted;
    return wanted = transpose_as(context, other, shape[!transposed], shape[transposed]);
  }
};

// a * transpose(b) + bias in `dtype`, where each operand is contracted along its axis.
struct Gemm {
  Operand& a;
  int a_axis;
  Operand& b;
  int b_axis;
  MaybeTensor bias;
  at::ScalarType dtype;
  bool fast_accumulation;
  Tensor converted_bias;  // in the type that the back end will most likely want, or undefined
  Tensor out;  // where the result should go if the back end can put it there, or undefined

  Tensor room_for_result(const Tensor& like) const {
    return out.defined() ? out : allocate({rows(), cols()}, dtype, like);
  }

  Tensor bias_as(at::ScalarType wanted) const {
    const bool is_ready = converted_bias.defined() && converted_bias.scalar_type() == wanted;
    return is_ready ? converted_bias : bias->to(wanted).contiguous();
  }

  int64_t rows() const { return a.shape[1 - a_axis]; }
  int64_t cols() const { return b.shape[1 - b_axis]; }
  int64_t k() const { return a.shape[a_axis]; }
};

// Applies to a GEMM's `sums` the operands' scales, unless they are `scaled`, and then the bias.
Tensor epilogue(const Context& context, const Gemm& gemm, const Tensor& sums, bool scaled) {
  if (scaled && !gemm.bias && sums.scalar_type() == gemm.dtype) return sums;
  fp8k_rescale_args args = {};
  if (!scaled) {
    args.row_scale = gemm.a.scales();
    args.col_scale = gemm.b.scales();
    args.scale_each_row = gemm.a.scale_inv.numel() != 1;
    args.scale_each_col = gemm.b.scale_inv.numel() != 1;
  }
  const MaybeTensor bias = gemm.bias ? MaybeTensor(gemm.bias_as(at::kFloat)) : gemm.bias;
  // A GPU reads through a cache that is only for data that the kernel does not write.
  const bool in_place = sums.is_cpu() && sums.scalar_type() == gemm.dtype;
  Tensor out = in_place ? sums : gemm.room_for_result(sums);
  args.x = sums.data_ptr();
  args.dtype = kernel_dtype(sums.scalar_type());
  args.rows = gemm.rows();
  args.cols = gemm.cols();
  args.bias = floats("bias", bias, gemm.cols(), sums);
  args.out = out.data_ptr();
  args.out_dtype = kernel_dtype(gemm.dtype);
  context.call(fp8k_rescale, &args);
  return out;
}

}  // namespace
}  // namespace fp8ext
