// The GEMM on FP8 tensor cores, with the layouts and padding that fp8k_matmul needs.
#pragma once

#include "operand.h"

namespace fp8ext {
namespace {

constexpr int64_t kWorkspaceBytes = 32 << 20;

// Loads cuBLASLt. Returns its version as text, or why the library was refused.
std::string load_cublaslt(std::string path) {
  int64_t version;
  const fp8k_error error = fp8k_load_cublaslt(path.c_str(), &version);
  return error ? error : std::to_string(version);
}

bool is_aligned(const Tensor& x) { return reinterpret_cast<uintptr_t>(x.data_ptr()) % 256 == 0; }

// Returns the rows x cols of the contiguous `x`, or with `transposed` of x's transpose, aligned and
// padded with zeros to the size `to`. Mostly that is `x` itself.
Tensor pad_and_align(const Tensor& x, int64_t rows, int64_t cols, std::array<int64_t, 2> to,
                     bool transposed = false) {
  const bool fits = rows == to[0] && cols == to[1];
  const bool in_order = !transposed || rows == 1 || cols == 1;
  if (fits && in_order && is_aligned(x)) return x;
  Tensor out = allocate(to, x.scalar_type(), x);
  if (!fits) out.zero_();
  out.as_strided({rows, cols}, {to[1], 1})
      .copy_(x.as_strided({rows, cols}, {transposed ? 1 : cols, transposed ? rows : 1}));
  return out;
}

// An operand with its contracted axis last. Unless it is `scaled`, cuBLASLt gets no scales.
class TensorCoreOperand {
 public:
  TensorCoreOperand(const Context& context, Operand& x, int axis, bool scaled) {
    const int64_t rows = x.shape[1 - axis], k = x.shape[axis], padded = round_up(rows, 16);
    const int64_t k_blocks = ceil_div(k, 128), row_blocks = ceil_div(rows, 128);
    data_ = pad_and_align(x.fp8_data(context, axis == 0), rows, k, {padded, round_up(k, 16)});
    view = {data_.data_ptr<uint8_t>(), x.format, padded, nullptr, FP8K_PER_TENSOR};
    if (!scaled) return;
    if (rows != padded) x.make_scales_row_major();
    if (x.has_tensor_core_scales) {
      scales_ = x.scale_inv;
    } else if (x.scaling == FP8K_PER_TENSOR) {
      scales_ = pad_and_align(x.scale_inv, 1, 1, {1, 1});
    } else if (x.scaling == FP8K_PER_ROW) {
      scales_ = pad_and_align(x.scale_inv, 1, rows, {1, padded});
    } else if (x.scaling == FP8K_PER_1X128) {
      scales_ = pad_and_align(x.scale_inv, k_blocks, rows, {k_blocks, padded}, axis == 1);
    } else {
      scales_ = pad_and_align(x.scale_inv, row_blocks, k_blocks,
                              {row_blocks, round_up(k_blocks, 4)}, axis == 0);
    }
    view.scale_inv = scales_.data_ptr<float>();
    view.scaling = x.scaling;
  }

  fp8k_operand view;

 private:
  Tensor data_, scales_;
};

// Runs `gemm`, or returns an undefined tensor if cuBLASLt has no kernel for it. Unless it is
// `scaled`, cuBLASLt gives the plain sums, and a second kernel applies the scales.
Tensor cublaslt_gemm(const Context& context, const Gemm& gemm, bool scaled,
                     const Tensor& workspace) {
  const TensorCoreOperand a(context, gemm.a, gemm.a_axis, scaled);
  const TensorCoreOperand b(context, gemm.b, gemm.b_axis, scaled);
  // Plain sums would overflow float16.
  const at::ScalarType dtype = scaled || gemm.dtype == at::kBFloat16 ? gemm.dtype : at::kFloat;
  // Beside a float32 result, cuBLASLt would want the bias in bfloat16.
  bool fuses_bias = gemm.bias && dtype != at::kFloat && scaled;
  const bool is_unpadded = a.view.rows == gemm.rows() && b.view.rows == gemm.cols();
  const bool in_place = scaled && is_unpadded && gemm.out.defined() && is_aligned(gemm.out);
  Tensor bias, out = in_place ? gemm.out : allocate({a.view.rows, b.view.rows}, dtype, workspace);
  if (fuses_bias) {
    bias = pad_and_align(gemm.bias_as(dtype), 1, gemm.cols(), {1, b.view.rows});
  }
  fp8k_matmul_args args = {};
  args.a = a.view;
  args.b = b.view;
  args.k = round_up(gemm.k(), 16);
  args.bias = fuses_bias ? bias.data_ptr() : nullptr;
  args.out = out.data_ptr();
  args.dtype = kernel_dtype(dtype);
  args.fast_accumulation = gemm.fast_accumulation;
  args.workspace = workspace.data_ptr();
  args.workspace_bytes = kWorkspaceBytes;
  int32_t supported = 0;
  context.call(fp8k_matmul, &args, &supported);
  if (!supported && fuses_bias) {
    fuses_bias = false;
    args.bias = nullptr;
    context.call(fp8k_matmul, &args, &supported);
  }
  if (!supported) return {};
  if (!is_unpadded) {
    out = (scaled ? gemm.room_for_result(out) : allocate({gemm.rows(), gemm.cols()}, dtype, out))
              .copy_(out.as_strided({gemm.rows(), gemm.cols()}, {b.view.rows, 1}));
  }
  if (!scaled) return epilogue(context, gemm, out, false);
  return gemm.bias && !fuses_bias ? out.add_(*gemm.bias) : out;
}

}  // namespace
}  // namespace fp8ext
