// CPU tensors over the memory of CUDA tensors, for torch's CPU kernels to work on.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <vector>

#include "backend.h"

namespace simulated {

// `x` with each tensor in it, also in lists, replaced by `change(tensor)`.
template <class Change>
c10::IValue with_tensors(const c10::IValue& x, const Change& change) {
  if (x.isTensor()) return x.toTensor().defined() ? c10::IValue(change(x.toTensor())) : x;
  if (!x.isList()) return x;
  const c10::impl::GenericList list = x.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, with_tensors(list.get(i), change));
  return list;
}

// A tensor of type `key` that views `storage` as `like` views its own.
inline at::Tensor view_as(const at::Tensor& like, c10::Storage storage, c10::DispatchKey key) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides());
  view.unsafeGetTensorImpl()->set_storage_offset(like.storage_offset());
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

// From the first element of `x` to the end of its last.
inline size_t extent_of(const at::Tensor& x) {
  int64_t last = 0;
  for (int64_t i = 0; i < x.dim(); ++i) last += (x.size(i) - 1) * x.stride(i);
  return x.numel() ? (last + 1) * x.element_size() : 0;
}

inline char* address_of(const at::Tensor& x) {
  return static_cast<char*>(x.storage().data_ptr().get()) + x.storage_offset() * x.element_size();
}

// The aliases of one call. Equal tensors get equal ones, so that torch still sees overlaps.
class Aliases {
 public:
  struct Pair {
    at::Tensor device, host;
  };
  std::vector<Pair> pairs;

  // An alias holds only an address, as a CUDA graph does, unless it is to be an `owner`.
  at::Tensor of(const at::Tensor& x, bool owner = false) {
    if (!x.is_cuda()) return x;
    c10::Storage storage;
    for (const Pair& pair : pairs) {
      if (pair.device.is_same(x)) return pair.host;
      if (pair.device.is_alias_of(x)) storage = pair.host.storage();
    }
    if (!storage) {
      const auto let_go = [](void* held) { delete static_cast<c10::Storage*>(held); };
      c10::DataPtr data(x.storage().data_ptr().get(),
                        owner ? new c10::Storage(x.storage()) : nullptr, let_go, c10::kCPU);
      storage = c10::Storage(c10::Storage::use_byte_size_t(), x.storage().nbytes(), std::move(data),
                             c10::GetCPUAllocator(), true);
    }
    pairs.push_back({x, view_as(x, storage, c10::DispatchKey::CPU)});
    return pairs.back().host;
  }

  // The CUDA tensor that `x` is, or is a view of. It is undefined if `x` has memory of its own.
  at::Tensor original(const at::Tensor& x) const {
    for (const Pair& pair : pairs) {
      if (pair.host.is_same(x)) return pair.device;
    }
    for (const Pair& pair : pairs) {
      if (pair.host.is_alias_of(x))
        return view_as(x, pair.device.storage(), c10::DispatchKey::CUDA);
    }
    return {};
  }
};

}  // namespace simulated
