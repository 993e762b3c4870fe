// A layer's forward and backward pass, for every back end. One call does a whole pass, since a call
// from Python costs more than a small kernel.
#pragma once

#include <ATen/ops/sum.h>

#include "cast.h"
#include "gemm_cublaslt.h"
#include "gemm_decoded.h"
#include "library.h"

namespace fp8ext {
namespace {

// Quantizes the operands of one pass, and runs its GEMMs.
class LayerPass {
 public:
  LayerPass(const Tensor& x, const Tensor& settings, const MaybeTensor& state, const Tensor& stats)
      : settings(settings_in(settings)), context(x.device()), history(state, x), like_(x) {
    check_matrix(x);
    stats_ = floats("surveys", stats, int(kRoles) * FP8K_STATS_SIZE, x);
  }

  float* stats_of(Role role) const { return stats_ + int(role) * FP8K_STATS_SIZE; }

  // Wraps a matrix that was quantized before this pass. `data` is its transpose, if `transposed`.
  Operand prequantized(Role role, int axis, int64_t rows, int64_t cols, const Tensor& data,
                       bool transposed, const Tensor& scale_inv) const {
    Operand q(settings, role, axis, rows, cols);
    checked("the FP8 data", data, at::kByte, q.numel(), like_);
    floats("scale_inv", scale_inv, Layout(q.shape, q.block).scale_count, like_);
    (transposed ? q.data_t : q.data) = data;
    q.scale_inv = scale_inv;
    return q;
  }

  // Quantizes `w`, in a kernel that also does the work of `extra`. With `scale_inv` it is FP8 data
  // already, and `w_t` may be its transpose.
  Operand weight(const Tensor& w, const MaybeTensor& w_t, const MaybeTensor& scale_inv, int axis,
                 fp8k_quantize_operand_args extra) {
    TORCH_CHECK_VALUE(w.device() == like_.device(), "the weight is on another device");
    check_matrix(w);
    if (scale_inv) {
      extra.pending = nullptr;
      if (extra.record.stats || extra.convert.count) run_quantize_operand(context, extra);
      return prequantized(kWeight, axis, w.size(0), w.size(1), w_t ? *w_t : w, bool(w_t),
                          *scale_inv);
    }
    return Cast(context, settings, history, w.contiguous(), kWeight, Axes::only(axis), extra)[axis];
  }

  // Returns the type in which a GEMM with results of `dtype` takes its bias.
  at::ScalarType bias_dtype(at::ScalarType dtype) const {
    const bool is_scaled = settings.scaling != FP8K_PER_ROW || settings.cublaslt_row_scales;
    return settings.cublaslt && is_scaled ? dtype : at::kFloat;
  }

  // Runs `gemm` on the fastest back end that has a kernel.
  Tensor run_gemm(const Gemm& gemm) {
    TORCH_CHECK_VALUE(gemm.b.shape[gemm.b_axis] == gemm.k(), "the operands of a GEMM differ in K");
    const int64_t multiply_adds = gemm.rows() * gemm.cols() * gemm.k();
    if (multiply_adds == 0) {
      const Tensor zeros = allocate({gemm.rows(), gemm.cols()}, gemm.dtype, like_).zero_();
      return epilogue(context, gemm, zeros, true);
    }
    if (settings.cublaslt) {
      // From torch's allocator for each pass, which knows about streams and graphs.
      if (!workspace_.defined()) workspace_ = allocate({kWorkspaceBytes}, at::kByte, like_);
      const bool by_row = settings.scaling == FP8K_PER_ROW;
      Tensor out;
      if (!by_row || settings.cublaslt_row_scales)
        out = cublaslt_gemm(context, gemm, true, workspace_);
      if (by_row && !out.defined()) out = cublaslt_gemm(context, gemm, false, workspace_);
      if (out.defined()) {
        record_backend(kCublasLt);
        return out;
      }
    }
    // torch does not give a small GEMM to oneDNN.
    const bool use_bfloat16 = settings.decode_to_bfloat16 && multiply_adds > 16 * 16 * 16;
    record_backend(use_bfloat16 ? kBFloat16 : kFloat32);
    return decoded_gemm(context, gemm, use_bfloat16 ? at::kBFloat16 : at::kFloat);
  }

  const LayerSettings& settings;
  Context context;
  const History history;
  Backend backend = kNoGemm;  // the slowest that the pass has used

 private:
  void record_backend(Backend used) {
    backend = backend == kNoGemm ? used : std::min(backend, used);
  }

  const at::AutoDispatchBelowADInplaceOrView below_autograd_;
  const Tensor& like_;
  float* stats_;
  Tensor workspace_;
};

// Drops the rows of a GEMM's result that come from padding.
Tensor first_rows(const Tensor& x, int64_t rows) {
  return x.size(0) == rows ? x : x.as_strided({rows, x.size(1)}, {x.size(1), 1});
}

// Returns the output, the input's cast and its fingerprint, and the back end.
//
// A `given` cast is used unless its fingerprint shows that it is stale, and then none is returned.
// Only a pass that records its amaxes has a cast that others may share, or backward may need.
std::tuple<Tensor, std::vector<Tensor>, int64_t, int64_t> forward_pass(
    const Tensor& input, at::TensorList given, c10::optional<int64_t> given_fingerprint,
    const Tensor& weight, const MaybeTensor& weight_t, const MaybeTensor& weight_scale_inv,
    const MaybeTensor& any_bias, const MaybeTensor& state, const Tensor& stats,
    const Tensor& settings, at::ScalarType dtype, bool record_amax, bool keep_input) {
  LayerPass pass(input, settings, state, stats);
  const Tensor x = input.contiguous();
  const int in_axis = pass.settings.in_axis;
  const bool needs_fingerprint = given.empty() ? record_amax : bool(given_fingerprint);
  const int64_t found = needs_fingerprint ? fingerprint(pass.context, x) : 0;
  const bool is_given = !given.empty() && found == given_fingerprint.value_or(0);

  fp8k_quantize_operand_args with_input = {}, with_weight = {};
  auto& record = (is_given ? with_weight : with_input).record;
  record.copy = pass.stats_of(kInput);
  record.pending = record_amax ? pass.history.pending(kInput) : nullptr;
  const std::vector<Tensor> made =
      is_given ? std::vector<Tensor>()
               : cast_input(pass.context, pass.settings, pass.history, x, keep_input, with_input);
  const at::TensorList cast = is_given ? given : at::TensorList(made);
  TORCH_CHECK_VALUE(cast.size() >= 3, "the input's cast is incomplete");
  if (is_given && x.numel()) record.stats = floats("stats", cast[0], FP8K_STATS_SIZE, x);
  Operand a =
      pass.prequantized(kInput, 1, padded_rows(x, kInput), x.size(1), cast[1], false, cast[2]);
  a.has_tensor_core_scales = pass.settings.cublaslt && a.has_blocks();

  const MaybeTensor bias = contiguous(any_bias);
  Tensor converted;
  if (bias) {
    check_matrix(weight);
    const int64_t outputs = weight.size(1 - in_axis);
    const void* from = checked("bias", *bias, bias->scalar_type(), outputs, x);
    const at::ScalarType wanted = pass.bias_dtype(dtype);
    if (bias->scalar_type() != wanted && bias->scalar_type() != at::kDouble) {
      converted = allocate({outputs}, wanted, x);
      with_weight.convert = {from, kernel_dtype(bias->scalar_type()), converted.data_ptr(),
                             kernel_dtype(wanted), outputs};
    }
  }
  with_weight.pending = record_amax ? pass.history.pending(kWeight) : nullptr;
  Operand w = pass.weight(weight, weight_t, weight_scale_inv, in_axis, with_weight);
  const Tensor out =
      pass.run_gemm({a, 1, w, in_axis, bias, dtype, pass.settings.fast_accumulation, converted});
  return {first_rows(out, x.size(0)), record_amax ? made : std::vector<Tensor>(), found,
          pass.backend};
}

// Returns the gradients of input, weight and bias, as far as they are needed, and the back end.
std::tuple<Tensor, Tensor, Tensor, int64_t> backward_pass(
    const Tensor& gradient, const MaybeTensor& saved, const MaybeTensor& saved_scale_inv,
    bool saved_transposed, const Tensor& weight, const MaybeTensor& weight_t,
    const MaybeTensor& weight_scale_inv, const MaybeTensor& state, const Tensor& stats,
    const Tensor& settings, at::ScalarType x_dtype, at::ScalarType weight_dtype, bool needs_input,
    bool needs_weight, bool needs_bias) {
  LayerPass pass(gradient, settings, state, stats);
  const Tensor grad = gradient.contiguous();
  const int in_axis = pass.settings.in_axis;
  Tensor grad_x, grad_weight, grad_bias, partial_sums;
  fp8k_quantize_operand_args extra = {};
  extra.stats = pass.stats_of(kGradient);
  extra.pending = pass.history.pending(kGradient);
  if (needs_bias && grad.numel() && (needs_input || needs_weight)) {
    grad_bias = allocate({grad.size(1)}, weight_dtype, grad);
    extra.column_sums = grad_bias.data_ptr();
    extra.sums_dtype = kernel_dtype(weight_dtype);
    extra.partial_sums = room_for_partial_sums(partial_sums, 1, grad);
  } else if (needs_bias) {
    grad_bias = at::sum(grad, at::IntArrayRef(0), false, weight_dtype);
  }
  if (!needs_input && !needs_weight) return {grad_x, grad_weight, grad_bias, pass.backend};

  Cast g(pass.context, pass.settings, pass.history, grad, kGradient, {needs_weight, needs_input},
         extra);
  if (needs_input) {
    // Quantized again rather than saved, which would cost a byte for each parameter.
    Operand w = pass.weight(weight, weight_t, weight_scale_inv, 1 - in_axis, {});
    grad_x = first_rows(pass.run_gemm({g[1], 1, w, 1 - in_axis, {}, x_dtype, false}), grad.size(0));
  }
  if (needs_weight) {
    TORCH_CHECK_VALUE(saved && saved_scale_inv, "the forward pass has not kept its input");
    Operand x = pass.prequantized(kInput, 0, g[0].shape[0], weight.size(in_axis), *saved,
                                  saved_transposed, *saved_scale_inv);
    grad_weight =
        pass.run_gemm({in_axis ? g[0] : x, 0, in_axis ? x : g[0], 0, {}, weight_dtype, false});
  }
  return {grad_x, grad_weight, grad_bias, pass.backend};
}

// Casts an input on its own, for forward_pass.
std::vector<Tensor> input_pass(const Tensor& x, const MaybeTensor& state, const Tensor& settings,
                               bool keep_input) {
  check_matrix(x);
  Context context(x.device());
  return cast_input(context, settings_in(settings), History(state, x), x.contiguous(), keep_input,
                    {});
}

// Runs one of a layer's three GEMMs on operands that are quantized already, as tensor parallelism
// needs between its collectives. Each is a matrix of FP8 data, or with `transposed` that matrix's
// transpose, and has a row-major grid of inverse scales. Returns the result and the back end.
std::tuple<Tensor, int64_t> gemm_pass(const Tensor& a, const Tensor& a_scale_inv, bool a_transposed,
                                      int64_t a_role, int64_t a_axis, const Tensor& b,
                                      const Tensor& b_scale_inv, bool b_transposed, int64_t b_role,
                                      int64_t b_axis, const MaybeTensor& bias, const Tensor& stats,
                                      const Tensor& settings, at::ScalarType dtype) {
  LayerPass pass(a, settings, c10::nullopt, stats);
  const auto operand = [&](const Tensor& data, const Tensor& scale_inv, bool transposed,
                           int64_t role, int64_t axis) {
    check_matrix(data);
    TORCH_CHECK_VALUE(role >= 0 && role < kRoles, "unknown role ", role);
    return pass.prequantized(Role(role), axis != 0, data.size(transposed), data.size(!transposed),
                             data, transposed, scale_inv);
  };
  Operand x = operand(a, a_scale_inv, a_transposed, a_role, a_axis);
  Operand y = operand(b, b_scale_inv, b_transposed, b_role, b_axis);
  if (bias) checked("bias", *bias, bias->scalar_type(), y.shape[1 - y.axis], a);
  const bool is_fast = a_role == kInput && pass.settings.fast_accumulation;
  const Tensor out = pass.run_gemm({x, x.axis, y, y.axis, bias, dtype, is_fast});
  return {out, pass.backend};
}

int64_t fingerprint_of(const Tensor& x) { return fingerprint(Context(x.device()), x.contiguous()); }

void define_layer_ops(torch::Library& m) {
  m.def("load_cublaslt", load_cublaslt);
  m.def(
      "layer_settings(int in_axis, str scaling, int gradient_format, int margin, bool power_of_two,"
      " bool fast_accumulation, bool cublaslt, bool cublaslt_row_scales, bool decode_to_bfloat16)"
      " -> Tensor",
      layer_settings);
  const std::string weight = "Tensor weight, Tensor? weight_t, Tensor? weight_scale_inv, ";
  const std::string layer = "Tensor(a!)? state, Tensor(b!) surveys, Tensor settings, ";
  define(m, "input_pass(Tensor x, Tensor? state, Tensor settings, bool keep_input) -> Tensor[]",
         input_pass);
  define(m,
         "forward_pass(Tensor x, Tensor[] cast, int? fingerprint, " + weight + "Tensor? bias, " +
             layer +
             "ScalarType dtype, bool learn, bool keep_input) -> (Tensor, Tensor[], int, int)",
         forward_pass);
  define(
      m,
      "backward_pass(Tensor grad, Tensor? saved, Tensor? saved_scale_inv, bool saved_transposed, " +
          weight + layer +
          "ScalarType x_dtype, ScalarType weight_dtype, bool needs_input, bool needs_weight,"
          " bool needs_bias) -> (Tensor, Tensor, Tensor, int)",
      backward_pass);
  define(m,
         "gemm_pass(Tensor a, Tensor a_scale_inv, bool a_transposed, int a_role, int a_axis,"
         " Tensor b, Tensor b_scale_inv, bool b_transposed, int b_role, int b_axis, Tensor? bias,"
         " Tensor surveys, Tensor settings, ScalarType dtype) -> (Tensor, int)",
         gemm_pass);
  define(m, "fingerprint(Tensor x) -> int", fingerprint_of);
  for (const char* name : {"input_pass", "forward_pass", "backward_pass", "gemm_pass"}) {
    skip_autograd(m, name);
  }
  refuse_vmap(m, "backward_pass");
}

}  // namespace
}  // namespace fp8ext
