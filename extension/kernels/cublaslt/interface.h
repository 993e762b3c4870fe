// The part of cuBLASLt's interface that is used. Declaring it here lets any toolkit build this,
// and any newer library run it. A test compares it with NVIDIA's own header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fp8k::cublaslt {

enum Status : int { kSuccess = 0, kArchMismatch = 8, kNotSupported = 15 };
enum Type : int { kFloat32 = 0, kFloat16 = 2, kBFloat16 = 14, kE4M3 = 28, kE5M2 = 29 };
enum Attribute : int {
  kTransposeA = 3,
  kEpilogue = 7,
  kBiasPointer = 8,
  kScalePointerA = 17,
  kScalePointerB = 18,
  kFastAccumulation = 25,
  kScaleModeA = 31,
  kScaleModeB = 32,
};
constexpr int32_t kComputeFloat32 = 68, kTranspose = 1, kBiasEpilogue = 4, kMaxWorkspace = 1;
constexpr int32_t kScaleModes[] = {0, 3, 4, 5};  // for each fp8k_scaling

constexpr size_t kFirstWithFp8 = 111103;  // that of CUDA 11.8
constexpr size_t kFirstWithScaleModes = 120900;

struct Heuristic {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  Status status;
  float waves;
  int reserved[4];
};

using Object = void*;

// F(result, name after "cublasLt", parameters) for each function.
#define FP8K_CUBLASLT_FUNCTIONS(F)                                                               \
  F(size_t, GetVersion, ())                                                                      \
  F(const char*, GetStatusString, (Status))                                                      \
  F(Status, Create, (Object * handle))                                                           \
  F(Status, MatmulDescCreate, (Object*, int compute, Type scale))                                \
  F(Status, MatmulDescSetAttribute, (Object, Attribute, const void*, size_t))                    \
  F(Status, MatmulDescDestroy, (Object))                                                         \
  F(Status, MatrixLayoutCreate, (Object*, Type, uint64_t rows, uint64_t cols, int64_t leading))  \
  F(Status, MatrixLayoutDestroy, (Object))                                                       \
  F(Status, MatmulPreferenceCreate, (Object*))                                                   \
  F(Status, MatmulPreferenceSetAttribute, (Object, int, const void*, size_t))                    \
  F(Status, MatmulPreferenceDestroy, (Object))                                                   \
  F(Status, MatmulAlgoGetHeuristic,                                                              \
    (Object handle, Object operation, Object a, Object b, Object c, Object d, Object preference, \
     int wanted, Heuristic*, int* found))                                                        \
  F(Status, Matmul,                                                                              \
    (Object handle, Object operation, const void* alpha, const void* a, Object a_layout,         \
     const void* b, Object b_layout, const void* beta, const void* c, Object c_layout, void* d,  \
     Object d_layout, const void* algorithm, void* workspace, size_t workspace_bytes,            \
     void* stream))

struct Library {
#define FP8K_POINTER(Result, name, parameters) Result(*name) parameters;
  FP8K_CUBLASLT_FUNCTIONS(FP8K_POINTER)
};

}  // namespace fp8k::cublaslt
