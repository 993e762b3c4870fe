// A layer's forward and backward pass, for every back end. One call does a whole pass, since a call
// from Python costs more than a small kernel.
#pragma once

#include <ATen/ops/sum.h>

#include "gemm_cublaslt.h"
#include "gemm_decoded.h"
#include "library.h"

namespace fp8ext {
namespace {

// For which contracted axes a cast is wanted.
struct Axes {
  bool rows, cols;
  static Axes only(int axis) { return {axis == 0, axis == 1}; }
};

// The casts and GEMMs of one pass.
class Pass {
 public:
  Pass(const Tensor& x, const Tensor& settings, const MaybeTensor& state, const Tensor& surveys)
      : settings(settings_in(settings)), context(x.device()), beside_(x) {
    check_matrix(x);
    state_width_ = state ? state->numel() / kRoles : 0;
    TORCH_CHECK_VALUE(!state || state_width_ > FP8K_STATE_RING, "a bad fp8_state");
    state_ = floats("fp8_state", state, kRoles * state_width_, x);
    surveys_ = floats("surveys", surveys, int(kRoles) * FP8K_SURVEY_SIZE, x);
  }

  // With one scale for a tensor, one cast serves a GEMM along either axis.
  bool casts_once() const { return settings.scaling == FP8K_PER_TENSOR; }

  // `x` is a contiguous matrix. Both `axes` may be set only if one cast serves both. With `learn`
  // its amax counts for delayed scaling.
  Operand cast(const Tensor& x, Role role, Axes axes, bool learn, bool survey) {
    Operand q(settings, role, axes.cols, x.size(0), x.size(1));
    const Layout layout(q.shape, q.block);
    // Tensor cores read the contracted axis last. A cast with blocks transposes its plain data.
    const bool transposed = axes.rows && settings.cublaslt;
    if (transposed) q.codes_t = allocate({x.numel()}, at::kByte, x);
    if (!transposed || axes.cols || layout.block.rows)
      q.codes = allocate({x.numel()}, at::kByte, x);
    q.scale_inv = allocate({layout.scale_count}, at::kFloat, x);
    float* const row = state_ ? state_ + role * state_width_ : nullptr;

    fp8k_observe_args seen = {};
    fp8k_quantize_args& args = seen.cast;
    args.x = x.data_ptr();
    args.dtype = kernel_dtype(x.scalar_type());
    args.format = q.format;
    args.rows = layout.rows;
    args.cols = layout.cols;
    args.block = layout.block;
    args.given_scale = row ? row + FP8K_STATE_SCALE : nullptr;
    args.delayed = row != nullptr;
    args.margin = settings.margin;
    args.power_of_two = settings.power_of_two;
    args.codes = q.codes.defined() ? q.codes.data_ptr<uint8_t>() : nullptr;
    args.codes_t = transposed ? q.codes_t.data_ptr<uint8_t>() : nullptr;
    args.scale_inv = q.scale_inv.data_ptr<float>();
    args.scale = temporary_floats(2 * layout.scale_count);
    args.amax = args.scale + layout.scale_count;
    context.call(fp8k_quantize, &args);
    seen.pending = row && learn ? row + FP8K_STATE_PENDING : nullptr;
    seen.survey = survey ? surveys_ + int(role) * FP8K_SURVEY_SIZE : nullptr;
    if (seen.pending || seen.survey) context.call(fp8k_observe, &seen);
    return q;
  }

  // A matrix that was cast before this pass. `codes` is its transpose, if `transposed`.
  Operand given(Role role, int axis, int64_t rows, int64_t cols, const Tensor& codes,
                bool transposed, const Tensor& scale_inv) const {
    Operand q(settings, role, axis, rows, cols);
    checked("the FP8 data", codes, at::kByte, q.numel(), beside_);
    floats("scale_inv", scale_inv, Layout(q.shape, q.block).scale_count, beside_);
    (transposed ? q.codes_t : q.codes) = codes;
    q.scale_inv = scale_inv;
    return q;
  }

  // With `scale_inv`, `w` is the weight's FP8 data, and `w_t` may be its transpose.
  Operand weight(const Tensor& w, const MaybeTensor& w_t, const MaybeTensor& scale_inv, int axis,
                 bool learn) {
    TORCH_CHECK_VALUE(w.device() == beside_.device(), "the weight is on another device");
    check_matrix(w);
    if (!scale_inv) return cast(w.contiguous(), kWeight, Axes::only(axis), learn, false);
    return given(kWeight, axis, w.size(0), w.size(1), w_t ? *w_t : w, bool(w_t), *scale_inv);
  }

  // It takes the fastest back end that has a kernel.
  Tensor multiply(const Gemm& gemm) {
    TORCH_CHECK_VALUE(gemm.b.shape[gemm.b_axis] == gemm.depth(), "the operands do not fit");
    if (gemm.bias)
      checked("bias", gemm.bias->contiguous(), gemm.bias->scalar_type(), gemm.cols(), beside_);
    const int64_t products = gemm.rows() * gemm.cols() * gemm.depth();
    if (products == 0) {
      const Tensor zeros = allocate({gemm.rows(), gemm.cols()}, gemm.dtype, beside_).zero_();
      return epilogue(context, gemm, zeros, true);
    }
    if (settings.cublaslt) {
      // From torch's allocator for each pass, which knows about streams and graphs.
      if (!workspace_.defined()) workspace_ = allocate({kWorkspaceBytes}, at::kByte, beside_);
      const bool by_row = settings.scaling == FP8K_PER_ROW;
      Tensor out;
      if (!by_row || settings.cublaslt_row_scales)
        out = cublaslt_gemm(context, gemm, true, workspace_);
      if (by_row && !out.defined()) out = cublaslt_gemm(context, gemm, false, workspace_);
      if (out.defined()) return note(kCublasLt), out;
    }
    // torch does not give a small GEMM to oneDNN.
    const bool narrow = settings.decode_to_bfloat16 && products > 16 * 16 * 16;
    note(narrow ? kBFloat16 : kFloat32);
    return decoded_gemm(context, gemm, narrow ? at::kBFloat16 : at::kFloat);
  }

  const LayerSettings& settings;
  const Context context;
  Backend backend = kNoGemm;  // the slowest that the pass has used

 private:
  void note(Backend used) { backend = backend == kNoGemm ? used : std::min(backend, used); }

  // For a cast's scales and amaxes, which are not needed once the next cast starts.
  float* temporary_floats(int64_t count) {
    if (beside_.is_cpu() && count <= kFewFloats) return few_floats_;
    if (!floats_.defined() || floats_.numel() < count) {
      floats_ = allocate({count}, at::kFloat, beside_);
    }
    return floats_.data_ptr<float>();
  }

  static constexpr int kFewFloats = 2048;
  const at::AutoDispatchBelowADInplaceOrView plain_;
  const Tensor& beside_;
  int64_t state_width_;
  float *state_, *surveys_, few_floats_[kFewFloats];
  Tensor floats_, workspace_;
};

// The output, the input's flat FP8 data and inverse scales for the backward pass, and the back end.
// The data is transposed if the settings are for cuBLASLt.
std::tuple<Tensor, Tensor, Tensor, int64_t> forward_pass(
    const Tensor& input, const Tensor& weight, const MaybeTensor& weight_t,
    const MaybeTensor& weight_scale_inv, const MaybeTensor& bias, const MaybeTensor& state,
    const Tensor& surveys, const Tensor& settings, at::ScalarType dtype, bool learn,
    bool keep_input) {
  Pass pass(input, settings, state, surveys);
  const Tensor x = input.contiguous();
  const int in_axis = pass.settings.in_axis;
  Operand a = pass.cast(x, kInput, {keep_input && pass.casts_once(), true}, learn, true);
  Operand w = pass.weight(weight, weight_t, weight_scale_inv, in_axis, learn);
  const Tensor out =
      pass.multiply({a, 1, w, in_axis, bias, dtype, pass.settings.fast_accumulation});
  if (!keep_input) {
    return {out, allocate({0}, at::kByte, x), allocate({0}, at::kFloat, x), pass.backend};
  }
  if (!pass.casts_once()) a = pass.cast(x, kInput, Axes::only(0), false, false);
  return {out, pass.settings.cublaslt ? a.codes_t : a.codes, a.scale_inv, pass.backend};
}

// The gradients of input, weight and bias, as far as they are needed, and the back end.
std::tuple<Tensor, Tensor, Tensor, int64_t> backward_pass(
    const Tensor& gradient, const Tensor& saved, const Tensor& saved_scale_inv,
    bool saved_transposed, const Tensor& weight, const MaybeTensor& weight_t,
    const MaybeTensor& weight_scale_inv, const MaybeTensor& state, const Tensor& surveys,
    const Tensor& settings, at::ScalarType x_dtype, at::ScalarType weight_dtype, bool needs_input,
    bool needs_weight, bool needs_bias) {
  Pass pass(gradient, settings, state, surveys);
  const Tensor grad = gradient.contiguous();
  const int in_axis = pass.settings.in_axis;
  Tensor of_x, of_weight, of_bias;
  Operand g;
  if (needs_input) {
    g = pass.cast(grad, kGradient, {needs_weight && pass.casts_once(), true}, true, true);
    // Cast again rather than saved, which would cost a byte for each parameter.
    Operand w = pass.weight(weight, weight_t, weight_scale_inv, 1 - in_axis, false);
    of_x = pass.multiply({g, 1, w, 1 - in_axis, {}, x_dtype, false});
  }
  if (needs_weight) {
    if (!needs_input || !pass.casts_once()) {
      g = pass.cast(grad, kGradient, Axes::only(0), !needs_input, !needs_input);
    }
    Operand x = pass.given(kInput, 0, grad.size(0), weight.size(in_axis), saved, saved_transposed,
                           saved_scale_inv);
    of_weight = pass.multiply({in_axis ? g : x, 0, in_axis ? x : g, 0, {}, weight_dtype, false});
  }
  if (needs_bias) of_bias = at::sum(grad, at::IntArrayRef(0), false, weight_dtype);
  return {of_x, of_weight, of_bias, pass.backend};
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
}

}  // namespace
}  // namespace fp8ext
