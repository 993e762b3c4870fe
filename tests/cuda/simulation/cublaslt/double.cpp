// A test double of cuBLASLt's FP8 GEMM, on the simulated GPU.
//
// It refuses what NVIDIA's manual refuses, multiplies by cuBLAS's column-major definitions, and
// adds as tensor cores do. ../../cublaslt_interface.cpp holds its constants against NVIDIA's
// header.
//
//   SIMULATED_CUBLASLT_VERSION   the version that it claims; by default 130000
//   SIMULATED_CUBLASLT_MAX_K     it has no kernel for a longer sum
#include <cstdlib>
#include <cstring>
#include <ptx.cuh>
#include <stdexcept>
#include <string>
#include <vector>

#include "cublaslt/interface.h"
#include "device.h"
#include "tensor_core.h"

using namespace fp8k::cublaslt;
using namespace fp8k::ptx;

extern "C" size_t cublasLtGetVersion();

namespace {

constexpr Status kInvalidValue = Status(7);
constexpr int32_t kScalar = kScaleModes[0], kOuterVector = kScaleModes[1];
constexpr int32_t kVector128 = kScaleModes[2], kBlock128 = kScaleModes[3];

struct Matrix {
  Type type;
  int64_t rows, cols, leading;
};

struct Scaling {
  int32_t mode = kScalar;
  const float* scales = nullptr;  // null stands for 1
};

struct Description {
  int32_t transpose_a = 0, epilogue = 0;
  Scaling a, b;
  int8_t fast = 0;
  const void* bias = nullptr;
};

struct Gemm {
  Description description;
  Matrix a_layout, b_layout, d_layout;
  const void *a = nullptr, *b = nullptr;
  void *d = nullptr, *workspace = nullptr;
  size_t workspace_bytes = 0;
};

thread_local std::string last_error;

#define REQUIRE(condition) \
  if (!(condition)) simulated::fail("cuBLASLt needs %s", #condition)

template <class Work>
Status reporting(Work work) {
  try {
    work();
    return kSuccess;
  } catch (const std::runtime_error& error) {
    last_error = error.what();
    return kInvalidValue;
  }
}

int64_t setting(const char* name, int64_t otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoll(text) : otherwise;
}

template <class T>
T& as(const void* object) {
  return *static_cast<T*>(const_cast<void*>(object));
}

template <class T>
Status destroy(Object object) {
  delete &as<T>(object);
  return kSuccess;
}

template <class T>
void set(T& field, const void* value, size_t size) {
  REQUIRE(size == sizeof field);
  std::memcpy(&field, value, size);
}

bool is_fp8(Type type) { return type == kE4M3 || type == kE5M2; }
bool in_blocks(Scaling x) { return x.mode == kVector128 || x.mode == kBlock128; }
bool is_aligned(const void* address, int bytes) { return uintptr_t(address) % bytes == 0; }

void check(const Gemm& gemm) {
  const Description& op = gemm.description;
  const Matrix &a = gemm.a_layout, &b = gemm.b_layout, &d = gemm.d_layout;
  REQUIRE(op.transpose_a == kTranspose);
  REQUIRE(is_fp8(a.type) && is_fp8(b.type) && (a.type == kE4M3 || b.type == kE4M3));
  REQUIRE(d.type == kFloat32 || d.type == kFloat16 || d.type == kBFloat16);
  REQUIRE(a.rows == b.rows && d.rows == a.cols && d.cols == b.cols);
  REQUIRE(a.leading % 16 == 0 && b.leading % 16 == 0 && d.leading % 16 == 0 && a.rows % 16 == 0);
  REQUIRE(is_aligned(op.a.scales, 16) && is_aligned(op.b.scales, 16));
  REQUIRE((op.a.scales && op.b.scales) || op.a.mode == kScalar);
  REQUIRE((op.epilogue == kBiasEpilogue) == (op.bias != nullptr));
  REQUIRE(!op.bias || (d.type != kFloat32 && is_aligned(op.bias, 16)));
  if (in_blocks(op.a) || in_blocks(op.b)) {
    REQUIRE(in_blocks(op.a) && in_blocks(op.b) && !op.fast);
    REQUIRE(op.a.mode == kVector128 || op.b.mode == kVector128);
    REQUIRE(d.rows % 4 == 0 && d.cols % 4 == 0);
  } else {
    REQUIRE(op.a.mode == op.b.mode);
  }
}

bool has_kernel(const Gemm& gemm) {
  const bool has_modes = simulated::capability() == 90 && cublasLtGetVersion() >= 120900;
  return simulated::capability() >= 89 && (gemm.description.a.mode == kScalar || has_modes) &&
         gemm.a_layout.rows <= setting("SIMULATED_CUBLASLT_MAX_K", INT64_MAX);
}

// Where the scale of column `col` of an operand is, for its row `k`.
int64_t scale_index(Scaling x, const Matrix& layout, int64_t col, int64_t k) {
  const int64_t padded_runs = ((layout.rows + 127) / 128 + 3) / 4 * 4;
  if (x.mode == kOuterVector) return col;
  if (x.mode == kVector128) return col + k / 128 * layout.cols;
  return x.mode == kBlock128 ? k / 128 + col / 128 * padded_runs : 0;
}

std::vector<float> scales_at(Scaling x, const Matrix& layout, int64_t k) {
  std::vector<float> scales(layout.cols, 1);
  for (int64_t col = 0; x.scales && col < layout.cols; ++col) {
    scales[col] = x.scales[scale_index(x, layout, col, k)];
  }
  return scales;
}

std::vector<float> decoded(const void* data, const Matrix& layout) {
  std::vector<float> values(layout.leading * (layout.cols - 1) + layout.rows);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint8_t code = static_cast<const uint8_t*>(data)[i];
    values[i] = layout.type == kE4M3 ? Fp8E4M3::decode(code) : Fp8E5M2::decode(code);
  }
  return values;
}

// The scaled sums in float32, column after column.
std::vector<float> multiply(const Gemm& gemm) {
  const Description& op = gemm.description;
  const int64_t rows = gemm.d_layout.rows, cols = gemm.d_layout.cols, depth = gemm.a_layout.rows;
  const std::vector<float> a = decoded(gemm.a, gemm.a_layout), b = decoded(gemm.b, gemm.b_layout);
  std::vector<float> totals(rows * cols), sums;
  const auto scale = [&](std::vector<float>& x, int64_t k) {
    const auto of_a = scales_at(op.a, gemm.a_layout, k), of_b = scales_at(op.b, gemm.b_layout, k);
    for (int64_t j = 0; j < cols; ++j) {
      for (int64_t i = 0; i < rows; ++i) x[j * rows + i] *= of_a[i] * of_b[j];
    }
  };
  const int64_t chain = op.fast ? depth : tensor_core_promotion_interval();
  for (int64_t k = 0; k < depth; k += chain) {
    const auto operand = [&](const std::vector<float>& values, const Matrix& layout) {
      const float smallest_normal = layout.type == kE4M3 ? 0x1p-6f : 0x1p-14f;
      return TensorCoreOperand{&values[k], layout.cols, layout.leading, smallest_normal};
    };
    const TensorCoreOperand x = operand(b, gemm.b_layout), y = operand(a, gemm.a_layout);
    sums.assign(totals.size(), 0);
    const int group = tensor_core_group(simulated::capability());
    tensor_core_accumulate(&x, &y, std::min(chain, depth - k), group, sums.data());
    if (in_blocks(op.a)) scale(sums, k);
    for (size_t i = 0; i < sums.size(); ++i) totals[i] += sums[i];
  }
  if (!in_blocks(op.a)) scale(totals, 0);
  return totals;
}

void store(const Gemm& gemm, const std::vector<float>& totals) {
  const Matrix& d = gemm.d_layout;
  std::vector<float> bias(d.rows);
  for (int64_t i = 0; gemm.description.bias && i < d.rows; ++i) {
    const uint32_t bits = static_cast<const uint16_t*>(gemm.description.bias)[i], wide = bits << 16;
    d.type == kFloat16 ? void(bias[i] = F16::decode(bits)) : set(bias[i], &wide, sizeof wide);
  }
  for (int64_t j = 0; j < d.cols; ++j) {
    for (int64_t i = 0; i < d.rows; ++i) {
      const float value = totals[j * d.rows + i] + bias[i];
      if (d.type == kFloat32) {
        static_cast<float*>(gemm.d)[j * d.leading + i] = value;
      } else {
        static_cast<uint16_t*>(gemm.d)[j * d.leading + i] =
            d.type == kFloat16 ? F16::encode(value, false) : BF16::encode(value, false);
      }
    }
  }
}

void run(const Gemm& gemm, simulated::Stream stream) {
  simulated::counters.gemms += !simulated::capture_of(stream);
  if (simulated::idle) return;
  const simulated::Operation operation(stream, "cuBLASLt");
  const auto access = [&](const void* data, const Matrix& layout, int element, bool writes) {
    operation.access(data, (layout.leading * (layout.cols - 1) + layout.rows) * element, writes);
  };
  const auto read = [&](const void* data, const Matrix& layout, Scaling x) {
    access(data, layout, 1, false);
    const int64_t last = scale_index(x, layout, layout.cols - 1, layout.rows - 1);
    if (x.scales) operation.access(x.scales, (last + 1) * sizeof(float), false);
  };
  read(gemm.a, gemm.a_layout, gemm.description.a);
  read(gemm.b, gemm.b_layout, gemm.description.b);
  if (gemm.description.bias) operation.access(gemm.description.bias, 2 * gemm.d_layout.rows, false);
  access(gemm.d, gemm.d_layout, gemm.d_layout.type == kFloat32 ? 4 : 2, true);
  const char* workspace = static_cast<const char*>(gemm.workspace);
  REQUIRE(workspace + gemm.workspace_bytes <= operation.allocation_at(workspace).end);
  operation.access(workspace, 1, true);  // enough for two streams that share it to race
  store(gemm, multiply(gemm));
}

// What an algorithm was chosen for. It serves nothing else.
uint64_t fingerprint(const Gemm& gemm) {
  const Description& op = gemm.description;
  uint64_t hash = gemm.workspace_bytes;
  for (const Matrix& x : {gemm.a_layout, gemm.b_layout, gemm.d_layout}) {
    for (const int64_t field : {int64_t{x.type}, x.rows, x.cols}) hash = hash * 1000003 + field;
  }
  for (const int field : {op.a.mode, op.b.mode, op.epilogue, int{op.fast}})
    hash = hash * 31 + field;
  return hash;
}

}  // namespace

extern "C" {

size_t cublasLtGetVersion() { return setting("SIMULATED_CUBLASLT_VERSION", 130000); }

const char* cublasLtGetStatusString(Status) { return last_error.c_str(); }

// A handle belongs to the device that was current when it was made.
Status cublasLtCreate(Object* handle) {
  *handle = new int(simulated::current_device());
  return kSuccess;
}

Status cublasLtMatmulDescCreate(Object* description, int compute, Type scale) {
  return reporting([&] {
    REQUIRE(compute == kComputeFloat32 && scale == kFloat32);
    *description = new Description;
  });
}

Status cublasLtMatmulDescDestroy(Object description) { return destroy<Description>(description); }

Status cublasLtMatmulDescSetAttribute(Object description, Attribute name, const void* value,
                                      size_t size) {
  return reporting([&] {
    Description& op = as<Description>(description);
    if (name == kTransposeA) return set(op.transpose_a, value, size);
    if (name == kEpilogue) return set(op.epilogue, value, size);
    if (name == kBiasPointer) return set(op.bias, value, size);
    if (name == kScalePointerA) return set(op.a.scales, value, size);
    if (name == kScalePointerB) return set(op.b.scales, value, size);
    if (name == kFastAccumulation) return set(op.fast, value, size);
    REQUIRE(cublasLtGetVersion() >= 120800 && (name == kScaleModeA || name == kScaleModeB));
    set(name == kScaleModeA ? op.a.mode : op.b.mode, value, size);
  });
}

Status cublasLtMatrixLayoutCreate(Object* layout, Type type, uint64_t rows, uint64_t cols,
                                  int64_t leading) {
  return reporting([&] {
    REQUIRE(rows > 0 && cols > 0 && leading >= int64_t(rows));
    *layout = new Matrix{type, int64_t(rows), int64_t(cols), leading};
  });
}

Status cublasLtMatrixLayoutDestroy(Object layout) { return destroy<Matrix>(layout); }

Status cublasLtMatmulPreferenceCreate(Object* preference) {
  *preference = new uint64_t{0};
  return kSuccess;
}

Status cublasLtMatmulPreferenceDestroy(Object preference) { return destroy<uint64_t>(preference); }

Status cublasLtMatmulPreferenceSetAttribute(Object preference, int name, const void* value,
                                            size_t size) {
  return reporting([&] {
    REQUIRE(name == kMaxWorkspace);
    set(as<uint64_t>(preference), value, size);
  });
}

Status cublasLtMatmulAlgoGetHeuristic(Object, Object description, Object a, Object b, Object,
                                      Object d, Object preference, int wanted, Heuristic* result,
                                      int* found) {
  ++simulated::counters.heuristics;
  Gemm gemm = {as<Description>(description), as<Matrix>(a), as<Matrix>(b), as<Matrix>(d)};
  gemm.workspace_bytes = as<uint64_t>(preference);
  *found = has_kernel(gemm);
  if (!*found) return kNotSupported;
  *result = {{fingerprint(gemm)}, gemm.workspace_bytes, kSuccess, 1, {}};
  return reporting([&] {
    REQUIRE(wanted == 1);
    check(gemm);
  });
}

Status cublasLtMatmul(Object handle, Object description, const void* alpha, const void* a,
                      Object a_layout, const void* b, Object b_layout, const void* beta,
                      const void*, Object, void* d, Object d_layout, const void* algorithm,
                      void* workspace, size_t workspace_bytes, void* stream_handle) {
  return reporting([&] {
    const Gemm gemm = {as<Description>(description),
                       as<Matrix>(a_layout),
                       as<Matrix>(b_layout),
                       as<Matrix>(d_layout),
                       a,
                       b,
                       d,
                       workspace,
                       workspace_bytes};
    check(gemm);
    REQUIRE(as<float>(alpha) == 1 && as<float>(beta) == 0);
    // A heuristic counts on this much, unless its preference says less.
    REQUIRE(is_aligned(a, 256) && is_aligned(b, 256) && is_aligned(d, 256));
    REQUIRE(is_aligned(workspace, 256) && workspace_bytes >= 32 << 20);
    REQUIRE(as<uint64_t>(algorithm) == fingerprint(gemm));
    const auto stream = simulated::Stream::from_handle(stream_handle);
    REQUIRE(stream.device() == as<int>(handle) && stream.device() == simulated::current_device());
    run(gemm, stream);
    if (!simulated::capture_of(stream)) return;
    simulated::add_node(stream, [gemm](simulated::Stream on) { run(gemm, on); });
  });
}

}  // extern "C"
