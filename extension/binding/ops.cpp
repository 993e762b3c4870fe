// torch.ops.fp8ext: checks, allocation and layout. The arithmetic is all in fp8kernels.
//
// Each header below has a group of ops, and ends with their schemas. The ops here choose paths.
//
// This is the only file compiled for each PyTorch. It is C++14, and includes as little as it can,
// because torch's headers are nearly all of its cost.
#include "adamw.h"
#include "experts.h"
#include "fusion.h"
#include "layer.h"
#include "quantize.h"
#include "scaling_state.h"
#include "weight_only_experts.h"
#include "weight_only_linear.h"

namespace fp8ext {
namespace {

// Returns the GPU of that index, or the CPU for -1.
c10::Device device_at(int64_t index) {
  return index < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, c10::DeviceIndex(index));
}

std::string path_error(int64_t path, int64_t device) {
  const c10::DeviceGuard guard(device_at(device));
  const fp8k_error error = fp8k_check_path(fp8k_path(path), int32_t(device));
  return error ? error : "";
}

int64_t current_path(int64_t device) {
  const c10::DeviceGuard guard(device_at(device));
  return path_for(device_at(device));
}

// Forces a path for one kind of device, and returns the one that was forced before.
int64_t force_path(bool cuda, int64_t path) {
  TORCH_CHECK_VALUE(path == kNotForced || (path >= 0 && path <= FP8K_CUDA_HARDWARE &&
                                           cuda == (path >= FP8K_CUDA_INTEGER)),
                    "path ", path, " is not one for this kind of device");
  return forced_path(cuda).exchange(int(path));
}

// Whether the current stream of a GPU is being captured. PyTorch 1.11 does not tell.
bool is_capturing(int64_t device) { return Context(device_at(device)).capture_id() != 0; }

int64_t kernels_abi() { return fp8k_abi_version(); }

}  // namespace

TORCH_LIBRARY(fp8ext, m) {
  define_quantize_ops(m);
  define_scaling_state_ops(m);
  define_adamw_ops(m);
  define_layer_ops(m);
  define_experts_ops(m);
  define_fusion_ops(m);
  define_weight_only_linear_ops(m);
  define_weight_only_experts_ops(m);
  m.def("path_error", path_error);
  m.def("current_path", current_path);
  m.def("force_path", force_path);
  m.def("is_capturing", is_capturing);
  m.def("kernels_abi", kernels_abi);
}

}  // namespace fp8ext
