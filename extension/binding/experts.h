// The forward and backward pass of one projection of all experts, whose tokens are sorted.
//
// Each matrix is cast for all experts at once. The GEMMs are a layer's, one for each expert that
// has tokens, and write into one result.
#pragma once

#include "group_cast.h"
#include "layer.h"

namespace fp8ext {
namespace {

class ExpertsPass {
 public:
  ExpertsPass(const Tensor& x, const Tensor& weight, const Tensor& bounds,
              const Tensor& host_bounds, const MaybeTensor& history, const Tensor& stats,
              const Tensor& settings)
      : rows(host_bounds, x, weight),
        state(history, stats, rows.experts, x),
        layer(x, settings, c10::nullopt, part_of(stats, 0, int(kRoles) * FP8K_STATS_SIZE)),
        bounds_(bounds),
        like_(x) {
    checked("the bounds", bounds, at::kLong, rows.experts + 2, x);
  }

  GroupOperands tokens(Role role, int axis, bool transposed, int64_t cols) const {
    return {layer.settings, role, axis, transposed, rows, 0, cols, like_};
  }

  fp8k_quantize_groups_args args_for(Role role, bool record_amax) const {
    return state.args_for(layer.settings, role, record_amax);
  }

  void cast(const fp8k_quantize_groups_args& args, const Tensor& x) {
    run_quantize_groups(layer.context, args, x.contiguous(), bounds_);
  }

  GroupOperands cast_weights(const Tensor& weight, int axis, bool record_amax) {
    GroupOperands q(layer.settings, kWeight, axis, layer.settings.cublaslt, rows, weight.size(1),
                    weight.size(2), like_);
    fp8k_quantize_groups_args args = args_for(kWeight, record_amax);
    q.allocate_for(args);
    cast(args, weight);
    return q;
  }

  // Whether one cast serves the GEMMs along both axes.
  bool casts_once() const {
    return layer.settings.scaling == FP8K_PER_TENSOR && !layer.settings.cublaslt;
  }

  // Returns room for a result for each token. An expert's GEMM also writes its rows of padding,
  // which the next one's then replaces, so the last needs some to spare.
  Tensor room_for_tokens(int64_t cols, at::ScalarType dtype) const {
    return allocate({rows.total() + (like_.is_cuda() ? FP8K_DATA_UNIT : 0), cols}, dtype, like_);
  }

  // Puts the result of `gemm` into the contiguous `out`, from row `first` on.
  void run_gemm(Gemm gemm, const Tensor& out, int64_t first) {
    gemm.out = rows_of(out, first, gemm.rows());
    const Tensor result = layer.run_gemm(gemm);
    if (!result.is_same(gemm.out)) gemm.out.copy_(result);
  }

  Tensor finished(const Tensor& tokens) const {
    rows.clear_unrouted(tokens);
    return first_rows(tokens, rows.total());
  }

  const ExpertRows rows;
  const GroupState state;
  LayerPass layer;

 private:
  const Tensor &bounds_, &like_;
};

// Returns the output, the FP8 data and inverse scales for the backward pass, and the back end.
std::tuple<Tensor, Tensor, Tensor, int64_t> experts_forward(
    const Tensor& x, const Tensor& weight, const MaybeTensor& any_bias, const Tensor& bounds,
    const Tensor& host_bounds, const MaybeTensor& state, const Tensor& stats,
    const Tensor& packed_settings, at::ScalarType dtype, bool record_amax, bool keep_input) {
  ExpertsPass pass(x, weight, bounds, host_bounds, state, stats, packed_settings);
  const LayerSettings& settings = pass.layer.settings;
  const int in_axis = settings.in_axis;
  const int64_t outputs = weight.size(2 - in_axis);
  GroupOperands inputs = pass.tokens(kInput, 1, settings.cublaslt, x.size(1));
  GroupOperands kept = pass.tokens(kInput, 0, settings.cublaslt, x.size(1));
  fp8k_quantize_groups_args args = pass.args_for(kInput, record_amax);
  inputs.allocate_for(args);
  if (keep_input) {
    pass.casts_once() ? kept.take(inputs.data, inputs.scale_inv) : kept.allocate_for(args);
  }
  pass.cast(args, x);
  const GroupOperands weights = pass.cast_weights(weight, in_axis, record_amax);

  const MaybeTensor bias = contiguous(any_bias);
  if (bias) checked("the bias", *bias, bias->scalar_type(), pass.rows.experts * outputs, x);
  const Tensor converted = bias ? bias->to(pass.layer.bias_dtype(dtype)) : Tensor();
  const Tensor out = pass.room_for_tokens(outputs, dtype);
  for (int64_t expert = 0; expert < pass.rows.experts; ++expert) {
    if (pass.rows.count(expert) == 0) continue;
    Operand a = inputs[expert], w = weights[expert];
    Gemm gemm = {a, 1, w, in_axis, {}, dtype, settings.fast_accumulation};
    if (bias) {
      gemm.bias = part_of(*bias, expert * outputs, outputs);
      gemm.converted_bias = part_of(converted, expert * outputs, outputs);
    }
    pass.run_gemm(gemm, out, pass.rows.first(expert));
  }
  return {pass.finished(out), kept.data, kept.scale_inv, pass.layer.backend};
}

// Returns the gradients of input, weight and bias, as far as they are needed, and the back end.
std::tuple<Tensor, Tensor, Tensor, int64_t> experts_backward(
    const Tensor& grad, const MaybeTensor& saved, const MaybeTensor& saved_scale_inv,
    bool saved_transposed, const Tensor& weight, const Tensor& bounds, const Tensor& host_bounds,
    const MaybeTensor& state, const Tensor& stats, const Tensor& packed_settings,
    at::ScalarType x_dtype, at::ScalarType weight_dtype, bool needs_input, bool needs_weight,
    bool needs_bias) {
  ExpertsPass pass(grad, weight, bounds, host_bounds, state, stats, packed_settings);
  const LayerSettings& settings = pass.layer.settings;
  const int in_axis = settings.in_axis;
  const int64_t experts = pass.rows.experts, features = weight.size(1 + in_axis);
  Tensor grad_x, grad_weight, grad_bias;
  GroupOperands along[] = {pass.tokens(kGradient, 0, settings.cublaslt, grad.size(1)),
                           pass.tokens(kGradient, 1, settings.cublaslt, grad.size(1))};
  const bool needs_rows = needs_weight && !pass.casts_once();
  const bool needs_cols = needs_input || !needs_rows;
  fp8k_quantize_groups_args args = pass.args_for(kGradient, true);
  if (needs_rows) along[0].allocate_for(args);
  if (needs_cols) along[1].allocate_for(args);
  if (needs_bias) {
    grad_bias = allocate({experts, grad.size(1)}, weight_dtype, grad);
    args.column_sums = grad_bias.data_ptr();
    args.sums_dtype = kernel_dtype(weight_dtype);
  }
  pass.cast(args, grad);

  c10::optional<GroupOperands> weights;
  if (needs_input) {
    weights.emplace(pass.cast_weights(weight, 1 - in_axis, false));
    grad_x = pass.room_for_tokens(features, x_dtype);
  }
  GroupOperands inputs = pass.tokens(kInput, 0, saved_transposed, features);
  if (needs_weight) {
    TORCH_CHECK_VALUE(saved && saved_scale_inv, "the forward pass has not kept its input");
    inputs.take(*saved, *saved_scale_inv);
    grad_weight = allocate(weight.sizes(), weight_dtype, grad);
  }
  int64_t cleared = 0;  // up to this expert, those without tokens have their gradient of zeros
  const auto clear_up_to = [&](int64_t end) {
    const int64_t height = weight.size(1);
    if (end > cleared) rows_of(grad_weight, cleared * height, (end - cleared) * height).zero_();
    cleared = end + 1;
  };
  for (int64_t expert = 0; expert < experts; ++expert) {
    if (pass.rows.count(expert) == 0) continue;
    Operand g = along[needs_cols][expert];
    if (needs_input) {
      Operand w = (*weights)[expert];
      pass.run_gemm({g, 1, w, 1 - in_axis, {}, x_dtype, false}, grad_x, pass.rows.first(expert));
    }
    if (!needs_weight) continue;
    clear_up_to(expert);
    if (needs_rows) g = along[0][expert];
    Operand x = inputs[expert];
    pass.run_gemm({in_axis ? g : x, 0, in_axis ? x : g, 0, {}, weight_dtype, false}, grad_weight,
                  expert * weight.size(1));
  }
  if (needs_weight) clear_up_to(experts);
  return {needs_input ? pass.finished(grad_x) : grad_x, grad_weight, grad_bias, pass.layer.backend};
}

void define_experts_ops(torch::Library& m) {
  const std::string experts =
      "Tensor bounds, Tensor host_bounds, Tensor(a!)? state, Tensor(b!) stats, Tensor settings, ";
  define(
      m,
      "experts_forward(Tensor x, Tensor weight, Tensor? bias, " + experts +
          "ScalarType dtype, bool record_amax, bool keep_input) -> (Tensor, Tensor, Tensor, int)",
      experts_forward);
  define(m,
         "experts_backward(Tensor grad, Tensor? saved, Tensor? saved_scale_inv,"
         " bool saved_transposed, Tensor weight, " +
             experts +
             "ScalarType x_dtype, ScalarType weight_dtype, bool needs_input, bool needs_weight,"
             " bool needs_bias) -> (Tensor, Tensor, Tensor, int)",
         experts_backward);
  for (const char* name : {"experts_forward", "experts_backward"}) skip_autograd(m, name);
  refuse_vmap(m, "experts_backward");
}

}  // namespace
}  // namespace fp8ext
