// What a layer's passes do: its recipe, and the GEMMs that its device can use.
#pragma once

#include <array>
#include <cstring>

#include "tensors.h"

namespace fp8ext {
namespace {

enum Role { kInput, kWeight, kGradient, kRoles };  // as Role in fp8ext's Python

// The rows and columns that share a scale. 0 stands for all of them.
using Block = std::array<int64_t, 2>;

struct LayerSettings {
  int in_axis;  // the weight's axis of input features
  // The scales of inputs and gradients, and those of the weight, as cuBLASLt would name them.
  fp8k_scaling scaling, weight_scaling;
  fp8k_format gradient_format;
  int32_t margin;
  bool power_of_two;
  bool delayed;              // scales come from the amax history, and not from the tensors
  bool fast_accumulation;    // in the forward pass
  bool cublaslt;             // else the operands are decoded for torch's GEMM
  bool cublaslt_row_scales;  // else such scales are applied to its result
  bool decode_to_bfloat16;   // else to float32; never to float16, in which unscaled sums overflow

  fp8k_scaling scaling_of(Role role) const { return role == kWeight ? weight_scaling : scaling; }
  fp8k_format format_of(Role role) const { return role == kGradient ? gradient_format : FP8K_E4M3; }

  // Returns the block of a matrix that a GEMM contracts along `axis`.
  Block block_of(Role role, int axis) const {
    if (scaling_of(role) == FP8K_PER_TENSOR) return {0, 0};
    if (scaling_of(role) == FP8K_PER_128X128) return {128, 128};
    const int64_t length = scaling_of(role) == FP8K_PER_ROW ? 0 : 128;
    return axis ? Block{1, length} : Block{length, 1};
  }
};

// Packs the settings into opaque bytes, which Python keeps and passes back. A call converts each of
// its arguments anew, which for a small layer takes as long as the kernels do.
Tensor layer_settings(int64_t in_axis, std::string scaling, int64_t gradient_format, int64_t margin,
                      bool power_of_two, bool fast_accumulation, bool cublaslt,
                      bool cublaslt_row_scales, bool decode_to_bfloat16) {
  LayerSettings settings = {};
  settings.in_axis = in_axis != 0;
  settings.delayed = scaling == "delayed";
  if (scaling == "rowwise") settings.scaling = settings.weight_scaling = FP8K_PER_ROW;
  if (scaling == "blockwise") {
    settings.scaling = FP8K_PER_1X128;
    settings.weight_scaling = FP8K_PER_128X128;
  }
  settings.gradient_format = kernel_format(gradient_format);
  settings.margin = int32_t(margin);
  settings.power_of_two = power_of_two;
  settings.fast_accumulation = fast_accumulation;
  settings.cublaslt = cublaslt;
  settings.cublaslt_row_scales = cublaslt_row_scales;
  settings.decode_to_bfloat16 = decode_to_bfloat16;
  Tensor bytes = at::empty({sizeof settings}, at::TensorOptions(at::kByte).device(at::kCPU));
  std::memcpy(bytes.data_ptr(), &settings, sizeof settings);
  return bytes;
}

const LayerSettings& settings_in(const Tensor& bytes) {
  TORCH_CHECK_VALUE(bytes.is_cpu() && bytes.nbytes() == sizeof(LayerSettings),
                    "the settings must come from layer_settings()");
  return *static_cast<const LayerSettings*>(bytes.data_ptr());
}

}  // namespace
}  // namespace fp8ext
