// Each operator's predicted time, and the log of when it ran. Python has the costs.
#pragma once

#include <ATen/record_function.h>

#include <unordered_map>

#include "blocks.h"
#include "streams.h"

namespace mc2emu {

// An operator's name in messages and reports.
inline std::string shown(const std::string& op) {
  return op == "aten::_local_scalar_dense" ? "aten::item" : op;
}

// All that an operator's cost depends on: its tensors' layouts, and its boolean arguments.
struct Signature {
  enum Role { kRead, kUpdated, kWritten, kFlag };

  void add(const at::Tensor& x, Role role) {
    numbers.append({role, int64_t(x.scalar_type()), x.dim()});
    numbers.append(x.sizes().begin(), x.sizes().end());
    numbers.append(x.strides().begin(), x.strides().end());
  }
  void add(int64_t flag) { numbers.append({kFlag, flag, 0}); }

  // 64 well mixed bits, which stand for the whole signature.
  uint64_t hash(const void* op) const {
    auto mixed = reinterpret_cast<uint64_t>(op);
    for (int64_t number : numbers) {
      mixed = (mixed ^ number) * 0x9e3779b97f4a7c15;
      mixed ^= mixed >> 29;
    }
    return mixed;
  }

  c10::SmallVector<int64_t, 48> numbers;
};

// `kind` is an index into Python's list of kernels, or negative if nothing is launched.
struct Price {
  int64_t kind, ns;
};

// The order's lock guards this too.
struct Timeline {
  static constexpr size_t kLongestLog = 1 << 18;

  Price price_of(const std::string& op, const Signature& signature) {
    const uint64_t key = signature.hash(&op);
    {
      Order::Lock lock(order.mutex);
      if (auto found = prices.find(key); found != prices.end()) return found->second;
    }
    const std::string name = shown(op);
    const auto price = ask_python<std::vector<int64_t>>("mc2emu::price", std::string_view(name),
                                                        c10::IntArrayRef(signature.numbers));
    Order::Lock lock(order.mutex);
    return prices[key] = {price[0], price[1]};
  }

  // The host launches an entry. It needs the lock.
  void launch(Stream& stream) {
    stream.clock.join(order.host.ns() += host_launch_ns);
    Usage& usage = usages[stream.device];
    usage.note_peak();
    if (const int64_t recent = usage.recent_peak.exchange(0); span) peak = std::max(peak, recent);
  }

  // Launch a kernel, and let its time pass.
  void charge(Stream& stream, Price price) {
    if (price.kind < 0) return;
    {
      Order::Lock lock(order.mutex);
      launch(stream);
      const int64_t start = std::exchange(stream.clock.ns(), stream.clock.ns() + price.ns);
      if (!is_kept) return;
      log.insert(log.end(), {price.kind, int64_t(stream.slot), start, start + price.ns, span});
      if (log.size() < kLongestLog) return;
    }
    ask_python<void>("mc2emu::flush");
  }

  std::unordered_map<uint64_t, Price> prices;
  int64_t host_launch_ns = 0;
  bool is_kept = false;
  std::vector<int64_t> log;
  // Which entry into the marked range the host is in, from 1, or else 0.
  int64_t span = 1, spans = 0, depth = 0;
  std::string range;
  int64_t peak = 0;  // of memory, within that range
};

inline Timeline& timeline = *new Timeline;

// Mark the work that is launched within any record_function of this name.
inline void mark_range(std::string name) {
  timeline.range = std::move(name), timeline.span = 0;
  auto enter = [](const at::RecordFunction& function) -> std::unique_ptr<at::ObserverContext> {
    if (function.name() != timeline.range) return nullptr;
    Order::Lock lock(order.mutex);
    if (timeline.depth++) return nullptr;
    timeline.span = ++timeline.spans;
    for (Usage& usage : usages) usage.recent_peak = 0;
    return nullptr;
  };
  auto leave = [](const at::RecordFunction& function, at::ObserverContext*) {
    Order::Lock lock(order.mutex);
    if (function.name() == timeline.range && --timeline.depth == 0) timeline.span = 0;
  };
  at::addGlobalCallback(
      at::RecordFunctionCallback(enter, leave).scopes({at::RecordScope::USER_SCOPE}));
}

}  // namespace mc2emu
