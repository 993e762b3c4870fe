// The ops on a layer's amax history, statistics and cached weight. torch.compile never traces them.
#pragma once

#include "context.h"
#include "library.h"
#include "tensors.h"

namespace fp8ext {
namespace {

void observe(const Tensor& input, int64_t format, at::IntArrayRef block, const Tensor& scale,
             const Tensor& amax, const MaybeTensor& pending, const MaybeTensor& stats) {
  const Layout layout(input.sizes(), block);
  const Context context(input.device());
  const Tensor x = stats ? input.contiguous() : input;
  fp8k_observe_args args = {quantize_args(x, format, layout)};
  args.quantized.scale = floats("scale", scale, layout.scale_count, x);
  args.quantized.amax = floats("amax", amax, layout.scale_count, x);
  args.pending = floats("pending", pending, 1, x);
  args.stats = floats("survey", stats, FP8K_STATS_SIZE, x);
  context.call(fp8k_observe, &args);
}

// Ends a step. `settings` has the gradient's format, the margin and power_of_two for each state.
// That of experts has three dimensions, and is a history for each.
void update_histories(at::TensorList states, at::IntArrayRef settings) {
  TORCH_CHECK_VALUE(settings.size() == 3 * states.size(), "expected 3 settings for each state");
  std::vector<fp8k_history> histories;
  const int64_t* own = settings.data();
  for (const Tensor& state : states) {
    const int64_t count = state.dim() == 3 ? state.size(0) : 1, width = state.size(-1);
    float* const first = floats("fp8_state", state, count * FP8K_STATE_ROWS * width, states[0]);
    for (int64_t i = 0; i < count; ++i) {
      histories.push_back({first + i * FP8K_STATE_ROWS * width, int32_t(width - FP8K_STATE_RING),
                           uint8_t(kernel_format(own[0])), uint8_t(own[1]), uint8_t(own[2])});
    }
    own += 3;
  }
  const fp8k_update_histories_args args = {histories.data(), int64_t(histories.size())};
  Context(states[0].device()).call(fp8k_update_histories, &args);
}

int64_t checksum_count(int64_t bytes) {
  return (bytes + FP8K_CHECKSUM_CHUNK - 1) / FP8K_CHECKSUM_CHUNK;
}

// Replaces the checksums of `input` in `sums`, and zeroes `unchanged` if they differ.
void update_checksums(const Tensor& input, const Tensor& sums, const Tensor& unchanged) {
  const Context context(input.device());
  const Tensor x = input.contiguous();
  fp8k_checksum_args args = {x.data_ptr(), int64_t(x.nbytes())};
  args.sums =
      static_cast<uint64_t*>(checked("sums", sums, at::kLong, checksum_count(args.bytes), x));
  args.unchanged = floats("unchanged", unchanged, 1, x);
  context.call(fp8k_checksum, &args);
}

void define_scaling_state_ops(torch::Library& m) {
  define(m,
         "observe(Tensor x, int format, int[] block, Tensor scale, Tensor amax, Tensor(a!)? "
         "pending, Tensor(b!)? survey) -> ()",
         observe);
  define(m, "update_histories(Tensor(a!)[] states, int[] settings) -> ()", update_histories);
  m.def("checksum_count", checksum_count);
  define(m, "update_checksums(Tensor x, Tensor(a!) sums, Tensor(b!) unchanged) -> ()",
         update_checksums);
}

}  // namespace
}  // namespace fp8ext
