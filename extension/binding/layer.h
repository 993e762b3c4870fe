// A layer's forward and backward pass, for every back end. One call does a whole pass, since a call
// from Python costs more than a small kernel.
#pragma once

#include <ATen/ops/sum.h>

#include "gemm_cublaslt.h"
#include "gemm_decoded.h"
#include "library.h"

namespace fp8ext {
namespace {

// The axes along which GEMMs will contract a quantized matrix.
struct Axes {
  bool rows, cols;
  static Axes only(int axis) { return {axis == 0, axis == 1}; }
};

// Quantizes the operands of one pass, and runs its GEMMs.
class LayerPass {
 public:
  LayerPass(const Tensor& x, const Tensor& settings, const MaybeTensor& state, const Tensor& stats)
      : settings(settings_in(settings)), context(x.device()), like_(x) {
    check_matrix(x);
    state_width_ = state ? state->numel() / kRoles : 0;
    TORCH_CHECK_VALUE(!state || state_width_ > FP8K_STATE_RING,
                      "fp8_state is too small to hold an amax history");
    state_ = floats("fp8_state", state, kRoles * state_width_, x);
    stats_ = floats("surveys", stats, int(kRoles) * FP8K_STATS_SIZE, x);
  }

  // Whether each tensor has one scale, so that its FP8 data serves a GEMM along either axis.
  bool per_tensor() const { return settings.scaling == FP8K_PER_TENSOR; }

  // Quantizes the contiguous matrix `x`. Both `axes` may be set only if per_tensor(). With
  // `record_amax` its amax counts for delayed scaling.
  Operand quantize(const Tensor& x, Role role, Axes axes, bool record_amax, bool sample_stats) {
    Operand q(settings, role, axes.cols, x.size(0), x.size(1));
    const Layout layout(q.shape, q.block);
    // Tensor cores read the contracted axis last. With blocks, data_t is made from data.
    const bool transposed = axes.rows && settings.cublaslt;
    if (transposed) q.data_t = allocate({x.numel()}, at::kByte, x);
    if (!transposed || axes.cols || layout.block.rows) q.data = allocate({x.numel()}, at::kByte, x);
    q.scale_inv = allocate({layout.scale_count}, at::kFloat, x);
    float* const row = state_ ? state_ + role * state_width_ : nullptr;

    fp8k_quantize_args args = quantize_args(x, q.format, layout);
    args.delayed = row && settings.delayed;
    args.given_scale = args.delayed ? row + FP8K_STATE_SCALE : nullptr;
    args.margin = settings.margin;
    args.power_of_two = settings.power_of_two;
    args.data = q.data.defined() ? q.data.data_ptr<uint8_t>() : nullptr;
    args.data_t = transposed ? q.data_t.data_ptr<uint8_t>() : nullptr;
    args.scale_inv = q.scale_inv.data_ptr<float>();
    args.scale = temporary_floats(2 * layout.scale_count);
    args.amax = args.scale + layout.scale_count;
    context.call(fp8k_quantize, &args);
    const fp8k_observe_args observed = {
        args, row && record_amax ? row + FP8K_STATE_PENDING : nullptr,
        sample_stats ? stats_ + int(role) * FP8K_STATS_SIZE : nullptr};
    if (observed.pending || observed.stats) context.call(fp8k_observe, &observed);
    return q;
  }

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

  // Quantizes `w`. With `scale_inv` it is FP8 data already, and `w_t` may be its transpose.
  Operand weight(const Tensor& w, const MaybeTensor& w_t, const MaybeTensor& scale_inv, int axis,
                 bool record_amax) {
    TORCH_CHECK_VALUE(w.device() == like_.device(), "the weight is on another device");
    check_matrix(w);
    if (!scale_inv) return quantize(w.contiguous(), kWeight, Axes::only(axis), record_amax, false);
    return prequantized(kWeight, axis, w.size(0), w.size(1), w_t ? *w_t : w, bool(w_t), *scale_inv);
  }

  // Runs `gemm` on the fastest back end that has a kernel.
  Tensor run_gemm(const Gemm& gemm) {
    TORCH_CHECK_VALUE(gemm.b.shape[gemm.b_axis] == gemm.k(), "the operands of a GEMM differ in K");
    if (gemm.bias)
      checked("bias", gemm.bias->contiguous(), gemm.bias->scalar_type(), gemm.cols(), like_);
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
  const Context context;
  Backend backend = kNoGemm;  // the slowest that the pass has used

 private:
  void record_backend(Backend used) {
    backend = backend == kNoGemm ? used : std::min(backend, used);
  }

  // Returns room for an operand's scales and amaxes, which the next call reuses.
  float* temporary_floats(int64_t count) {
    if (like_.is_cpu() && count <= kHostFloats) return host_floats_;
    if (!floats_.defined() || floats_.numel() < count) {
      floats_ = allocate({count}, at::kFloat, like_);
    }
    return floats_.data_ptr<float>();
  }

  static constexpr int kHostFloats = 2048;
  const at::AutoDispatchBelowADInplaceOrView below_autograd_;
  const Tensor& like_;
  int64_t state_width_;
  float *state_, *stats_, host_floats_[kHostFloats];
  Tensor floats_, workspace_;
};

// Returns the output, the input's flat FP8 data and inverse scales for the backward pass, and the
// back end. The data is transposed if the settings are for cuBLASLt.
std::tuple<Tensor, Tensor, Tensor, int64_t> forward_pass(
    const Tensor& input, const Tensor& weight, const MaybeTensor& weight_t,
    const MaybeTensor& weight_scale_inv, const MaybeTensor& bias, const MaybeTensor& state,
    const Tensor& stats, const Tensor& settings, at::ScalarType dtype, bool record_amax,
    bool keep_input) {
  LayerPass pass(input, settings, state, stats);
  const Tensor x = input.contiguous();
  const int in_axis = pass.settings.in_axis;
  Operand a = pass.quantize(x, kInput, {keep_input && pass.per_tensor(), true}, record_amax, true);
  Operand w = pass.weight(weight, weight_t, weight_scale_inv, in_axis, record_amax);
  const Tensor out =
      pass.run_gemm({a, 1, w, in_axis, bias, dtype, pass.settings.fast_accumulation});
  if (!keep_input) {
    return {out, allocate({0}, at::kByte, x), allocate({0}, at::kFloat, x), pass.backend};
  }
  if (!pass.per_tensor()) a = pass.quantize(x, kInput, Axes::only(0), false, false);
  return {out, pass.settings.cublaslt ? a.data_t : a.data, a.scale_inv, pass.backend};
}

// Returns the gradients of input, weight and bias, as far as they are needed, and the back end.
std::tuple<Tensor, Tensor, Tensor, int64_t> backward_pass(
    const Tensor& gradient, const Tensor& saved, const Tensor& saved_scale_inv,
    bool saved_transposed, const Tensor& weight, const MaybeTensor& weight_t,
    const MaybeTensor& weight_scale_inv, const MaybeTensor& state, const Tensor& stats,
    const Tensor& settings, at::ScalarType x_dtype, at::ScalarType weight_dtype, bool needs_input,
    bool needs_weight, bool needs_bias) {
  LayerPass pass(gradient, settings, state, stats);
  const Tensor grad = gradient.contiguous();
  const int in_axis = pass.settings.in_axis;
  Tensor grad_x, grad_weight, grad_bias;
  Operand g;
  if (needs_input) {
    g = pass.quantize(grad, kGradient, {needs_weight && pass.per_tensor(), true}, true, true);
    // Quantized again rather than saved, which would cost a byte for each parameter.
    Operand w = pass.weight(weight, weight_t, weight_scale_inv, 1 - in_axis, false);
    grad_x = pass.run_gemm({g, 1, w, 1 - in_axis, {}, x_dtype, false});
  }
  if (needs_weight) {
    if (!needs_input || !pass.per_tensor()) {
      g = pass.quantize(grad, kGradient, Axes::only(0), !needs_input, !needs_input);
    }
    Operand x = pass.prequantized(kInput, 0, grad.size(0), weight.size(in_axis), saved,
                                  saved_transposed, saved_scale_inv);
    grad_weight = pass.run_gemm({in_axis ? g : x, 0, in_axis ? x : g, 0, {}, weight_dtype, false});
  }
  if (needs_bias) grad_bias = at::sum(grad, at::IntArrayRef(0), false, weight_dtype);
  return {grad_x, grad_weight, grad_bias, pass.backend};
}

void define_layer_ops(torch::Library& m) {
  m.def("load_cublaslt", load_cublaslt);
  m.def(
      "layer_settings(int in_axis, str scaling, int gradient_format, int margin, bool power_of_two,"
      " bool fast_accumulation, bool cublaslt, bool cublaslt_row_scales, bool decode_to_bfloat16)"
      " -> Tensor",
      layer_settings);
  const std::string weight = "Tensor weight, Tensor? weight_t, Tensor? weight_scale_inv, ";
  const std::string layer = "Tensor(a!)? state, Tensor(b!) surveys, Tensor settings, ";
  define(m,
         "forward_pass(Tensor x, " + weight + "Tensor? bias, " + layer +
             "ScalarType dtype, bool learn, bool keep_input) -> (Tensor, Tensor, Tensor, int)",
         forward_pass);
  define(
      m,
      "backward_pass(Tensor grad, Tensor saved, Tensor saved_scale_inv, bool saved_transposed, " +
          weight + layer +
          "ScalarType x_dtype, ScalarType weight_dtype, bool needs_input, bool needs_weight,"
          " bool needs_bias) -> (Tensor, Tensor, Tensor, int)",
      backward_pass);
  for (const char* name : {"forward_pass", "backward_pass"}) skip_autograd(m, name);
  refuse_vmap(m, "backward_pass");
}

}  // namespace
}  // namespace fp8ext
