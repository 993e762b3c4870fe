// What each kind of device implements. The arguments mean what they do in fp8kernels.h, and are
// checked already.
#pragma once

#include <fp8kernels.h>

namespace fp8k {

struct Backend {
  decltype(&fp8k_check_path) check_path;
  decltype(&fp8k_amax) amax;
  decltype(&fp8k_quantize) quantize;
  decltype(&fp8k_dequantize) dequantize;
  decltype(&fp8k_transpose) transpose;
};

const Backend& cpu_backend();
const Backend& cuda_backend();

}  // namespace fp8k
