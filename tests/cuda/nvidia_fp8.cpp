// NVIDIA's own conversions, which also run on the host, for ctypes.
#include <cuda_fp8.h>

extern "C" int encode(float x, int e5m2) {
  return __nv_cvt_float_to_fp8(x, __NV_SATFINITE, e5m2 ? __NV_E5M2 : __NV_E4M3);
}

extern "C" float decode(int code, int e5m2) {
  return __half2float(__nv_cvt_fp8_to_halfraw(code, e5m2 ? __NV_E5M2 : __NV_E4M3));
}
