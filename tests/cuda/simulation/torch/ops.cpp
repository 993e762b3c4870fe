// torch's own ops on the simulated GPU: each runs its CPU kernel on aliases of its tensors.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <set>
#include <string>

#include "aliases.h"
#include "registered_ops.h"
#include "release.h"

namespace simulated {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;
using Names = std::set<std::string>;

// Their CPU kernels touch no element, and serve any device.
const Names kMetadataOps = {"aten::as_strided",      "aten::view",   "aten::_reshape_alias",
                            "aten::view_as_real",    "aten::unfold", "aten::is_set_to",
                            "aten::view_as_complex", "aten::set_",   "aten::resize_"};
// The host must know their results' sizes. Ops that return a number wait too.
const Names kWaitingOps = {"aten::nonzero",    "aten::masked_select",     "aten::bincount",
                           "aten::_unique",    "aten::_unique2",          "aten::repeat_interleave",
                           "aten::unique_dim", "aten::unique_consecutive"};
// They take indices from the CPU.
const Names kIndexingOps = {"aten::index", "aten::_index_put_impl_"};
// A GPU sums 16-bit products in float32, and the CPU of an old release does not.
const Names kGemms = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"};

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

bool is_narrow(const Tensor& x) {
  return x.scalar_type() == at::kHalf || x.scalar_type() == at::kBFloat16;
}

template <class Visit>
void each_tensor(const IValue& x, const Visit& visit) {
  with_tensors(x, [&](const Tensor& tensor) { return visit(tensor), tensor; });
}

// Keeps autograd and autocast out of what a CPU kernel calls.
struct BelowAutograd {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

// Runs the op in float32 on 16-bit tensors, and rounds what it gives.
void call_widened(const OperatorHandle& op, Stack& stack) {
  std::vector<std::pair<Tensor, Tensor>> written;
  at::ScalarType dtype = at::kFloat;
  for (size_t i = 0; i < stack.size(); ++i) {
    stack[i] = with_tensors(stack[i], [&](const Tensor& x) {
      if (!is_narrow(x)) return x;
      dtype = x.scalar_type();
      const Tensor wide = x.to(at::kFloat);
      if (is_written(op.schema().arguments()[i])) written.emplace_back(x, wide);
      return wide;
    });
  }
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
  for (const auto& [narrow, wide] : written) narrow.resize_(wide.sizes()).copy_(wide);
  for (IValue& result : stack) {
    result = with_tensors(result, [&](const Tensor& x) {
      for (const auto& [narrow, wide] : written) {
        if (wide.is_same(x)) return narrow;
      }
      return x.scalar_type() == at::kFloat ? x.to(dtype) : x;
    });
  }
}

// Each device has a generator, which torch.cuda.default_generators also holds.
auto& generators = *new std::map<int, at::Generator>;

// It takes the generator's address, since PyTorch 1.11 cannot pass one from Python to an op.
void set_generator(int64_t device, int64_t address) {
  using Pointer = c10::intrusive_ptr<c10::GeneratorImpl>;
  generators[device] = at::Generator(
      Pointer::unsafe_reclaim_from_nonowning(reinterpret_cast<c10::GeneratorImpl*>(address)));
}

// While it lives, the CPU's generator and the current device's have each other's state.
class DeviceGenerator {
 public:
  explicit DeviceGenerator(const OperatorHandle& op) {
    const auto& arguments = op.schema().arguments();
    const auto is_it = [](const c10::Argument& one) { return one.name() == "generator"; };
    draws_ = std::any_of(arguments.begin(), arguments.end(), is_it) ||
             op.schema().name() == "aten::native_dropout";
    swap();
  }
  ~DeviceGenerator() { swap(); }

 private:
  void swap() const {
    if (!draws_) return;
    at::Generator host = at::detail::getDefaultCPUGenerator(),
                  own = generators.at(current_device());
    const Tensor state = host.get_state();
    host.set_state(own.get_state());
    own.set_state(state);
  }

  bool draws_;
};

// `stack` holds the op's arguments alone, on the CPU, and then its results.
void call_on_cpu(const OperatorHandle& op, Stack& stack) {
  const BelowAutograd plain;
  const DeviceGenerator generator(op);
  std::set<at::ScalarType> dtypes;
  for (const IValue& x : stack)
    each_tensor(x, [&](const Tensor& t) { dtypes.insert(t.scalar_type()); });
  const bool has_narrow = dtypes.count(at::kHalf) || dtypes.count(at::kBFloat16);
  if (has_narrow && dtypes.size() == 1 && kGemms.count(op.schema().name())) {
    return call_widened(op, stack);
  }
  const Stack arguments = has_narrow ? stack : Stack();
  try {
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
  } catch (const c10::Error& error) {
    if (!has_narrow || error.msg().find("not implemented for") == std::string::npos) throw;
    call_widened(op, stack = arguments);
  }
}

// The one CUDA device of an op's arguments. Beside it, only a scalar may come from the CPU.
c10::Device device_of(const OperatorHandle& op, const Stack& arguments) {
  c10::optional<c10::Device> device;
  bool has_cpu = false;
  const auto refuse = [&](c10::Device other) {
    TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two ",
                "devices, ", *device, " and ", other, "! (in ", op.schema().name(), ")");
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool is_index = arguments[i].isList() && kIndexingOps.count(op.schema().name());
    if (arguments[i].isDevice() && !device) device = arguments[i].toDevice();
    each_tensor(arguments[i], [&](const Tensor& x) {
      if (!x.is_cuda()) {
        has_cpu |= !is_index && (x.dim() || is_written(op.schema().arguments()[i]));
      } else if (device && *device != x.device()) {
        refuse(x.device());
      } else {
        device = x.device();
      }
    });
  }
  if (has_cpu) refuse(c10::kCPU);
  return device->has_index() ? *device : c10::Device(c10::kCUDA, current_device());
}

bool waits(const OperatorHandle& op, const Stack& arguments) {
  const auto& results = op.schema().returns();
  bool found = kWaitingOps.count(op.schema().name()) ||
               (results.size() == 1 && (results[0].type()->kind() == c10::TypeKind::BoolType ||
                                        results[0].type()->kind() == c10::TypeKind::NumberType));
  if (kIndexingOps.count(op.schema().name())) {
    each_tensor(arguments[1], [&](const Tensor& index) {
      found |= !index.is_cuda() || index.scalar_type() == at::kBool;
    });
  }
  return found;
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(),
                                           c10::DispatchKeySet(DispatchKey::CUDA), dtype);
}

struct Use {
  const void* address;
  size_t bytes;
  bool writes;
};

void declare(Stream stream, const OperatorHandle& op, const std::vector<Use>& uses, bool peer) {
  const Operation operation(stream, op.schema().name().c_str());
  for (const Use& use : uses) operation.access(use.address, use.bytes, use.writes, peer);
}

// Runs an op whose `stack` holds its arguments alone on `stream`, and adds it to a capture.
void run(const OperatorHandle& op, Stack& stack, Stream stream, bool peer = false) {
  Aliases aliases;
  std::vector<Use> uses;
  for (size_t i = 0; i < stack.size(); ++i) {
    const bool writes = is_written(op.schema().arguments()[i]);
    if (stack[i].isDevice()) stack[i] = c10::Device(c10::kCPU);
    stack[i] = with_tensors(stack[i], [&](const Tensor& x) {
      if (x.is_cuda()) uses.push_back({address_of(x), extent_of(x), writes});
      // A kernel gets a scalar from the CPU as a parameter, which a graph keeps.
      return !x.is_cuda() && !x.dim() && !writes && capture_of(stream) &&
                     !is_pinned(x.data_ptr()) && !x.unsafeGetTensorImpl()->is_wrapped_number()
                 ? x.clone()
                 : aliases.of(x);
    });
  }
  declare(stream, op, uses, peer);
  const Stack arguments = capture_of(stream) ? stack : Stack();
  call_on_cpu(op, stack);

  // New results move to the device, and so do outputs that the kernel has resized.
  std::vector<Use> outputs;
  const auto copy_to = [&](const Tensor& device, const Tensor& host) {
    outputs.push_back({address_of(device), extent_of(host), true});
    declare(stream, op, {outputs.back()}, peer);
    std::memmove(address_of(device), address_of(host), extent_of(host));
    return device;
  };
  for (const auto& [device, host] : aliases.pairs) {
    if (device.sizes() == host.sizes() && device.strides() == host.strides()) continue;
    const BelowAutograd plain;
    device.resize_(int64_t(extent_of(host) / host.element_size()));
    device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides());
    copy_to(device, host);
    host.unsafeGetTensorImpl()->set_storage_keep_dtype(Aliases().of(device).storage());
  }
  std::vector<Tensor> fresh;  // for each tensor among the results: an alias, if it is new
  for (IValue& result : stack) {
    result = with_tensors(result, [&](const Tensor& x) {
      fresh.emplace_back();
      if (Tensor known = aliases.original(x); known.defined()) return known;
      if (peer) return x;  // the target of a copy to the host
      const Tensor device = copy_to(empty_strided(x.sizes(), x.strides(), x.scalar_type()), x);
      if (capture_of(stream)) fresh.back() = Aliases().of(device);
      return device;
    });
  }

  if (!capture_of(stream)) return void(++counters.torch_ops);
  uses.insert(uses.end(), outputs.begin(), outputs.end());
  add_node(stream, [=](Stream on) {
    ++counters.torch_ops;
    declare(on, op, uses, peer);
    const c10::InferenceMode any_tensor;
    Stack results = arguments;
    call_on_cpu(op, results);
    auto target = fresh.begin();
    for (const IValue& result : results) {
      each_tensor(result, [&](const Tensor& x) {
        if (target->defined()) std::memcpy(address_of(*target), address_of(x), extent_of(x));
        ++target;
      });
    }
  });
}

// Gives `work` a stack of the op's arguments alone.
template <void (*work)(const OperatorHandle&, Stack&)>
void boxed(const OperatorHandle& op, Stack* stack) {
  Stack own = torch::jit::pop(*stack, op.schema().arguments().size());
  work(op, own);
  stack->insert(stack->end(), own.begin(), own.end());
}

void any_op(const OperatorHandle& op, Stack& stack) {
  const c10::DeviceGuard guard(device_of(op, stack));
  const Stream stream = Stream::current(current_device());
  const bool is_waiting = waits(op, stack);
  if (is_waiting) refuse_in_capture(op.schema().name().c_str());
  run(op, stack, stream);
  if (is_waiting) synchronize(stream, op.schema().name().c_str());
}

void metadata_op(const OperatorHandle& op, Stack& stack) {
  const c10::DeviceGuard guard(stack[0].toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
}

// As in torch, a copy between two GPUs runs on the source's stream, and the target's waits.
void copy(const OperatorHandle& op, Stack& stack) {
  const Tensor target = stack[0].toTensor(), source = stack[1].toTensor();
  if (target.is_meta() || source.is_meta()) return call_on_cpu(op, stack);
  const auto stream_for = [](const Tensor& x) { return Stream::current(x.get_device()); };
  if (target.is_cuda() && source.is_cuda()) {
    const Stream from = stream_for(source), to = stream_for(target);
    if (from.index != to.index) wait_event(from, record_event(to));
    run(op, stack, from, true);
    if (from.index != to.index) wait_event(to, record_event(from));
    return;
  }
  const Tensor& host = target.is_cuda() ? source : target;
  const Stream stream = stream_for(target.is_cuda() ? target : source);
  const char* cause = target.is_cuda() ? "a copy from the host" : "a copy to the host";
  const bool is_waiting = host.numel() && !stack[2].toBool();
  if (is_waiting || (host.numel() && !is_pinned(address_of(host)))) refuse_in_capture(cause);
  run(op, stack, stream, true);
  if (is_waiting) synchronize(stream, cause);
}

template <class T>
using Maybe = c10::optional<T>;

Tensor empty_op(at::IntArrayRef sizes, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
                Maybe<c10::Device> device, Maybe<bool>, Maybe<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, device_allocator(),
                                   c10::DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided_op(at::IntArrayRef sizes, at::IntArrayRef strides, Maybe<at::ScalarType> dtype,
                        Maybe<at::Layout>, Maybe<c10::Device> device, Maybe<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return empty_strided(sizes, strides, c10::dtype_or_default(dtype));
}

void record_stream_op(Tensor& x, c10::Stream stream) {
  record_stream(x.storage().data_ptr().get(), stream_of(stream));
}

#if TORCH_RELEASE < 205  // later releases ask the hooks
bool is_pinned_op(const Tensor& x, Maybe<c10::Device>) { return is_pinned(address_of(x)); }

Tensor pin_memory_op(const Tensor& x, Maybe<c10::Device>) {
  c10::Allocator* allocator = at::detail::getCUDAHooks().getPinnedMemoryAllocator();
  const c10::DispatchKeySet keys(DispatchKey::CPU);
  return Tensor(at::detail::empty_generic(x.sizes(), allocator, keys, x.scalar_type(), {}))
      .copy_(x);
}
#endif

// For UntypedStorage.resize_, which a CPU build refuses. FSDP frees gathered weights with it.
void resize_storage(const Tensor& x, int64_t bytes) {
  const c10::DeviceGuard guard(x.device());
  c10::DataPtr data = device_allocator()->allocate(bytes);
  if (const size_t kept = std::min<size_t>(bytes, x.storage().nbytes())) {
    const Operation operation(Stream::current(current_device()), "UntypedStorage.resize_");
    operation.access(x.storage().data_ptr().get(), kept, false);
    operation.access(data.get(), kept, true);
    std::memcpy(data.get(), x.storage().data_ptr().get(), kept);
  }
  x.storage().unsafeGetStorageImpl()->set_data_ptr_noswap(std::move(data));
  x.storage().unsafeGetStorageImpl()->set_nbytes(bytes);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  using torch::CppFunction;
  m.impl("empty.memory_format", empty_op);
  m.impl("empty_strided", empty_strided_op);
  m.impl("record_stream", record_stream_op);
#if TORCH_RELEASE < 205
  m.impl("is_pinned", is_pinned_op);
  m.impl("_pin_memory", pin_memory_op);
#endif
  m.impl("copy_", CppFunction::makeFromBoxedFunction<boxed<copy>>());
  for (const OperatorHandle& op : ops_in("aten")) {
    if (!op.hasKernelForDispatchKey(DispatchKey::CPU)) continue;
    if (op.hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    m.impl(c10::toString(op.operator_name()).c_str(),
           kMetadataOps.count(op.schema().name())
               ? CppFunction::makeFromBoxedFunction<boxed<metadata_op>>()
               : CppFunction::makeFromBoxedFunction<boxed<any_op>>());
  }
}

TORCH_LIBRARY(simulated, m) {
  m.def("resize_storage", resize_storage);
  m.def("set_generator", set_generator);
}

}  // namespace simulated
