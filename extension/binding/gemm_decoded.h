// The GEMM without FP8 tensor cores: the operands are decoded exactly, for torch's own.
#pragma once

#include <ATen/ops/mm.h>
#include <c10/core/InferenceMode.h>

#include "operand.h"

namespace fp8ext {
namespace {

constexpr int kSums = kRoles;

// Returns a temporary matrix. On the CPU each thread keeps one of up to 32 MiB for each dtype and
// role, and for the sums: malloc would hand them back to the system, and faulting them in again
// costs more than decoding does. A GPU has torch's caching allocator.
Tensor scratch(int64_t rows, int64_t cols, at::ScalarType dtype, int role, const Tensor& like) {
  const int64_t bytes = rows * cols * int64_t(c10::elementSize(dtype));
  if (!like.is_cpu() || bytes < (64 << 10) || bytes > (32 << 20)) {
    return allocate({rows, cols}, dtype, like);
  }
  static thread_local Tensor blocks[kSums + 1][2];
  Tensor& block = blocks[role][dtype == at::kFloat];
  if (!block.defined() || block.numel() < rows * cols) {
    const c10::InferenceMode ordinary(false);
    block = allocate({rows * cols}, dtype, like);
  }
  return block.as_strided({rows, cols}, {cols, 1});
}

// Decodes `x`, once for each dtype. Only block scales are applied here, since they vary along K.
const Tensor& decode(const Context& context, Operand& x, at::ScalarType dtype) {
  if (x.decoded.defined() && x.decoded.scalar_type() == dtype) return x.decoded;
  x.decoded = scratch(x.shape[0], x.shape[1], dtype, x.role, x.scale_inv);
  const uint8_t* data = x.fp8_data(context, false).data_ptr<uint8_t>();
  fp8k_dequantize_args args = {data, x.format, x.shape[0], x.shape[1]};
  if (x.has_blocks()) {
    x.make_scales_row_major();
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
  // The epilogue works in place only on the CPU.
  const bool is_result = inner == gemm.dtype && (x.is_cpu() || (gemm.a.has_blocks() && !gemm.bias));
  Tensor sums =
      is_result ? gemm.room_for_result(x) : scratch(gemm.rows(), gemm.cols(), inner, kSums, x);
  // Autocast leaves this form alone.
  at::mm_out(sums, gemm.a_axis ? x : x.t(), gemm.b_axis ? y.t() : y);
  return epilogue(context, gemm, sums, gemm.a.has_blocks());
}

}  // namespace
}  // namespace fp8ext
