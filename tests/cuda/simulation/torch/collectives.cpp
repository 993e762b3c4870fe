// torch.distributed on the simulated GPU: gloo carries each collective, on aliases of its tensors.
// PyTorch 1.11 has no ops for collectives. There gloo's own code for CUDA tensors runs.
#include <torch/library.h>

#include "aliases.h"
#include "registered_ops.h"

#if __has_include(<torch/csrc/distributed/c10d/reducer_timer.hpp>)
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#else  // the header that declares these includes one that was not installed
namespace c10d {
struct Timer {
  virtual ~Timer() = 0;
};
C10_DECLARE_TYPED_REGISTRY(TimerRegistry, c10::DeviceType, Timer, std::unique_ptr, c10::Device);
}  // namespace c10d
#endif

namespace simulated {
namespace {

// A collective takes its tensors in the order of the current stream, and writes to its first.
void collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  Aliases aliases;
  const size_t first = stack->size() - op.schema().arguments().size();
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = with_tensors((*stack)[i], [&](const at::Tensor& x) {
      if (!x.is_cuda()) return x;
      const Stream stream = Stream::current(x.get_device());
      if (capture_of(stream)) fail("a collective cannot be captured");
      const bool writes = i == first && op.schema().name() != "c10d::send";
      Operation(stream, op.schema().name().c_str()).access(address_of(x), extent_of(x), writes);
      return aliases.of(x, true);
    });
  }
  // The keys still say CUDA, so torch picks the group's back end for CUDA.
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & below, stack);
  const auto restore = [&](const at::Tensor& x) {
    const at::Tensor known = aliases.original(x);
    return known.defined() ? known : x;
  };
  for (size_t i = first; i < stack->size(); ++i) (*stack)[i] = with_tensors((*stack)[i], restore);
}

}  // namespace

TORCH_LIBRARY_IMPL(c10d, BackendSelect, m) {
  for (const c10::OperatorHandle& op : ops_in("c10d")) {
    m.impl(c10::toString(op.operator_name()).c_str(),
           torch::CppFunction::makeFromBoxedFunction<collective>());
  }
  // DDP insists on a timer.
  c10d::TimerRegistry()->Register(c10::kCUDA, [](c10::Device device) {
    return c10d::TimerRegistry()->Create(c10::kCPU, device);
  });
}

}  // namespace simulated
