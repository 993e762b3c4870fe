// The GEMM without FP8 tensor cores: the operands are decoded exactly, for torch's own.
#pragma once

#include <ATen/ops/mm.h>
#include <c10/core/InferenceMode.h>

#include "operand.h"

namespace fp8ext {
namespace {

constexpr int kSums = kRoles;

// On the CPU, malloc hands blocks of a few megabytes back to the system, and faulting them in again
// costs more than decoding does. So each thread keeps one for each role, and one for the sums
// before they are scaled. A GPU has torch's cache.
Tensor scratch(int64_t rows, int64_t cols, at::ScalarType dtype, int role, const Tensor& beside) {
  const int64_t bytes = rows * cols * int64_t(c10::elementSize(dtype));
  if (!beside.is_cpu() || bytes < (64 << 10) || bytes > (32 << 20)) {
    return allocate({rows, cols}, dtype, beside);
  }
  static thread_local Tensor blocks[kSums + 1][2];
  Tensor& block = blocks[role][dtype == at::kFloat];
  if (!block.defined() || block.numel() < rows * cols) {
    const c10::InferenceMode ordinary(false);
    block = allocate({rows * cols}, dtype, beside);
  }
  return block.as_strided({rows, cols}, {cols, 1});
}

// Block scales vary along the contracted axis, so they go into the decoded values.
const Tensor& decode(const Context& context, Operand& x, at::ScalarType dtype) {
  if (x.decoded.defined() && x.decoded.scalar_type() == dtype) return x.decoded;
  x.decoded = scratch(x.shape[0], x.shape[1], dtype, x.role, x.scale_inv);
  fp8k_dequantize_args args = {};
  args.codes = x.data(context, false).data_ptr<uint8_t>();
  args.format = x.format;
  args.rows = x.shape[0];
  args.cols = x.shape[1];
  if (x.has_blocks()) {
    args.block = Layout(x.shape, x.block).block;
    args.scale_inv = x.scales();
  }
  args.out = x.decoded.data_ptr();
  args.dtype = kernel_dtype(dtype);
  context.call(fp8k_dequantize, &args);
  return x.decoded;
}

Tensor decoded_gemm(const Context& context, const Gemm& gemm, at::ScalarType inner) {
  const Tensor &x = decode(context, gemm.a, inner), &y = decode(context, gemm.b, inner);
  Tensor sums = inner == gemm.dtype ? allocate({gemm.rows(), gemm.cols()}, inner, x)
                                    : scratch(gemm.rows(), gemm.cols(), inner, kSums, x);
  // Autocast leaves this form alone.
  at::mm_out(sums, gemm.a_axis ? x : x.t(), gemm.b_axis ? y.t() : y);
  return epilogue(context, gemm, sums, gemm.a.has_blocks());
}

}  // namespace
}  // namespace fp8ext
