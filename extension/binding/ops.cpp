// torch.ops.fp8ext: checks, allocation and layout. The arithmetic is all in fp8kernels.
//
// This is the only file compiled for each PyTorch. It is C++14, and includes as little as it can,
// because torch's headers are nearly all of its cost.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <sys/mman.h>
#include <torch/library.h>

#include "context.h"

namespace fp8ext {
namespace {

using at::Tensor;

// codes, transposed codes (empty unless asked for), scale, scale_inv, amax
using Quantized = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

fp8k_dtype kernel_dtype(at::ScalarType dtype) {
  if (dtype == at::kFloat) return FP8K_FLOAT32;
  if (dtype == at::kHalf) return FP8K_FLOAT16;
  TORCH_CHECK_TYPE(dtype == at::kBFloat16, "expected float32, float16 or bfloat16, not ", dtype);
  return FP8K_BFLOAT16;
}

fp8k_format kernel_format(int64_t format) {
  TORCH_CHECK_VALUE(format == FP8K_E4M3 || format == FP8K_E5M2, "unknown format ", format);
  return fp8k_format(format);
}

void check_codes(const Tensor& codes) {
  TORCH_CHECK_TYPE(codes.scalar_type() == at::kByte, "codes must be uint8, not ",
                   codes.scalar_type());
}

void check_matrix(const Tensor& x) {
  TORCH_CHECK_VALUE(x.dim() == 2, "a transpose needs 2 dimensions, but the shape is ", x.sizes());
}

const float* scalar_pointer(const char* name, const Tensor& scalar, const Tensor& data) {
  TORCH_CHECK_VALUE(scalar.device() == data.device(), name, " is on ", scalar.device(),
                    ", but the tensor is on ", data.device(), ". Move both to one device.");
  TORCH_CHECK_TYPE(scalar.scalar_type() == at::kFloat, name, " must be float32, not ",
                   scalar.scalar_type());
  TORCH_CHECK_VALUE(scalar.numel() == 1, name, " must have one element, but its shape is ",
                    scalar.sizes());
  return scalar.data_ptr<float>();
}

// A large block often comes fresh from the system, and faulting it in 4 KiB at a time takes several
// times as long as the cast. This is only a hint, so its result does not matter.
void prefer_huge_pages(const Tensor& x) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(x.data_ptr());
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + x.nbytes()) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

Tensor allocate(at::IntArrayRef shape, at::ScalarType dtype, const Tensor& beside) {
  Tensor out = at::empty(shape, beside.options().dtype(dtype));
  if (out.is_cpu()) prefer_huge_pages(out);
  return out;
}

Tensor amax(const Tensor& input) {
  const fp8k_dtype dtype = kernel_dtype(input.scalar_type());
  const Context context(input.device());
  const Tensor x = input.is_non_overlapping_and_dense() ? input : input.contiguous();
  Tensor out = allocate({}, at::kFloat, x);
  context.call(fp8k_amax, x.data_ptr(), dtype, x.numel(), out.data_ptr<float>());
  return out;
}

// `args` holds the choice of scale.
Quantized cast(const Tensor& input, int64_t format, bool transpose, fp8k_quantize_args args) {
  args.dtype = kernel_dtype(input.scalar_type());
  args.format = kernel_format(format);
  if (transpose) check_matrix(input);
  const Context context(input.device());

  // A column-major matrix, such as x.t(), is cast as it lies, with the two outputs exchanged.
  const bool column_major = input.dim() == 2 && !input.is_contiguous() && input.stride(0) == 1 &&
                            input.stride(1) == input.size(0);
  const Tensor x = column_major ? input : input.contiguous();
  Tensor codes = allocate(x.sizes(), at::kByte, x);
  Tensor codes_t =
      transpose ? allocate({x.size(1), x.size(0)}, at::kByte, x) : allocate({0}, at::kByte, x);
  args.x = x.data_ptr();
  args.rows = x.dim() == 2 ? x.size(0) : 1;
  args.cols = x.dim() == 2 ? x.size(1) : x.numel();
  args.codes = codes.data_ptr<uint8_t>();
  args.codes_t = transpose ? codes_t.data_ptr<uint8_t>() : nullptr;
  if (column_major) {
    std::swap(args.rows, args.cols);
    std::swap(args.codes, args.codes_t);
  }

  Tensor scale = allocate({}, at::kFloat, x), scale_inv = allocate({}, at::kFloat, x);
  Tensor largest = allocate({}, at::kFloat, x);
  args.scale = scale.data_ptr<float>();
  args.scale_inv = scale_inv.data_ptr<float>();
  args.amax = largest.data_ptr<float>();
  context.call(fp8k_quantize, &args);
  return Quantized(codes, codes_t, scale, scale_inv, largest);
}

Quantized quantize(const Tensor& x, int64_t format, int64_t margin, bool power_of_two,
                   bool transpose) {
  TORCH_CHECK_VALUE(margin >= 0 && margin <= FP8K_MAX_MARGIN, "margin must be from 0 to ",
                    FP8K_MAX_MARGIN, ", not ", margin);
  fp8k_quantize_args args = {};
  args.margin = int32_t(margin);
  args.power_of_two = power_of_two;
  return cast(x, format, transpose, args);
}

Quantized quantize_with_scale(const Tensor& x, int64_t format, const Tensor& scale,
                              bool transpose) {
  fp8k_quantize_args args = {};
  args.given_scale = scalar_pointer("scale", scale, x);
  return cast(x, format, transpose, args);
}

Tensor dequantize(const Tensor& input, int64_t format, const Tensor& scale_inv,
                  at::ScalarType dtype) {
  check_codes(input);
  fp8k_dequantize_args args = {};
  args.format = kernel_format(format);
  args.dtype = kernel_dtype(dtype);
  args.scale_inv = scalar_pointer("scale_inv", scale_inv, input);
  const Context context(input.device());
  const Tensor codes = input.contiguous();
  Tensor out = allocate(codes.sizes(), dtype, codes);
  args.codes = codes.data_ptr<uint8_t>();
  args.count = codes.numel();
  args.out = out.data_ptr();
  context.call(fp8k_dequantize, &args);
  return out;
}

Tensor transpose(const Tensor& input) {
  check_codes(input);
  check_matrix(input);
  const Context context(input.device());
  const Tensor codes = input.contiguous();
  Tensor out = allocate({codes.size(1), codes.size(0)}, at::kByte, codes);
  context.call(fp8k_transpose, codes.data_ptr<uint8_t>(), codes.size(0), codes.size(1),
               out.data_ptr<uint8_t>());
  return out;
}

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

int64_t kernels_abi() { return fp8k_abi_version(); }

}  // namespace

TORCH_LIBRARY(fp8ext, m) {
  m.def("amax(Tensor x) -> Tensor");
  m.def(
      "quantize(Tensor x, int format, int margin, bool power_of_two, bool transpose)"
      " -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "quantize_with_scale(Tensor x, int format, Tensor scale, bool transpose)"
      " -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  m.def("dequantize(Tensor codes, int format, Tensor scale_inv, ScalarType dtype) -> Tensor");
  m.def("transpose(Tensor codes) -> Tensor");
  for (const c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    m.impl("amax", torch::dispatch(key, amax));
    m.impl("quantize", torch::dispatch(key, quantize));
    m.impl("quantize_with_scale", torch::dispatch(key, quantize_with_scale));
    m.impl("dequantize", torch::dispatch(key, dequantize));
    m.impl("transpose", torch::dispatch(key, transpose));
  }
  m.def("path_error", path_error);
  m.def("current_path", current_path);
  m.def("force_path", force_path);
  m.def("kernels_abi", kernels_abi);
}

}  // namespace fp8ext
