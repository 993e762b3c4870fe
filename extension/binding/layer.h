// A layer's whole passes where products decode for torch's GEMM: on the CPU, and on a GPU without
// FP8 cores. One call does a pass, since a call from Python costs more than a small kernel.
#pragma once

#include <ATen/ops/mm.h>
#include <ATen/ops/sum.h>
#include <c10/core/InferenceMode.h>

#include "context.h"
#include "tensors.h"

namespace fp8ext {
namespace {

// As in fp8ext/_recipe.py and _gemm.py.
enum Role { kInput, kWeight, kGradient, kRoles };
constexpr int kRawProduct = kRoles;
enum Backend { kNoProduct, kFloat32, kBFloat16 };

// On the CPU, malloc hands blocks of a few megabytes back to the system, and faulting them in again
// costs more than decoding does. So each thread keeps one for each role, and one for a product
// before it is scaled. A GPU has torch's cache.
Tensor scratch(int64_t rows, int64_t cols, at::ScalarType dtype, int role, const Tensor& beside) {
  const int64_t bytes = rows * cols * int64_t(c10::elementSize(dtype));
  if (!beside.is_cpu() || bytes < (64 << 10) || bytes > (32 << 20)) {
    return allocate({rows, cols}, dtype, beside);
  }
  static thread_local Tensor blocks[kRawProduct + 1][2];
  Tensor& block = blocks[role][dtype == at::kFloat];
  if (!block.defined() || block.numel() < rows * cols) {
    const c10::InferenceMode ordinary(false);
    block = allocate({rows * cols}, dtype, beside);
  }
  return block.as_strided({rows, cols}, {cols, 1});
}

// A matrix of codes. In `block`, 0 stands for all the rows or all the columns.
struct Operand {
  Tensor codes, scale_inv;
  std::array<int64_t, 2> shape, block;
  fp8k_format format;
  Role role;
  Tensor decoded = {};

  // Along the axis that a product contracts, scales must go into the decoded values.
  bool varies_along(int axis) const { return block[axis] != 0; }

  const Tensor& values(const Context& context, int axis, at::ScalarType dtype) {
    if (decoded.defined() && decoded.scalar_type() == dtype) return decoded;
    decoded = scratch(shape[0], shape[1], dtype, role, codes);
    fp8k_dequantize_args args = {};
    args.codes = static_cast<uint8_t*>(checked("codes", codes, at::kByte, decoded.numel(), codes));
    args.format = format;
    args.rows = shape[0];
    args.cols = shape[1];
    if (varies_along(axis)) {
      args.block = Layout(shape, block).block;
      args.scale_inv = scales();
    }
    args.out = decoded.data_ptr();
    args.dtype = kernel_dtype(dtype);
    context.call(fp8k_dequantize, &args);
    return decoded;
  }

  const float* scales() const {
    return floats("scale_inv", scale_inv, Layout(shape, block).scale_count, codes);
  }
};

// a * transpose(b) + bias, where each is contracted along its `axis`. With `narrow`, the GEMM may
// work in bfloat16. It never does in float16, in which the unscaled sums overflow.
Tensor product(const Context& context, Operand& a, int a_axis, Operand& b, int b_axis,
               const MaybeTensor& bias, at::ScalarType dtype, bool narrow, int64_t* backend) {
  const int64_t rows = a.shape[1 - a_axis], cols = b.shape[1 - b_axis], depth = a.shape[a_axis];
  TORCH_CHECK_VALUE(b.shape[b_axis] == depth, "the operands of a product do not fit");
  TORCH_CHECK_VALUE(a.codes.device() == b.codes.device(), "the operands are on two devices");
  const bool is_empty = rows * cols * depth == 0;
  const bool is_small = rows * cols * depth <= 16 * 16 * 16;  // torch does not give it to oneDNN
  const at::ScalarType inner = narrow && !is_small ? at::kBFloat16 : at::kFloat;
  Tensor raw = inner == dtype ? allocate({rows, cols}, inner, a.codes)
                              : scratch(rows, cols, inner, kRawProduct, a.codes);
  fp8k_rescale_args args = {};
  if (is_empty) {
    raw.zero_();
  } else {
    const Tensor &x = a.values(context, a_axis, inner), &y = b.values(context, b_axis, inner);
    at::mm_out(raw, a_axis ? x : x.t(), b_axis ? y.t() : y);  // autocast leaves this form alone
    args.row_scale = a.varies_along(a_axis) ? nullptr : a.scales();
    args.col_scale = b.varies_along(b_axis) ? nullptr : b.scales();
    args.scale_each_row = args.row_scale && a.scale_inv.numel() != 1;
    args.scale_each_col = args.col_scale && b.scale_inv.numel() != 1;
  }
  *backend = is_empty ? kNoProduct : inner == at::kFloat ? kFloat32 : kBFloat16;
  if (!args.row_scale && !args.col_scale && !bias && dtype == inner) return raw;

  const MaybeTensor wide_bias = bias ? MaybeTensor(bias->to(at::kFloat).contiguous()) : bias;
  // A GPU reads through a cache that is only for data that the kernel does not write.
  Tensor out = raw.is_cpu() && dtype == inner ? raw : allocate({rows, cols}, dtype, raw);
  args.x = raw.data_ptr();
  args.dtype = kernel_dtype(inner);
  args.rows = rows;
  args.cols = cols;
  args.bias = floats("bias", wide_bias, cols, raw);
  args.out = out.data_ptr();
  args.out_dtype = kernel_dtype(dtype);
  context.call(fp8k_rescale, &args);
  return out;
}

// For a GPU whose cuBLASLt lacks a kernel. `operands` has the codes and inverse scales of a, then
// of b, and `settings` has the format, the block and the contracted axis of each.
std::tuple<Tensor, int64_t> decoded_product(at::TensorList operands, at::IntArrayRef settings,
                                            const MaybeTensor& bias, at::ScalarType dtype,
                                            bool narrow) {
  TORCH_CHECK_VALUE(operands.size() == 4 && settings.size() == 8, "expected two operands");
  const auto operand = [&](int i) {
    const Tensor& codes = operands[2 * i];
    const int64_t* own = settings.data() + 4 * i;
    check_matrix(codes);
    return Operand{codes.contiguous(),
                   operands[2 * i + 1].contiguous(),
                   {codes.size(0), codes.size(1)},
                   {own[1], own[2]},
                   kernel_format(own[0]),
                   Role(i)};
  };
  Operand a = operand(0), b = operand(1);
  const at::AutoDispatchBelowADInplaceOrView plain;
  int64_t backend;
  Tensor out = product(Context(a.codes.device()), a, settings[3] != 0, b, settings[7] != 0, bias,
                       dtype, narrow, &backend);
  return {out, backend};
}

// One pass's casts. `plan` has the weight's axis of input features, the gradient's format, the
// margin, power_of_two, and then for each role the blocks for a product along each axis. It is
// a tensor, because a call converts each number of a list anew.
class Pass {
 public:
  Pass(const Tensor& x, const Tensor& plan, const MaybeTensor& state, const Tensor& surveys)
      : context(x.device()), plan_(plan.data_ptr<int64_t>()) {
    TORCH_CHECK_VALUE(plan.is_cpu() && plan.is_contiguous() && plan.numel() == 4 + 4 * kRoles,
                      "a bad plan");
    state_width_ = state ? state->numel() / kRoles : 0;
    TORCH_CHECK_VALUE(!state || state_width_ > FP8K_STATE_RING, "a bad fp8_state");
    state_ = floats("fp8_state", state, kRoles * state_width_, x);
    surveys_ = floats("surveys", surveys, int(kRoles) * FP8K_SURVEY_SIZE, x);
  }

  int in_axis() const { return plan_[0] != 0; }

  std::array<int64_t, 2> block(Role role, int axis) const {
    return {plan_[4 + 4 * role + 2 * axis], plan_[5 + 4 * role + 2 * axis]};
  }

  bool casts_once(Role role) const { return block(role, 0) == block(role, 1); }

  // `x` is a contiguous matrix. With `learn` its amax counts for delayed scaling.
  Operand cast(const Tensor& x, Role role, int axis, bool learn, bool survey) const {
    check_matrix(x);
    Operand q = {{}, {}, {x.size(0), x.size(1)}, block(role, axis), FP8K_E4M3, role};
    if (role == kGradient) q.format = kernel_format(plan_[1]);
    const Layout layout(q.shape, q.block);
    q.codes = allocate({x.numel()}, at::kByte, x);
    q.scale_inv = allocate({layout.scale_count}, at::kFloat, x);
    float on_stack[2 * kFewScales];  // the scales and the amaxes, which only this function needs
    const bool is_few = x.is_cpu() && layout.scale_count <= kFewScales;
    const Tensor rest = is_few ? Tensor() : allocate({2 * layout.scale_count}, at::kFloat, x);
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
    args.margin = int32_t(plan_[2]);
    args.power_of_two = int32_t(plan_[3]);
    args.codes = q.codes.data_ptr<uint8_t>();
    args.scale_inv = q.scale_inv.data_ptr<float>();
    args.scale = is_few ? on_stack : rest.data_ptr<float>();
    args.amax = args.scale + layout.scale_count;
    context.call(fp8k_quantize, &args);
    seen.pending = row && learn ? row + FP8K_STATE_PENDING : nullptr;
    seen.survey = survey ? surveys_ + int(role) * FP8K_SURVEY_SIZE : nullptr;
    if (seen.pending || seen.survey) context.call(fp8k_observe, &seen);
    return q;
  }

  // With `scale_inv`, the weight has been cast already.
  Operand weight(const Tensor& w, const MaybeTensor& scale_inv, int axis, bool learn) const {
    if (!scale_inv) return cast(w.contiguous(), kWeight, axis, learn, false);
    check_matrix(w);
    return {w, *scale_inv, {w.size(0), w.size(1)}, block(kWeight, axis), FP8K_E4M3, kWeight};
  }

  const Context context;

 private:
  static constexpr int kFewScales = 1024;
  const at::AutoDispatchBelowADInplaceOrView plain_;
  const int64_t* plan_;
  int64_t state_width_;
  float *state_, *surveys_;
};

// The output, the flat codes and inverse scales that the backward pass needs, and the back end.
std::tuple<Tensor, Tensor, Tensor, int64_t> forward_pass(
    const Tensor& input, const Tensor& weight, const MaybeTensor& weight_scale_inv,
    const MaybeTensor& bias, const MaybeTensor& state, const Tensor& surveys, const Tensor& plan,
    at::ScalarType dtype, bool narrow, bool learn, bool keep_input) {
  TORCH_CHECK_VALUE(weight.device() == input.device(), "the weight is on another device");
  const Pass pass(input, plan, state, surveys);
  const Tensor x = input.contiguous();
  Operand a = pass.cast(x, kInput, 1, learn, true);
  Operand w = pass.weight(weight, weight_scale_inv, pass.in_axis(), learn);
  int64_t backend;
  Tensor out = product(pass.context, a, 1, w, pass.in_axis(), bias, dtype, narrow, &backend);
  if (!keep_input) return {out, allocate({0}, at::kByte, x), allocate({0}, at::kFloat, x), backend};
  if (!pass.casts_once(kInput)) a = pass.cast(x, kInput, 0, false, false);
  return {out, a.codes, a.scale_inv, backend};
}

// The gradients of input, weight and bias. The bits of `wanted` choose them.
std::tuple<Tensor, Tensor, Tensor> backward_pass(const Tensor& gradient, const Tensor& codes,
                                                 const Tensor& scale_inv, const Tensor& weight,
                                                 const MaybeTensor& weight_scale_inv,
                                                 const MaybeTensor& state, const Tensor& surveys,
                                                 const Tensor& plan, at::ScalarType x_dtype,
                                                 at::ScalarType weight_dtype, bool narrow,
                                                 int64_t wanted) {
  TORCH_CHECK_VALUE(weight.device() == gradient.device(), "the weight is on another device");
  const Pass pass(gradient, plan, state, surveys);
  const Tensor grad = gradient.contiguous();
  const int in_axis = pass.in_axis();
  Tensor of_x, of_weight, of_bias;
  Operand g = {};
  int64_t backend;
  if (wanted & 1) {
    g = pass.cast(grad, kGradient, 1, true, true);
    // Cast again rather than saved, which would cost a byte for each parameter.
    Operand w = pass.weight(weight, weight_scale_inv, 1 - in_axis, false);
    of_x = product(pass.context, g, 1, w, 1 - in_axis, {}, x_dtype, narrow, &backend);
  }
  if (wanted & 2) {
    const bool is_first = !(wanted & 1);
    if (is_first || !pass.casts_once(kGradient)) {
      g = pass.cast(grad, kGradient, 0, is_first, is_first);
    }
    Operand x = {codes,     scale_inv, {grad.size(0), weight.size(in_axis)}, pass.block(kInput, 0),
                 FP8K_E4M3, kInput};
    Operand &a = in_axis ? g : x, &b = in_axis ? x : g;
    of_weight = product(pass.context, a, 0, b, 0, {}, weight_dtype, narrow, &backend);
  }
  if (wanted & 4) of_bias = at::sum(grad, at::IntArrayRef(0), false, weight_dtype);
  return {of_x, of_weight, of_bias};
}

}  // namespace
}  // namespace fp8ext
