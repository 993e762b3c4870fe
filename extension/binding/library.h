// Registers a function as an op of torch.ops.fp8ext.
#pragma once

#include <torch/library.h>

namespace fp8ext {

// Defines the op of `schema`, with `function` as its kernel for CPU and CUDA tensors.
template <class Function>
void define(torch::Library& m, const std::string& schema, Function* function) {
  m.def(schema.c_str());
  const std::string name = schema.substr(0, schema.find('('));
  for (const c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    m.impl(name.c_str(), torch::dispatch(key, function));
  }
}

// Skips torch's autograd fallback, which scans every argument. The op's callers make the gradients.
inline void skip_autograd(torch::Library& m, const char* name) {
  m.impl(name, torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

inline void refuse_batch(const c10::OperatorHandle&, torch::jit::Stack*) {
  TORCH_CHECK(false,
              "fp8ext cannot batch quantize, or a backward pass alone. Loop instead, or put the "
              "forward pass under torch.func.vmap too, as jacrev does.");
}

// Gives a clear error under vmap, for an op that torch cannot loop over by itself.
inline void refuse_vmap(torch::Library& m, const char* name) {
  for (const auto key : {c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched}) {
    m.impl(name, torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<refuse_batch>()));
  }
}

}  // namespace fp8ext
