// The FP8 product on tensor cores, through a cuBLASLt that is loaded at run time.
#include <dlfcn.h>
#include <fp8kernels.h>

#include <map>
#include <mutex>

#include "cublaslt/interface.h"

namespace fp8k::cublaslt {
namespace {

std::mutex mutex;
Library lt;
size_t version = 0;             // 0 until a library is loaded
std::map<int, Object> handles;  // for each device; threads may share one

fp8k_error load(const char* path) {
  void* file = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!file) return "it cannot be loaded";
  bool whole = true;
#define FP8K_FIND(name) \
  whole &= bool(lt.name = reinterpret_cast<decltype(lt.name)>(dlsym(file, "cublasLt" #name)))
  FP8K_FIND(GetVersion);
  FP8K_FIND(GetStatusString);
  FP8K_FIND(Create);
  FP8K_FIND(MatmulDescCreate);
  FP8K_FIND(MatmulDescSetAttribute);
  FP8K_FIND(MatmulDescDestroy);
  FP8K_FIND(MatrixLayoutCreate);
  FP8K_FIND(MatrixLayoutDestroy);
  FP8K_FIND(MatmulPreferenceCreate);
  FP8K_FIND(MatmulPreferenceSetAttribute);
  FP8K_FIND(MatmulPreferenceDestroy);
  FP8K_FIND(MatmulAlgoGetHeuristic);
  FP8K_FIND(Matmul);
  if (!whole || lt.GetVersion() < kFirstWithFp8) {
    dlclose(file);
    return "it is not a cuBLASLt of CUDA 11.8 or newer";
  }
  version = lt.GetVersion();
  return nullptr;
}

class Owned {
 public:
  explicit Owned(Status (*destroy)(Object)) : destroy_(destroy) {}
  Owned(const Owned&) = delete;
  ~Owned() {
    if (object) destroy_(object);
  }
  Object object = nullptr;

 private:
  Status (*destroy_)(Object);
};

#define FP8K_TRY(call) \
  if (const Status status = (call)) return status

Status describe(const fp8k_matmul_args& args, const fp8k_operand& a, const fp8k_operand& b,
                Object* operation) {
  FP8K_TRY(lt.MatmulDescCreate(operation, kComputeFloat32, kFloat32));
  const auto set = [&](Attribute attribute, auto value) {
    return lt.MatmulDescSetAttribute(*operation, attribute, &value, sizeof value);
  };
  FP8K_TRY(set(kTransposeA, kTranspose));
  FP8K_TRY(set(kScalePointerA, a.scale_inv));
  FP8K_TRY(set(kScalePointerB, b.scale_inv));
  if (a.scaling != FP8K_PER_TENSOR || b.scaling != FP8K_PER_TENSOR) {
    if (version < kFirstWithScaleModes) return kNotSupported;
    FP8K_TRY(set(kScaleModeA, kScaleModes[a.scaling]));
    FP8K_TRY(set(kScaleModeB, kScaleModes[b.scaling]));
  }
  // Block scales are applied as partial sums leave the short accumulator, so they cannot stay
  // there.
  FP8K_TRY(set(kFastAccumulation, int8_t(args.fast_accumulation && a.scaling < FP8K_PER_1X128)));
  if (args.bias) {
    FP8K_TRY(set(kEpilogue, kBiasEpilogue));
    FP8K_TRY(set(kBiasPointer, args.bias));
  }
  return kSuccess;
}

// cuBLAS is column-major, and so sees every matrix transposed. It is asked for
// transpose(out) = b * transpose(a), which is the "TN" form that its FP8 kernels need.
Status multiply(Object handle, const fp8k_matmul_args& args, void* stream) {
  const fp8k_operand &a = args.b, &b = args.a;
  Owned operation(lt.MatmulDescDestroy), preference(lt.MatmulPreferenceDestroy);
  Owned a_layout(lt.MatrixLayoutDestroy), b_layout(lt.MatrixLayoutDestroy);
  Owned d_layout(lt.MatrixLayoutDestroy);
  FP8K_TRY(describe(args, a, b, &operation.object));
  const auto lay_out = [&](Owned& layout, const fp8k_operand& operand) {
    const Type type = operand.format == FP8K_E4M3 ? kE4M3 : kE5M2;
    return lt.MatrixLayoutCreate(&layout.object, type, args.depth, operand.rows, args.depth);
  };
  FP8K_TRY(lay_out(a_layout, a));
  FP8K_TRY(lay_out(b_layout, b));
  const Type out_types[] = {kFloat32, kFloat16, kBFloat16};  // for each fp8k_dtype
  FP8K_TRY(lt.MatrixLayoutCreate(&d_layout.object, out_types[args.dtype], a.rows, b.rows, a.rows));

  const uint64_t bytes = args.workspace_bytes;
  FP8K_TRY(lt.MatmulPreferenceCreate(&preference.object));
  FP8K_TRY(lt.MatmulPreferenceSetAttribute(preference.object, kMaxWorkspace, &bytes, sizeof bytes));
  Heuristic best = {};
  int found = 0;
  FP8K_TRY(lt.MatmulAlgoGetHeuristic(handle, operation.object, a_layout.object, b_layout.object,
                                     d_layout.object, d_layout.object, preference.object, 1, &best,
                                     &found));
  if (found == 0) return kNotSupported;
  const float alpha = 1, beta = 0;
  return lt.Matmul(handle, operation.object, &alpha, a.codes, a_layout.object, b.codes,
                   b_layout.object, &beta, args.out, d_layout.object, args.out, d_layout.object,
                   best.algorithm, args.workspace, bytes, stream);
}

fp8k_error handle_for(int device, Object* handle) {
  const std::lock_guard<std::mutex> lock(mutex);
  if (!version) return "no cuBLASLt is loaded";
  Object& known = handles[device];
  const Status status = known ? kSuccess : lt.Create(&known);
  *handle = known;
  return status ? lt.GetStatusString(status) : nullptr;
}

}  // namespace
}  // namespace fp8k::cublaslt

using namespace fp8k::cublaslt;

fp8k_error fp8k_load_cublaslt(const char* path, int64_t* loaded_version) {
  const std::lock_guard<std::mutex> lock(mutex);
  const fp8k_error error = version ? nullptr : load(path);
  *loaded_version = version;
  return error;
}

fp8k_error fp8k_matmul(const fp8k_context* context, const fp8k_matmul_args* args,
                       int32_t* supported) {
  if (context->skip) return "a product cannot be skipped";
  if (fp8k_error error = fp8k_check_path(context->path, context->device)) return error;
  Object handle;
  if (fp8k_error error = handle_for(context->device, &handle)) return error;
  const Status status = multiply(handle, *args, context->stream);
  *supported = status != kNotSupported && status != kArchMismatch;
  return status && *supported ? lt.GetStatusString(status) : nullptr;
}
