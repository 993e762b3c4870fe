// A test double of cuBLASLt's FP8 product, for host memory.
//
// It is built on NVIDIA's own header, refuses what their manual refuses, and multiplies by cuBLAS's
// column-major definitions. DOUBLE_VERSION sets the version that it claims.
#include <cublasLt.h>
#include <cuda_fp8.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

namespace {

struct Layout {
  cudaDataType type;
  int64_t rows, cols, leading;
};

struct Operation {
  int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  int32_t mode_a = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F, mode_b = mode_a;
  int8_t fast = 0;
  const float *scale_a = nullptr, *scale_b = nullptr;
  const void* bias = nullptr;
};

int live_objects = 0;

template <class T, class Handle>
T& as(Handle handle) {
  return *reinterpret_cast<T*>(handle);
}

template <class T, class Handle>
cublasStatus_t create(Handle* handle, T value) {
  *handle = reinterpret_cast<Handle>(new T(value));
  return ++live_objects > 16 ? CUBLAS_STATUS_ALLOC_FAILED : CUBLAS_STATUS_SUCCESS;  // a leak
}

template <class T, class Handle>
cublasStatus_t destroy(Handle handle) {
  delete &as<T>(handle);
  --live_objects;
  return CUBLAS_STATUS_SUCCESS;
}

#define REQUIRE(condition)                                         \
  if (!(condition)) {                                              \
    std::fprintf(stderr, "cuBLASLt double: not %s\n", #condition); \
    return CUBLAS_STATUS_INVALID_VALUE;                            \
  }

template <class T>
cublasStatus_t set(T& field, const void* value, size_t size) {
  REQUIRE(size == sizeof field);
  std::memcpy(&field, value, size);
  return CUBLAS_STATUS_SUCCESS;
}

bool is_fp8(cudaDataType type) { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }
bool is_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }
bool in_blocks(int mode) { return mode >= CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F; }

cublasStatus_t check(const Operation& op, const Layout& a, const Layout& b, const Layout& d) {
  REQUIRE(op.transpose_a == CUBLAS_OP_T && op.transpose_b == CUBLAS_OP_N);
  REQUIRE(is_fp8(a.type) && is_fp8(b.type));
  REQUIRE(a.type == CUDA_R_8F_E4M3 || b.type == CUDA_R_8F_E4M3);
  REQUIRE(d.type == CUDA_R_32F || d.type == CUDA_R_16F || d.type == CUDA_R_16BF);
  REQUIRE(a.rows == b.rows && d.rows == a.cols && d.cols == b.cols);
  REQUIRE(a.leading % 16 == 0 && b.leading % 16 == 0 && d.leading % 16 == 0 && a.rows % 16 == 0);
  REQUIRE(op.scale_a && op.scale_b && is_aligned(op.scale_a) && is_aligned(op.scale_b));
  REQUIRE((op.epilogue == CUBLASLT_EPILOGUE_BIAS) == (op.bias != nullptr));
  REQUIRE(!op.bias || (d.type != CUDA_R_32F && is_aligned(op.bias)));
  if (in_blocks(op.mode_a) || in_blocks(op.mode_b)) {
    REQUIRE(in_blocks(op.mode_a) && in_blocks(op.mode_b) && !op.fast);
    REQUIRE(op.mode_a == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F ||
            op.mode_b == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
    REQUIRE(d.rows % 4 == 0 && d.cols % 4 == 0);
  } else {
    REQUIRE(op.mode_a == op.mode_b);
  }
  return CUBLAS_STATUS_SUCCESS;
}

// Each column of an operand, decoded and scaled.
std::vector<double> values(const void* data, const Layout& x, int mode, const float* scales) {
  const int64_t runs = (x.rows + 127) / 128, padded_runs = (runs + 3) / 4 * 4;
  std::vector<double> out;
  for (int64_t col = 0; col < x.cols; ++col) {
    for (int64_t k = 0; k < x.rows; ++k) {
      int64_t scale = 0;
      if (mode == CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F) scale = col;
      if (mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F) scale = col + k / 128 * x.cols;
      if (mode == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F) {
        scale = k / 128 + col / 128 * padded_runs;
      }
      const uint8_t code = static_cast<const uint8_t*>(data)[k + col * x.leading];
      const auto format = x.type == CUDA_R_8F_E4M3 ? __NV_E4M3 : __NV_E5M2;
      out.push_back(double(__half2float(__nv_cvt_fp8_to_halfraw(code, format))) * scales[scale]);
    }
  }
  return out;
}

template <class T>
void multiply(const std::vector<double>& a, const std::vector<double>& b, const T* bias,
              const Layout& d, T* out) {
  const int64_t depth = a.size() / d.rows;
  for (int64_t j = 0; j < d.cols; ++j) {
    for (int64_t i = 0; i < d.rows; ++i) {
      double sum = bias ? float(bias[i]) : 0;
      for (int64_t k = 0; k < depth; ++k) sum += a[k + i * depth] * b[k + j * depth];
      out[i + j * d.leading] = T(float(sum));
    }
  }
}

}  // namespace

size_t cublasLtGetVersion() {
  const char* chosen = std::getenv("DOUBLE_VERSION");
  return chosen ? std::atol(chosen) : 130000;
}

const char* cublasLtGetStatusString(cublasStatus_t) { return "the double refused a call"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle, 0); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  REQUIRE(compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F);
  return create(operation, Operation());
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return destroy<Operation>(operation);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t size) {
  Operation& op = as<Operation>(operation);
  if (name == CUBLASLT_MATMUL_DESC_TRANSA) return set(op.transpose_a, value, size);
  if (name == CUBLASLT_MATMUL_DESC_TRANSB) return set(op.transpose_b, value, size);
  if (name == CUBLASLT_MATMUL_DESC_EPILOGUE) return set(op.epilogue, value, size);
  if (name == CUBLASLT_MATMUL_DESC_BIAS_POINTER) return set(op.bias, value, size);
  if (name == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER) return set(op.scale_a, value, size);
  if (name == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER) return set(op.scale_b, value, size);
  if (name == CUBLASLT_MATMUL_DESC_FAST_ACCUM) return set(op.fast, value, size);
  REQUIRE(cublasLtGetVersion() >= 120800);
  if (name == CUBLASLT_MATMUL_DESC_A_SCALE_MODE) return set(op.mode_a, value, size);
  REQUIRE(name == CUBLASLT_MATMUL_DESC_B_SCALE_MODE);
  return set(op.mode_b, value, size);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t leading) {
  REQUIRE(rows > 0 && cols > 0 && leading >= int64_t(rows));
  return create(layout, Layout{type, int64_t(rows), int64_t(cols), leading});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy<Layout>(layout);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference, uint64_t{0});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy<uint64_t>(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t size) {
  REQUIRE(name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
  return set(as<uint64_t>(preference), value, size);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* found) {
  REQUIRE(wanted == 1);
  results[0] = {};
  results[0].algo.data[7] = results[0].workspaceSize = as<uint64_t>(preference);
  *found = 1;
  return check(as<Operation>(operation), as<Layout>(a), as<Layout>(b), as<Layout>(d));
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void*,
                              cublasLtMatrixLayout_t, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t bytes,
                              cudaStream_t) {
  const Operation& op = as<Operation>(operation);
  const Layout& out = as<Layout>(d_layout);
  if (const auto status = check(op, as<Layout>(a_layout), as<Layout>(b_layout), out)) return status;
  REQUIRE(as<const float>(alpha) == 1 && as<const float>(beta) == 0);
  REQUIRE(is_aligned(a) && is_aligned(b) && is_aligned(d) && workspace && is_aligned(workspace));
  REQUIRE(bytes >= 32 << 20 && algorithm->data[7] == bytes);
  const auto x = values(a, as<Layout>(a_layout), op.mode_a, op.scale_a);
  const auto y = values(b, as<Layout>(b_layout), op.mode_b, op.scale_b);
  const auto into = [&](auto* typed) {
    multiply(x, y, static_cast<decltype(&std::as_const(*typed))>(op.bias), out, typed);
  };
  if (out.type == CUDA_R_32F) into(static_cast<float*>(d));
  if (out.type == CUDA_R_16F) into(static_cast<__half*>(d));
  if (out.type == CUDA_R_16BF) into(static_cast<__nv_bfloat16*>(d));
  return CUBLAS_STATUS_SUCCESS;
}
