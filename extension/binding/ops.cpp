// torch.ops.fp8ext: checks, allocation and layout. The arithmetic is all in fp8kernels.
//
// This, with its headers, is the only file compiled for each PyTorch. It is C++14, and includes as
// little as it can, because torch's headers are nearly all of its cost.
#include <torch/library.h>

#include "layer.h"
#include "quantize.h"
#include "scaling_state.h"
#include "weight_only_linear.h"

namespace fp8ext {
namespace {

// The ops below name a device by its CUDA index, and the CPU by -1.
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

// Returns what was forced before.
int64_t force_path(bool cuda, int64_t path) {
  TORCH_CHECK_VALUE(path == kNotForced || (path >= 0 && path <= FP8K_CUDA_HARDWARE &&
                                           cuda == (path >= FP8K_CUDA_INTEGER)),
                    "path ", path, " is not one for this kind of device");
  return forced_path(cuda).exchange(int(path));
}

// Whether the current stream of a GPU is being captured. PyTorch 1.11 does not tell.
bool is_capturing(int64_t device) {
  int32_t capturing = 0;
  Context(device_at(device)).call(fp8k_is_capturing, &capturing);
  return capturing;
}

int64_t kernels_abi() { return fp8k_abi_version(); }

template <class Function>
void define(torch::Library& library, const std::string& schema, Function* function) {
  library.def(schema.c_str());
  const std::string name = schema.substr(0, schema.find('('));
  for (const c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl(name.c_str(), torch::dispatch(key, function));
  }
}

}  // namespace

TORCH_LIBRARY(fp8ext, m) {
  const std::string cast =
      "(Tensor x, int format, int[] block, int margin, bool power_of_two, Tensor? scale,"
      " bool delayed, Tensor? skip, ";
  define(m, "amax(Tensor x) -> Tensor", amax);
  const std::string decode = "(Tensor codes, int format, int[] block, Tensor? scale_inv, ";
  define(m, "quantize" + cast + "bool transpose) -> Tensor[]", quantize);
  define(m, "quantize_into" + cast + "Tensor(a!)[] out) -> ()", quantize_into);
  define(m, "dequantize" + decode + "ScalarType dtype) -> Tensor", dequantize);
  define(m, "dequantize_into" + decode + "Tensor(a!) out) -> ()", dequantize_into);
  define(m, "transpose(Tensor codes) -> Tensor", transpose);
  define(m,
         "observe(Tensor x, int format, int[] block, Tensor scale, Tensor amax, Tensor(a!)? "
         "pending, Tensor(b!)? survey) -> ()",
         observe);
  define(m, "update_histories(Tensor(a!)[] states, int[] settings) -> ()", update_histories);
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
  define(m,
         "multiply(Tensor x, Tensor codes, int[] block, Tensor scale_inv, Tensor? bias) -> Tensor",
         multiply);
  // Their callers see to the gradients, and torch's fallback would look through every argument.
  for (const char* name : {"forward_pass", "backward_pass", "multiply"}) {
    m.impl(name,
           torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
  }
  m.def("load_cublaslt", load_cublaslt);
  m.def("path_error", path_error);
  m.def("current_path", current_path);
  m.def("force_path", force_path);
  m.def("is_capturing", is_capturing);
  m.def("kernels_abi", kernels_abi);
}

}  // namespace fp8ext
