// What the process group needs of the device: to put its calls on a queue, and to wait for them.
#pragma once

#include <c10/util/ScopeExit.h>

#include "launch.h"

namespace mc2emu {

inline int64_t new_queue(std::string name, c10::Device device) {
  Order::Lock lock(order.mutex);
  return order.add(npu(device.index()).index(), std::move(name), true).slot;
}

// Return the new entry's clock, and its span of the marked range.
inline std::tuple<std::vector<int64_t>, int64_t> enqueue(std::string name, c10::Device device,
                                                         int64_t queue, bool overtakes,
                                                         at::TensorList reads,
                                                         at::TensorList writes) {
  Launch launch(name);
  for (const at::Tensor& x : reads) launch.uses(x, Signature::kRead);
  for (const at::Tensor& x : writes) launch.uses(x, Signature::kWritten);
  launch.start(device, queue, overtakes);
  Order::Lock lock(order.mutex);
  return {order.streams[queue].clock, timeline.span};
}

// Order an entry before the host, or before the current stream once it has really finished.
inline void wait_for(c10::Device device, int64_t queue, c10::IntArrayRef clock, bool on_host) {
  if (on_host) return order.wait_on_host(clock);
  order.wait(current_stream(device), clock);
  order.reach({queue, clock.at(queue)}, clock[0]);
}

// (Device device, int queue, int[] clock, Tensor[] outputs) -> Future(Tensor[])
// As on the device, the future is complete at once and holds an event. So its callbacks run on the
// caller's thread, and the collectives that they start are in the same order on all ranks.
inline void future_of(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  auto arguments = torch::jit::pop(*stack, 4);
  const int64_t queue = arguments[1].toInt();
  Event event{Clock(arguments[2].toIntVector())};
  event.entry = {queue, event.clock.of(queue)};
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                         std::vector{arguments[0].toDevice()});
  // The future records an event for each device that its value's storages are on.
  const at::Tensor witness = at::empty({0}, arguments[0].toDevice());
  event_to_record = &event;
  auto restore = c10::make_scope_exit([] { event_to_record = nullptr; });
  future->markCompleted(arguments[3], std::vector{witness.storage().getWeakStorageImpl()});
  stack->emplace_back(std::move(future));
}

}  // namespace mc2emu
