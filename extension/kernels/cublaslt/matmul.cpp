// The FP8 GEMM on tensor cores, through a cuBLASLt that is loaded at run time.
#include <dlfcn.h>
#include <fp8kernels.h>

#include <array>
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
  bool complete = true;
#define FP8K_FIND(Result, name, parameters) \
  complete &= bool(lt.name = reinterpret_cast<decltype(lt.name)>(dlsym(file, "cublasLt" #name)));
  FP8K_CUBLASLT_FUNCTIONS(FP8K_FIND)
  if (!complete || lt.GetVersion() < kFirstWithFp8) {
    dlclose(file);
    return "it is not a cuBLASLt of CUDA 11.8 or newer";
  }
  version = lt.GetVersion();
  return nullptr;
}

// Owns a cuBLASLt descriptor.
class Descriptor {
 public:
  explicit Descriptor(Status (*destroy)(Object)) : destroy_(destroy) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() {
    if (object) destroy_(object);
  }
  Object object = nullptr;

 private:
  Status (*destroy_)(Object);
};

#define FP8K_TRY(call) \
  if (const Status status = (call)) return status

// The descriptors and the algorithm for one shape.
//
// cuBLAS is column-major, and so sees every matrix transposed. It is asked for
// transpose(out) = b * transpose(a), which is the "TN" form that its FP8 kernels need. So its A is
// args.b, and its B is args.a.
class Plan {
 public:
  Status prepare(Object handle, const fp8k_matmul_args& args) {
    FP8K_TRY(describe(args));
    FP8K_TRY(set_pointers(args));  // the heuristic looks at which pointers are set
    const auto lay_out = [&](Descriptor& layout, const fp8k_operand& operand) {
      const Type type = operand.format == FP8K_E4M3 ? kE4M3 : kE5M2;
      return lt.MatrixLayoutCreate(&layout.object, type, args.k, operand.rows, args.k);
    };
    FP8K_TRY(lay_out(a_, args.b));
    FP8K_TRY(lay_out(b_, args.a));
    const Type out_types[] = {kFloat32, kFloat16, kBFloat16};  // for each fp8k_dtype
    FP8K_TRY(lt.MatrixLayoutCreate(&d_.object, out_types[args.dtype], args.b.rows, args.a.rows,
                                   args.b.rows));
    Descriptor preference(lt.MatmulPreferenceDestroy);
    const uint64_t bytes = args.workspace_bytes;
    FP8K_TRY(lt.MatmulPreferenceCreate(&preference.object));
    FP8K_TRY(
        lt.MatmulPreferenceSetAttribute(preference.object, kMaxWorkspace, &bytes, sizeof bytes));
    return lt.MatmulAlgoGetHeuristic(handle, operation_.object, a_.object, b_.object, d_.object,
                                     d_.object, preference.object, 1, &best_, &found_);
  }

  Status run(Object handle, const fp8k_matmul_args& args, void* stream) {
    if (!found_) return kNotSupported;
    FP8K_TRY(set_pointers(args));
    const float alpha = 1, beta = 0;
    return lt.Matmul(handle, operation_.object, &alpha, args.b.data, a_.object, args.a.data,
                     b_.object, &beta, args.out, d_.object, args.out, d_.object, best_.algorithm,
                     args.workspace, args.workspace_bytes, stream);
  }

 private:
  template <class T>
  Status set(Attribute attribute, T value) {
    return lt.MatmulDescSetAttribute(operation_.object, attribute, &value, sizeof value);
  }

  Status describe(const fp8k_matmul_args& args) {
    FP8K_TRY(lt.MatmulDescCreate(&operation_.object, kComputeFloat32, kFloat32));
    FP8K_TRY(set(kTransposeA, kTranspose));
    if (args.a.scaling != FP8K_PER_TENSOR || args.b.scaling != FP8K_PER_TENSOR) {
      if (version < kFirstWithScaleModes) return kNotSupported;
      FP8K_TRY(set(kScaleModeA, kScaleModes[args.b.scaling]));
      FP8K_TRY(set(kScaleModeB, kScaleModes[args.a.scaling]));
    }
    if (args.bias) FP8K_TRY(set(kEpilogue, kBiasEpilogue));
    // Block scales are applied as sums leave the short accumulator, so those cannot stay there.
    return set(kFastAccumulation,
               int8_t(args.fast_accumulation && args.a.scaling < FP8K_PER_1X128));
  }

  Status set_pointers(const fp8k_matmul_args& args) {
    if (args.b.scale_inv) FP8K_TRY(set(kScalePointerA, args.b.scale_inv));
    if (args.a.scale_inv) FP8K_TRY(set(kScalePointerB, args.a.scale_inv));
    return args.bias ? set(kBiasPointer, args.bias) : kSuccess;
  }

  Descriptor operation_{lt.MatmulDescDestroy};
  Descriptor a_{lt.MatrixLayoutDestroy}, b_{lt.MatrixLayoutDestroy}, d_{lt.MatrixLayoutDestroy};
  Heuristic best_ = {};
  int found_ = 0;
};

// All that a plan depends on.
using PlanKey = std::array<int64_t, 14>;

PlanKey plan_key(int device, const fp8k_matmul_args& args) {
  const fp8k_operand &a = args.a, &b = args.b;
  return {
      device,    args.k,      args.dtype, args.fast_accumulation, !args.bias, args.workspace_bytes,
      a.rows,    a.format,    a.scaling,  !a.scale_inv,           b.rows,     b.format,
      b.scaling, !b.scale_inv};
}

bool lacks_kernel(Status status) { return status == kNotSupported || status == kArchMismatch; }

// Runs the GEMM with a cached plan. A call writes its pointers into the plan, so each thread has
// its own cache, which is emptied at a limit: batches of ever new sizes would fill the memory.
Status run_gemm(Object handle, const fp8k_context& context, const fp8k_matmul_args& args) {
  constexpr size_t kMaxPlans = 4096;
  thread_local std::map<PlanKey, Plan> plans;
  if (plans.size() > kMaxPlans) plans.clear();
  const auto [entry, is_new] = plans.try_emplace(plan_key(context.device, args));
  const Status status = is_new ? entry->second.prepare(handle, args) : kSuccess;
  if (status && !lacks_kernel(status)) plans.erase(entry);
  return status ? status : entry->second.run(handle, args, context.stream);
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
  if (context->skip) return "a GEMM cannot be skipped";
  if (fp8k_error error = fp8k_check_path(context->path, context->device)) return error;
  Object handle;
  if (fp8k_error error = handle_for(context->device, &handle)) return error;
  const Status status = run_gemm(handle, *context, *args);
  *supported = !lacks_kernel(status);
  return status && *supported ? lt.GetStatusString(status) : nullptr;
}
