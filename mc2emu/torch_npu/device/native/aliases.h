// Views NPU tensors as CPU tensors on the same memory, and the reverse. Nothing is copied.
#pragma once

#include "runtime.h"

namespace mc2emu {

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

// Return a CPU tensor on the memory of an NPU tensor. This is no access, and waits for nothing.
inline at::Tensor host_memory(const at::Tensor& x) {
  return tensor_on(block_of(x.storage()).host, x);
}

// The aliases for one call of a CPU kernel. If tensors share a storage, so do their aliases.
class Aliases {
 public:
  at::Tensor on_host(const at::Tensor& x) {
    for (auto& pair : tensors_)
      if (pair.npu.is_same(x)) return pair.host;
    return tensors_.emplace_back(Pair{x, host_memory(x)}).host;
  }

  // If the kernel has resized an alias, give its NPU tensor the new memory and shape.
  void carry_back() {
    for (auto& [npu, host] : tensors_) {
      if (const c10::Storage& own = npu.storage(); own.data() != host.storage().data()) {
        Order::Lock lock(order.mutex);
        const c10::DataPtr old = own.set_data_ptr(as_block(host.storage(), own.device()));
        block_of(own).history = static_cast<Block*>(old.get_context())->history;
        block_of(own).history->bytes = host.storage().nbytes();
        own.set_nbytes(host.storage().nbytes());
      }
      if (npu.sizes() != host.sizes() || npu.strides() != host.strides()) copy_layout(host, npu);
    }
  }

  at::Tensor on_device(const at::Tensor& result, c10::Device device) {
    for (auto& pair : tensors_)
      if (pair.host.is_same(result)) return pair.npu;
    if (result._is_zerotensor()) return on_device(result.clone(), device);
    for (auto& pair : tensors_)
      if (pair.host.is_alias_of(result)) return tensor_on(pair.npu.storage(), result);
    const bool is_alone = result.use_count() == 1 && result.storage().unique();
    c10::Storage storage(c10::Storage::use_byte_size_t(), result.storage().nbytes(),
                         as_block(result.storage(), device), device_memory, /*resizable=*/true);
    if (!is_alone) return tensors_.emplace_back(Pair{tensor_on(storage, result), result}).npu;
    // Nothing else has this tensor, so relabel it in place.
    result.unsafeGetTensorImpl()->_change_backend_component_keys(device);
    result.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
    return result;
  }

 private:
  struct Pair {
    at::Tensor npu, host;
  };

  c10::SmallVector<Pair, 4> tensors_;
};

}  // namespace mc2emu
