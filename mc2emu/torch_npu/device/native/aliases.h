// Views NPU tensors as CPU tensors on the same memory, and the reverse. Nothing is copied.
#pragma once

#include "runtime.h"

namespace mc2emu {

// Point at a storage's memory as if it were on another device, and keep that storage alive.
inline c10::DataPtr borrowed(const c10::Storage& owner, c10::Device device) {
  auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
  return {const_cast<void*>(owner.data()), new c10::Storage(owner), release, device};
}

inline c10::Storage relabelled(const c10::Storage& storage, c10::Device device) {
  auto* allocator = device.is_cpu() ? c10::GetAllocator(c10::kCPU) : device_memory;
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), borrowed(storage, device), allocator,
          /*resizable=*/true};
}

inline void copy_layout(const at::Tensor& from, const at::Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

// Return a tensor on `storage` with the dtype, shape and strides of `x`.
inline at::Tensor tensor_on(c10::Storage storage, const at::Tensor& x) {
  using Key = c10::DispatchKey;
  c10::DispatchKeySet keys(storage.device().is_cpu() ? Key::CPU : Key::PrivateUse1);
  at::Tensor other = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, x.dtype());
  copy_layout(x, other);
  if (x.is_conj()) other._set_conj(true);
  if (x.is_neg()) other._set_neg(true);
  return other;
}

// Relabel in place a CPU tensor that is the only owner of its memory. This saves making an alias.
inline const at::Tensor& adopted(const at::Tensor& x, c10::Device device) {
  auto* storage = x.storage().unsafeGetStorageImpl();
  storage->mutable_data_ptr().unsafe_set_device(device);
  storage->set_allocator(device_memory);
  x.unsafeGetTensorImpl()->_change_backend_component_keys(device);
  x.unsafeGetTensorImpl()->set_storage_keep_dtype(x.storage());
  return x;
}

// The aliases for one call of a CPU kernel. If tensors share a storage, so do their aliases.
class Aliases {
 public:
  at::Tensor on_host(const at::Tensor& x) {
    for (auto& pair : tensors_)
      if (pair.npu.is_same(x)) return pair.host;
    auto known = std::find_if(storages_.begin(), storages_.end(),
                              [&](auto& pair) { return pair.npu.is_alias_of(x.storage()); });
    if (known == storages_.end())
      known = &storages_.emplace_back(
          Pair<c10::Storage>{x.storage(), relabelled(x.storage(), c10::kCPU)});
    return tensors_.emplace_back(Pair<at::Tensor>{x, tensor_on(known->host, x)}).host;
  }

  // If the kernel has resized an alias, give its NPU tensor the new memory and shape.
  void carry_back() {
    for (auto& [npu, host] : storages_) {
      if (npu.data() == host.data()) continue;
      npu.set_data_ptr_noswap(borrowed(host, npu.device()));
      npu.set_nbytes(host.nbytes());
    }
    for (auto& [npu, host] : tensors_)
      if (npu.sizes() != host.sizes() || npu.strides() != host.strides()) copy_layout(host, npu);
  }

  at::Tensor on_device(const at::Tensor& result, c10::Device device) {
    for (auto& pair : tensors_)
      if (pair.host.is_same(result)) return pair.npu;
    if (result._is_zerotensor()) return on_device(result.clone(), device);
    for (auto& pair : storages_)
      if (pair.host.is_alias_of(result.storage())) return tensor_on(pair.npu, result);
    if (result.use_count() == 1 && result.storage().unique() && result.storage().resizable())
      return adopted(result, device);
    storages_.push_back({relabelled(result.storage(), device), result.storage()});
    return tensor_on(storages_.back().npu, result);
  }

 private:
  template <class T>
  struct Pair {
    T npu, host;
  };

  c10::SmallVector<Pair<c10::Storage>, 4> storages_;
  c10::SmallVector<Pair<at::Tensor>, 4> tensors_;
};

}  // namespace mc2emu
