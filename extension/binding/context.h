// Turns a torch device into the context of a kernel call: path, threads, device and stream.
#pragma once

#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>
#include <fp8kernels.h>

#include <atomic>

#if FP8EXT_WITH_CUDA
#include <c10/cuda/CUDAStream.h>
#endif

namespace fp8ext {

constexpr int kNotForced = -1;

inline std::atomic<int>& forced_path(bool cuda) {
  static std::atomic<int> paths[2] = {{kNotForced}, {kNotForced}};
  return paths[cuda];
}

// Returns the forced path, else the fastest that runs on `device`, which must be current.
inline fp8k_path path_for(c10::Device device) {
  const int forced = forced_path(device.is_cuda());
  if (forced != kNotForced) return fp8k_path(forced);
  const int slowest = device.is_cuda() ? FP8K_CUDA_INTEGER : FP8K_CPU_PORTABLE;
  int path = device.is_cuda() ? FP8K_CUDA_HARDWARE : FP8K_CPU_NEON;
  while (path > slowest && fp8k_check_path(fp8k_path(path), device.index())) --path;
  return fp8k_path(path);
}

// Runs a kernel's task on torch's threads, so that torch.set_num_threads() governs it too.
inline void parallel_for(int64_t count, fp8k_task task, const void* data) {
  at::parallel_for(0, count, 1, [=](int64_t begin, int64_t end) { task(data, begin, end); });
}

// Keeps `device` current while it lives.
class Context {
 public:
  explicit Context(c10::Device device, const uint32_t* skip = nullptr)
      : guard_(device), context_{path_for(device), parallel_for, device.index(), nullptr, skip} {
    if (!device.is_cuda()) return;
#if FP8EXT_WITH_CUDA
    context_.stream = c10::cuda::getCurrentCUDAStream(device.index()).stream();
#else
    TORCH_CHECK(false, "fp8ext was built without CUDA, but the tensor is on ", device,
                ". Load or build an fp8ext that has CUDA, or move the tensor to the CPU.");
#endif
  }

  // Calls a function of fp8kernels.h, and throws its error.
  template <class Kernel, class... Args>
  void call(Kernel kernel, Args... args) const {
    const fp8k_error error = kernel(&context_, args...);
    TORCH_CHECK(!error, "fp8ext on ", guard_.current_device(), ": ", error);
  }

 private:
  c10::DeviceGuard guard_;
  fp8k_context context_;
};

}  // namespace fp8ext
