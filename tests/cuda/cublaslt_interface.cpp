// Compiles only if our declarations of cuBLASLt, which the double shares, agree with NVIDIA's.
#include <cublasLt.h>

#include <cstddef>
#include <type_traits>

#include "cublaslt/interface.h"

using namespace fp8k::cublaslt;

#define SAME(ours, theirs) static_assert(int(ours) == int(theirs))

SAME(kSuccess, CUBLAS_STATUS_SUCCESS);
SAME(kArchMismatch, CUBLAS_STATUS_ARCH_MISMATCH);
SAME(kNotSupported, CUBLAS_STATUS_NOT_SUPPORTED);
SAME(kFloat32, CUDA_R_32F);
SAME(kFloat16, CUDA_R_16F);
SAME(kBFloat16, CUDA_R_16BF);
SAME(kE4M3, CUDA_R_8F_E4M3);
SAME(kE5M2, CUDA_R_8F_E5M2);
SAME(kTransposeA, CUBLASLT_MATMUL_DESC_TRANSA);
SAME(kEpilogue, CUBLASLT_MATMUL_DESC_EPILOGUE);
SAME(kBiasPointer, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
SAME(kScalePointerA, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER);
SAME(kScalePointerB, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER);
SAME(kFastAccumulation, CUBLASLT_MATMUL_DESC_FAST_ACCUM);
SAME(kScaleModeA, CUBLASLT_MATMUL_DESC_A_SCALE_MODE);
SAME(kScaleModeB, CUBLASLT_MATMUL_DESC_B_SCALE_MODE);
SAME(kComputeFloat32, CUBLAS_COMPUTE_32F);
SAME(kTranspose, CUBLAS_OP_T);
SAME(kBiasEpilogue, CUBLASLT_EPILOGUE_BIAS);
SAME(kMaxWorkspace, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
SAME(kScaleModes[0], CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F);
SAME(kScaleModes[1], CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
SAME(kScaleModes[2], CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
SAME(kScaleModes[3], CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
SAME(sizeof(Heuristic), sizeof(cublasLtMatmulHeuristicResult_t));
SAME(offsetof(Heuristic, algorithm), offsetof(cublasLtMatmulHeuristicResult_t, algo));
SAME(offsetof(Heuristic, workspace_bytes),
     offsetof(cublasLtMatmulHeuristicResult_t, workspaceSize));

// What a call depends on: whether a parameter is a pointer, and its size.
template <class T>
using Passed = std::integral_constant<size_t, std::is_pointer_v<T> ? 0 : sizeof(T)>;

template <class Result, class... Parameters>
auto signature(Result (*)(Parameters...)) -> Passed<Result> (*)(Passed<Parameters>...);

#define SAME_SIGNATURE(Result, name, parameters) \
  static_assert(                                 \
      std::is_same_v<decltype(signature(Library().name)), decltype(signature(cublasLt##name))>);
FP8K_CUBLASLT_FUNCTIONS(SAME_SIGNATURE)
