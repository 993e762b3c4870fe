// What a layer needs besides casts. torch.compile never sees these: they run inside its ops.
#pragma once

#include "context.h"
#include "tensors.h"

namespace fp8ext {
namespace {

void observe(const Tensor& input, int64_t format, at::IntArrayRef block, const Tensor& scale,
             const Tensor& amax, const MaybeTensor& pending, const MaybeTensor& survey) {
  const Layout layout(input.sizes(), block);
  const Context context(input.device());
  const Tensor x = survey ? input.contiguous() : input;
  fp8k_observe_args args = {};
  args.cast.x = x.data_ptr();
  args.cast.dtype = kernel_dtype(x.scalar_type());
  args.cast.format = kernel_format(format);
  args.cast.rows = layout.rows;
  args.cast.cols = layout.cols;
  args.cast.block = layout.block;
  args.cast.scale = floats("scale", scale, layout.scale_count, x);
  args.cast.amax = floats("amax", amax, layout.scale_count, x);
  args.pending = floats("pending", pending, 1, x);
  args.survey = floats("survey", survey, FP8K_SURVEY_SIZE, x);
  context.call(fp8k_observe, &args);
}

// `settings` has the gradient's format, the margin and power_of_two for each state.
void update_histories(at::TensorList states, at::IntArrayRef settings) {
  TORCH_CHECK_VALUE(settings.size() == 3 * states.size(), "expected 3 settings for each state");
  std::vector<fp8k_history> histories;
  for (const Tensor& state : states) {
    const int64_t* own = settings.data() + 3 * histories.size();
    const int64_t width = state.numel() / FP8K_STATE_ROWS;
    histories.push_back({floats("fp8_state", state, FP8K_STATE_ROWS * width, states[0]),
                         int32_t(width - FP8K_STATE_RING), uint8_t(kernel_format(own[0])),
                         uint8_t(own[1]), uint8_t(own[2])});
  }
  Context(states[0].device()).call(fp8k_update_histories, histories.data(), int64_t(states.size()));
}

// The version, as text, or why the library was refused.
std::string load_cublaslt(std::string path) {
  int64_t version;
  const fp8k_error error = fp8k_load_cublaslt(path.c_str(), &version);
  return error ? error : std::to_string(version);
}

// `operands` has the codes and inverse scales of a, then of b. `settings` has the format and the
// fp8k_scaling of each, then whether to accumulate fast. Returns whether cuBLASLt could do it.
bool cublaslt_matmul(at::TensorList operands, at::IntArrayRef settings, const MaybeTensor& bias,
                     const Tensor& out) {
  TORCH_CHECK_VALUE(operands.size() == 4 && settings.size() == 5, "expected two operands");
  fp8k_matmul_args args = {};
  args.depth = operands[0].size(1);
  const auto operand = [&](int i) {
    const int64_t rows = out.size(i), scaling = settings[2 * i + 1], runs = args.depth / 128;
    TORCH_CHECK_VALUE(scaling >= 0 && scaling <= FP8K_PER_128X128, "unknown scaling ", scaling);
    const int64_t scales[] = {1, rows, rows * runs, rows / 128 * ((runs + 3) / 4 * 4)};
    const void* codes = checked("codes", operands[2 * i], at::kByte, rows * args.depth, out);
    return fp8k_operand{static_cast<const uint8_t*>(codes), kernel_format(settings[2 * i]), rows,
                        floats("scale_inv", operands[2 * i + 1], scales[scaling], out),
                        fp8k_scaling(scaling)};
  };
  args.a = operand(0);
  args.b = operand(1);
  args.bias = bias ? checked("bias", *bias, out.scalar_type(), args.b.rows, out) : nullptr;
  args.out = checked("out", out, out.scalar_type(), args.a.rows * args.b.rows, out);
  args.dtype = kernel_dtype(out.scalar_type());
  args.fast_accumulation = int32_t(settings[4]);
  const Context context(out.device());
  // From torch's allocator each time, which knows about streams and graphs.
  const Tensor workspace = at::empty({32 << 20}, out.options().dtype(at::kByte));
  args.workspace = workspace.data_ptr();
  args.workspace_bytes = workspace.numel();
  int32_t supported = 0;
  context.call(fp8k_matmul, &args, &supported);
  return supported;
}

}  // namespace
}  // namespace fp8ext
