// Which instruction sets this processor has.
#include "cpu/parallel.h"

namespace fp8k::cpu {

const Kernels* kernels_for(fp8k_path path) {
#if FP8K_WITH_X86
  // Every processor with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (path == FP8K_CPU_AVX2 && has_avx2) return &avx2;
  if (path == FP8K_CPU_AVX512 && __builtin_cpu_supports("avx512bw")) return &avx512;
#elif FP8K_WITH_NEON
  if (path == FP8K_CPU_NEON) return &neon;  // Linux requires it of every aarch64 processor
#endif
  return path == FP8K_CPU_PORTABLE ? &portable : nullptr;
}

fp8k_error check_path(fp8k_path path) {
  return kernels_for(path) ? nullptr : "this processor lacks the instructions";
}

}  // namespace fp8k::cpu
