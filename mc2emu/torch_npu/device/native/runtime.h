// What torch needs of a device besides its operators and streams: pinned memory and generators.
#pragma once

#include <ATen/ATen.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <array>
#include <cstring>
#include <mutex>
#include <unordered_set>

#include "dry.h"
#include "launch.h"

namespace mc2emu {

// Ordinary host memory, but torch asks which blocks are pinned.
struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override;
  void copy_data(void* to, const void* from, size_t count) const override {
    copy_bytes(to, from, count);
  }
  std::mutex mutex;
  std::unordered_set<const void*> blocks;
};

inline auto* const pinned_memory = new PinnedMemory;

inline c10::DataPtr PinnedMemory::allocate(size_t size) {
  auto release = [](void* data) {
    std::lock_guard lock(pinned_memory->mutex);
    pinned_memory->blocks.erase(data);
    c10::free_cpu(data);
  };
  void* data = c10::alloc_cpu(std::max<size_t>(size, 1));
  std::lock_guard lock(mutex);
  blocks.insert(data);
  return {data, data, release, c10::kCPU};
}

// A seed and an offset, as DTensor and checkpointing expect of an accelerator.
struct Generator final : c10::GeneratorImpl {
  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl(npu(index), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}
  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state[0];
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "the state of an NPU's generator has 16 bytes");
    std::memcpy(state.data(), bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state.data(), sizeof state);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* other = new Generator(device().index());
    other->state = state;
    return other;
  }

  std::array<uint64_t, 2> state{c10::default_rng_seed_val, 0};
};

// Return a CPU generator for one operator. The first draw after seeding equals the CPU's.
inline at::Generator next_draw(at::Generator source) {
  std::lock_guard lock(source.mutex());
  uint64_t offset = source.get_offset(), mixed = offset * 0x9e3779b97f4a7c15;
  source.set_offset(offset + 4);
  // The CPU's generator reads only the lower half of its seed.
  return at::detail::createCPUGenerator(source.current_seed() ^ mixed >> 32);
}

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  static std::array<at::Generator, kMostDevices> generators;
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  auto& own = generators[npu(index).index()];
  if (!own.defined()) own = at::make_generator<Generator>(index);
  return own;
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  // Autograd asks this of each device, on the thread that starts a backward pass.
  bool hasPrimaryContext(c10::DeviceIndex index) const override {
    if (!index && admitted && checks_races) current_site(/*starts_backward=*/true);
    return true;
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(index);
  }
  at::Device getDeviceFromPtr(void*) const override { return npu(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(pinned_memory->mutex);
    return pinned_memory->blocks.contains(data);
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    settle(storage);
    const c10::DeviceGuard guard(storage.device());
    c10::DataPtr data = device_memory->allocate(size);
    const size_t kept = std::min(size, storage.nbytes());
    if (!is_dry || kept < kLazyBytes) copy_bytes(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

}  // namespace mc2emu
