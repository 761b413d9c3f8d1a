// Which NPUs a process may use. Python has those rules, and the queues of communication.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>

namespace mc2emu {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr int kMostDevices = 127;

// Autograd starts a thread for each device.
inline c10::DeviceIndex device_count = 1;
inline thread_local c10::DeviceIndex current_index = 0;

inline c10::Device npu(c10::DeviceIndex index = -1) {
  TORCH_CHECK(index < device_count, "there is no NPU ", +index, "; see mc2emu exec --npus");
  return {kNpu, index < 0 ? current_index : index};
}

// Call one of the operators that Python implements for this library.
template <class Result, class... Arguments>
Result ask_python(const char* name, Arguments... arguments) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(name, "")
      .typed<Result(Arguments...)>()
      .redispatch(c10::DispatchKeySet(c10::DispatchKey::CPU), arguments...);
}

inline bool is_relaxed() { return ask_python<bool>("mc2emu::is_relaxed"); }

// The fused kernel that this thread is in. Its operators are launched under that name, and have
// neither time nor memory of their own.
inline thread_local const std::string* function_name = nullptr;

// Python has allowed the NPUs below this index.
inline std::atomic<int> admitted = 0;

inline c10::Device usable(c10::Device device) {
  if (device.index() >= admitted) {
    ask_python<void>("mc2emu::admit", int64_t(device.index()));
    admitted = device.index() + 1;
  }
  return device;
}

}  // namespace mc2emu
