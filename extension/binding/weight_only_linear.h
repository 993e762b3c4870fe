// The GEMM of a few tokens in high precision with a weight that is stored as FP8.
#pragma once

#include "context.h"
#include "library.h"
#include "tensors.h"

namespace fp8ext {
namespace {

// Returns `input` contiguous, and on a GPU aligned for the kernel's 16-byte loads.
Tensor aligned(const Tensor& input) {
  const Tensor x = input.contiguous();
  return x.is_cuda() && reinterpret_cast<uintptr_t>(x.data_ptr()) % 16 ? x.clone() : x;
}

// Returns x * transpose(weight) + bias, for an `x` of any number of dimensions.
Tensor weight_only_linear(const Tensor& input, const Tensor& weight, at::IntArrayRef block,
                          const Tensor& scale_inv, const MaybeTensor& bias) {
  check_matrix(weight);
  const Layout tokens(input.sizes(), {0, 0}), layout(weight.sizes(), block);
  TORCH_CHECK_VALUE(input.dim() > 0 && tokens.cols == layout.cols, "the input's shape is ",
                    input.sizes(), ", but the layer takes ", layout.cols, " features");
  const Context context(input.device());
  const Tensor x = aligned(input), data = aligned(weight), scales = scale_inv.contiguous();
  const MaybeTensor cast_bias = bias ? MaybeTensor(bias->to(x.scalar_type()).contiguous()) : bias;
  at::DimVector shape(x.sizes().begin(), x.sizes().end());
  shape.back() = layout.rows;
  Tensor out = allocate(shape, x.scalar_type(), x);
  fp8k_linear_args args = {};
  args.x = x.data_ptr();
  args.dtype = kernel_dtype(x.scalar_type());
  args.tokens = tokens.rows;
  args.k = layout.cols;
  args.rows = layout.rows;
  args.data = static_cast<uint8_t*>(checked("the weight", data, at::kByte, data.numel(), x));
  args.block = layout.block;
  args.scale_inv = floats("weight_scale_inv", scales, layout.scale_count, x);
  args.bias = cast_bias ? checked("the bias", *cast_bias, x.scalar_type(), args.rows, x) : nullptr;
  args.out = out.data_ptr();
  context.call(fp8k_linear, &args);
  return out;
}

void define_weight_only_linear_ops(torch::Library& m) {
  define(m,
         "multiply(Tensor x, Tensor codes, int[] block, Tensor scale_inv, Tensor? bias) -> Tensor",
         weight_only_linear);
  skip_autograd(m, "multiply");
}

}  // namespace
}  // namespace fp8ext
