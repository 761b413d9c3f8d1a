// The order of the device's work, as a vector clock for each stream, each event and the host.
//
// An operator has finished when it returns, so on its stream the order is only recorded. A queue is
// a stream of communication, which Python runs in the background and may not have finished.
//
// Slot 0 of every clock is the predicted time, in nanoseconds, so whatever orders work also delays
// it. The end of a queue's entry is known only once that has really finished.
#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "devices.h"

namespace mc2emu {

// For each stream's slot, how many of its entries come before.
struct Clock : std::vector<int64_t> {
  Clock(c10::IntArrayRef numbers = {0}) : vector(numbers.begin(), numbers.end()) {}
  int64_t& ns() { return front(); }
  int64_t of(size_t slot) const { return slot < size() ? (*this)[slot] : 0; }
  void join(c10::IntArrayRef other) {
    resize(std::max(size(), other.size()));
    for (size_t slot = 0; slot < other.size(); ++slot) at(slot) = std::max(at(slot), other[slot]);
  }
};

// An entry of a queue.
struct Position {
  int64_t slot, time;
};

struct Stream {
  int64_t time() const { return clock.of(slot); }

  size_t slot;
  c10::DeviceIndex device;
  std::string name;
  bool is_queue;
  Clock clock;
  int64_t finished = 0;  // of a queue: the time that the host has really waited for
};

struct Event {
  Clock clock;
  std::optional<Position> entry;  // if it marks one of a queue
};

// As in torch_npu, a program's streams come from a pool. Futures' callbacks have another.
constexpr int kPoolSize = 32;

struct Order {
  using Lock = std::lock_guard<std::mutex>;

  // These three need the lock. Whatever the host has waited for comes before any new entry.
  Stream& add(c10::DeviceIndex device, std::string name, bool is_queue) {
    Stream& made = streams.emplace_back(streams.size(), device, std::move(name), is_queue);
    made.clock.resize(made.slot + 1);
    return made;
  }
  Stream& at(size_t slot) {
    streams.at(slot).clock.join(host);
    return streams[slot];
  }
  Stream& of(c10::Stream stream) {
    auto [found, is_new] = slots.try_emplace({stream.device_index(), stream.id()}, streams.size());
    if (is_new) {
      std::string name = stream.id() > kPoolSize ? "the stream of a future's callback"
                         : stream.id()           ? c10::str("stream ", stream.id())
                                                 : "the default stream";
      add(stream.device_index(), name + c10::str(" of ", stream.device()), false);
    }
    return at(found->second);
  }

  // Block until a queue has really got this far, and return the predicted time of that. This raises
  // the error of an entry that failed.
  int64_t finish(Position entry) {
    const auto ns = ask_python<int64_t>("mc2emu::finish", entry.slot, entry.time);
    reach(entry, ns);
    return ns;
  }
  void reach(Position entry, int64_t ns) {
    Lock lock(mutex);
    Stream& queue = streams.at(entry.slot);
    queue.finished = std::max(queue.finished, entry.time);
    queue.clock.join(ns);
  }

  void wait(c10::Stream stream, c10::IntArrayRef clock) {
    Lock lock(mutex);
    of(stream).clock.join(clock);
  }
  void wait_on_host(c10::IntArrayRef clock) {
    Lock lock(mutex);
    host.join(clock);
  }
  Clock clock_of(c10::Stream stream) {
    Lock lock(mutex);
    return of(stream).clock;
  }
  // A query finds that the work has finished, but takes no predicted time.
  bool query(Clock clock) {
    clock.ns() = 0;
    wait_on_host(clock);
    return true;
  }
  void synchronize(c10::Stream stream) {
    Lock lock(mutex);
    host.join(of(stream).clock);
  }

  // Order all of a device's work before the host, and return the ends of its unfinished queues.
  std::vector<Position> pass_all(c10::DeviceIndex device) {
    Lock lock(mutex);
    std::vector<Position> ends;
    for (const Stream& stream : streams) {
      if (stream.device != device) continue;
      host.join(stream.clock);
      if (stream.is_queue && stream.finished < stream.time())
        ends.emplace_back(stream.slot, stream.time());
    }
    return ends;
  }

  std::mutex mutex;
  std::deque<Stream> streams{Stream{0, -1}};  // the first only takes up slot 0
  std::map<std::pair<c10::DeviceIndex, c10::StreamId>, size_t> slots;
  // One for all threads, as we cannot see how they wait for each other.
  Clock host;
};

// It is never destroyed, as tensors may outlive the library's other objects.
inline Order& order = *new Order;

inline thread_local std::array<c10::StreamId, kMostDevices> current_streams{};

inline c10::Stream stream_with(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, npu(device.index()), id);
}

inline c10::Stream current_stream(c10::Device device) {
  return stream_with(device, current_streams[npu(device.index()).index()]);
}

inline Stream& current_of(c10::Device device) {
  Order::Lock lock(order.mutex);
  return order.of(current_stream(device));
}

// While this is set, recording an event on this thread copies it.
inline thread_local const Event* event_to_record = nullptr;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kNpu; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return npu(); }
  void setDevice(c10::Device device) const override { current_index = npu(device.index()).index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    for (Position end : order.pass_all(npu(index).index())) order.wait_on_host(order.finish(end));
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_with(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> made = 0;
    return stream_with(usable(npu(device.index())), 1 + made++ % kPoolSize);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    static std::atomic<c10::StreamId> made = 0;
    return stream_with(device, 1 + kPoolSize + made++ % kPoolSize);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    c10::Stream before = getStream(next.device());
    current_streams[before.device_index()] = next.id();
    return before;
  }
  void synchronizeStream(const c10::Stream& stream) const override { order.synchronize(stream); }
  bool queryStream(const c10::Stream& stream) const override {
    return order.query(order.clock_of(stream));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    destroyEvent(*event, 0);
    *event = new Event(event_to_record ? *event_to_record : Event{order.clock_of(stream)});
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  double elapsedTime(void* start, void* stop, c10::DeviceIndex) const override {
    return (static_cast<Event*>(stop)->clock.ns() - static_cast<Event*>(start)->clock.ns()) / 1e6;
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (!event) return;
    const auto& [clock, entry] = *static_cast<Event*>(event);
    order.wait(stream, clock);
    if (entry) order.wait(stream, order.finish(*entry));
  }
  void synchronizeEvent(void* event) const override {
    if (event) order.wait_on_host(static_cast<Event*>(event)->clock);
  }
  bool queryEvent(void* event) const override {
    return !event || order.query(static_cast<Event*>(event)->clock);
  }
};

}  // namespace mc2emu
