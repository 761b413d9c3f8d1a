// The device's memory. Each NPU storage points at a CPU storage's bytes, and keeps their history.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <mutex>

#include "devices.h"
#include "history.h"

namespace mc2emu {

// What the blocks of one NPU add up to, each rounded up as torch_npu's allocator does.
struct Usage {
  static int64_t rounded(size_t size) { return (size + 511) / 512 * 512; }
  void note_peak() {
    for (auto* own : {&peak, &recent_peak})
      if (bytes > *own) *own = bytes.load();
  }

  std::atomic<int64_t> bytes, blocks, peak, recent_peak;  // the last since the timeline read it
};

inline Usage usages[kMostDevices];

// A storage on another's memory, as DLPack makes, has a block that shares the other's history.
struct Block {
  Block(c10::Storage storage, c10::Device device, bool may_alias)
      : host(std::move(storage)), usage(usages[npu(device.index()).index()]) {
    const std::lock_guard lock(mutex);
    if (const Block* owner = may_alias ? holding(host) : nullptr) {
      history = owner->history;
      offset = owner->offset + start_of(host) - start_of(owner->host);
    } else {
      (history = std::make_shared<History>())->bytes = host.nbytes();
      usage.bytes += bytes = Usage::rounded(host.nbytes());
    }
    ++usage.blocks;
    if (!function_name) usage.note_peak();
    place_ = all_.insert(all_.end(), this);
  }
  ~Block() {
    usage.bytes -= bytes, --usage.blocks;
    const std::lock_guard lock(mutex);
    all_.erase(place_);
  }
  static void release(void* block) { delete static_cast<Block*>(block); }

  static inline std::mutex mutex;  // for the list of all blocks
  c10::Storage host;
  Usage& usage;
  int64_t bytes = 0, offset = 0;  // what it adds to the usage, and where it begins in its history
  std::shared_ptr<History> history;

 private:
  static intptr_t start_of(const c10::Storage& x) { return reinterpret_cast<intptr_t>(x.data()); }
  static const Block* holding(const c10::Storage& part) {
    for (const Block* each : all_)
      if (const intptr_t at = start_of(part) - start_of(each->host);
          at >= 0 && at + part.nbytes() <= each->host.nbytes())
        return each;
    return nullptr;
  }

  static inline auto& all_ = *new std::list<const Block*>;
  std::list<const Block*>::iterator place_;
};

inline c10::DataPtr as_block(c10::Storage host, c10::Device device, bool may_alias = false) {
  void* data = host.mutable_data();
  return {data, new Block(std::move(host), device, may_alias), &Block::release, device};
}

inline c10::Storage host_storage(size_t size, c10::DataPtr data, bool grows = true) {
  return {c10::Storage::use_byte_size_t(), size, std::move(data), c10::GetCPUAllocator(), grows};
}

// Memory that we did not allocate, such as DLPack's, becomes a block at its first use.
inline Block& block_of(const c10::Storage& storage) {
  c10::DataPtr& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (data.get_deleter() != &Block::release) {
    const c10::Device device = data.device();
    data.unsafe_set_device(c10::kCPU);
    data = as_block(host_storage(storage.nbytes(), std::move(data), storage.resizable()), device,
                    /*may_alias=*/true);
  }
  return *static_cast<Block*>(data.get_context());
}

inline void copy_bytes(void* to, const void* from, size_t count) {
  if (count) std::memcpy(to, from, count);
}

struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    const c10::Device device = usable(npu());
    return as_block(host_storage(size, c10::GetCPUAllocator()->allocate(size)), device);
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    copy_bytes(to, from, count);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const Usage& usage = usages[npu(index).index()];
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* each : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes})
      (*each)[0].current = usage.bytes, (*each)[0].peak = usage.peak;
    stats.allocation[0].current = stats.active[0].current = usage.blocks;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex index) override {
    Usage& usage = usages[npu(index).index()];
    usage.peak = usage.bytes.load();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const auto capacity = ask_python<int64_t>("mc2emu::capacity");
    return {std::max<int64_t>(capacity - usages[npu(index).index()].bytes, 0), capacity};
  }
};

// It is never destroyed, as tensors may outlive the library's other objects.
inline auto* const device_memory = new DeviceMemory;

}  // namespace mc2emu
