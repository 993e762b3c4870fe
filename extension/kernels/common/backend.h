// What each kind of device implements. The arguments mean what they do in fp8kernels.h, and are
// checked already. A cast with blocks leaves `codes_t` to its caller.
#pragma once

#include <fp8kernels.h>

namespace fp8k {

struct Backend {
  decltype(&fp8k_check_path) check_path;
  decltype(&fp8k_amax) amax;
  decltype(&fp8k_quantize) quantize;
  decltype(&fp8k_dequantize) dequantize;
  decltype(&fp8k_transpose) transpose;
  decltype(&fp8k_rescale) rescale;
  decltype(&fp8k_observe) observe;
  decltype(&fp8k_update_histories) update_histories;
  decltype(&fp8k_linear) linear;  // it always gets a block, which is no larger than the weight
  decltype(&fp8k_is_capturing) is_capturing = nullptr;  // only CUDA has it
};

const Backend& cpu_backend();
const Backend& cuda_backend();

}  // namespace fp8k
