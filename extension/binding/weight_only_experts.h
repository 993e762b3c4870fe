// The GEMMs of tokens in high precision with experts that are stored as FP8.
#pragma once

#include <ATen/ops/addmm.h>

#include "expert_rows.h"
#include "gemm_decoded.h"
#include "weight_only_linear.h"

namespace fp8ext {
namespace {

// Runs `expert` through torch's GEMM. It has the FP8 weight, and the type to dequantize that to.
void multiply_dequantized(const Context& context, fp8k_dequantize_args expert, at::ScalarType inner,
                          const Tensor& x, const MaybeTensor& bias, bool backward, Tensor out) {
  // torch does not give a small GEMM to oneDNN, and old releases then sum in bfloat16.
  if (x.is_cpu() && x.size(0) * expert.rows * expert.cols <= 16 * 16 * 16) inner = at::kFloat;
  const Tensor values = scratch(expert.rows, expert.cols, inner, kWeight, x);
  expert.out = values.data_ptr();
  expert.dtype = kernel_dtype(inner);
  context.call(fp8k_dequantize, &expert);
  const bool in_place = inner == out.scalar_type();
  Tensor sums = in_place ? out : allocate(out.sizes(), inner, x);
  const Tensor left = as_type_of(values, x), right = backward ? values : values.t();
  // Autocast leaves these forms alone.
  bias ? at::addmm_out(sums, as_type_of(values, *bias), left, right)
       : at::mm_out(sums, left, right);
  if (!in_place) out.copy_(sums);
}

// Multiplies each expert's rows by the transpose of its weight, or `backward` by the weight.
// That is experts x outputs x inputs.
Tensor weight_only_experts(const Tensor& input, const Tensor& weight, at::IntArrayRef block,
                           const Tensor& scale_inv, const MaybeTensor& any_bias,
                           const Tensor& host_bounds, at::ScalarType inner, bool backward) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const ExpertRows rows(host_bounds, input, weight);
  const Layout layout(weight.sizes().slice(1), block);
  const Context context(input.device());
  const Tensor x = aligned(input), data = aligned(weight), scales = scale_inv.contiguous();
  TORCH_CHECK_VALUE(x.size(1) == data.size(backward ? 1 : 2), "the operands of a GEMM differ in K");
  const auto* all_data =
      static_cast<uint8_t*>(checked("the weight", data, at::kByte, data.numel(), x));
  const float* all_scales = floats("the scales", scales, rows.experts * layout.scale_count, x);
  const MaybeTensor bias = any_bias ? MaybeTensor(as_type_of(x, *any_bias).contiguous()) : any_bias;
  if (bias) checked("the bias", *bias, x.scalar_type(), rows.experts * layout.rows, x);
  const Tensor out = allocate({x.size(0), data.size(backward ? 2 : 1)}, x.scalar_type(), x);
  const auto row_of = [](const Tensor& matrix, int64_t row) {
    return static_cast<char*>(matrix.data_ptr()) +
           row * matrix.sizes().back() * matrix.element_size();
  };
  for (int64_t expert = 0; expert < rows.experts; ++expert) {
    const int64_t first = rows.first(expert), count = rows.count(expert);
    if (count == 0) continue;
    const fp8k_linear_args args = {row_of(x, first),
                                   kernel_dtype(x.scalar_type()),
                                   count,
                                   layout.cols,
                                   layout.rows,
                                   all_data + expert * layout.rows * layout.cols,
                                   all_scales + expert * layout.scale_count,
                                   layout.block,
                                   bias ? row_of(*bias, expert) : nullptr,
                                   row_of(out, first)};
    if (!backward && suits_kernel(context, args, x.is_cuda())) {
      context.call(fp8k_linear, &args);
      continue;
    }
    fp8k_dequantize_args own = {args.data, FP8K_E4M3, args.rows, args.k, args.scale_inv};
    own.block = args.block;
    const MaybeTensor own_bias = bias ? MaybeTensor(rows_of(*bias, expert, 1)) : bias;
    multiply_dequantized(context, own, inner, rows_of(x, first, count), own_bias, backward,
                         rows_of(out, first, count));
  }
  rows.clear_unrouted(out);
  return out;
}

void define_weight_only_experts_ops(torch::Library& m) {
  define(m,
         "weight_only_experts(Tensor x, Tensor data, int[] block, Tensor scale_inv, Tensor? bias,"
         " Tensor host_bounds, ScalarType inner, bool backward) -> Tensor",
         weight_only_experts);
  skip_autograd(m, "weight_only_experts");
}

}  // namespace
}  // namespace fp8ext
