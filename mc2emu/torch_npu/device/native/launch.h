// Puts an operator on a stream. That finds its races, and the communication that it has to wait
// for.
#pragma once

#include <ranges>
#include <unordered_set>

#include "timeline.h"

namespace mc2emu {

inline bool checks_races = true;

// Wait for all communication that uses a storage, before its memory is replaced.
inline void settle(const c10::Storage& storage) {
  std::vector<Position> unfinished;
  {
    Order::Lock lock(order.mutex);
    for (const Track& track : *block_of(storage).history)
      if (auto& stream = order.streams[track.slot]; stream.is_queue && stream.finished < track.last)
        unfinished.emplace_back(track.slot, track.last);
  }
  for (Position entry : unfinished) order.finish(entry);
}

// Return a copy of a name that lasts as long as any history. Those of torch's operators do.
inline const std::string* lasting(const std::string& name) {
  static auto& names = *new std::unordered_set<std::string>;
  Order::Lock lock(order.mutex);
  return &*names.insert(name).first;
}

// While this lives, the thread's operators are parts of one kernel.
struct Fused {
  explicit Fused(const std::string& name) : outer(function_name) { function_name = outer ?: &name; }
  ~Fused() { function_name = outer; }

  const std::string* outer;
};

// One entry of a stream: name its operands, start it, name its results, and charge its time.
class Launch {
 public:
  explicit Launch(const std::string& name)
      : origin_{function_name
                    ?: name.starts_with("aten::") ? &name
                                                  : lasting(name)} {}

  void uses(const at::Tensor& x, Signature::Role role, std::shared_ptr<Picks> picks = nullptr) {
    if (!x.is_privateuseone() || !x.has_storage()) return;
    signature.add(x, role);
    if (x.numel())
      operands_.emplace_back(x.storage(), access_to(x, role != Signature::kRead, picks));
  }

  // Raise if it races, or else record it and wait for the communication that it conflicts with.
  // A `queue` takes it in place of the current stream, and first waits for that.
  // If it `overtakes`, it may really start before the queue's earlier entries have finished.
  void start(c10::Device device, std::optional<size_t> queue = {}, bool overtakes = false) {
    const c10::Stream current = current_stream(usable(npu(device.index())));
    if (checks_races) origin_.site = current_site();
    c10::SmallVector<Position, 2> unfinished;
    {
      Order::Lock lock(order.mutex);
      stream_ = &order.of(current);
      if (queue) order.at(*queue).clock.join(stream_->clock), stream_ = &order.streams[*queue];
      // The first operand's indices are later ones, and may be read only once those are ready.
      for (const auto& [storage, access] : std::views::reverse(operands_)) {
        if (access.picks && !unfinished.empty()) break;
        for (const Track& track : *block_of(storage).history) {
          if (track.slot == stream_->slot && !overtakes) continue;
          const Stream& other = order.streams[track.slot];
          const int64_t ordered = checks_races ? stream_->clock.of(other.slot) : track.last;
          const int64_t finished = other.is_queue ? other.finished : track.last;
          track.conflicts(access, std::min(ordered, finished), [&](auto& earlier, bool wrote) {
            TORCH_CHECK(earlier.time <= ordered, race(earlier, wrote, other, access.writes()));
            unfinished.emplace_back(other.slot, earlier.time);
          });
        }
      }
      // An entry that cannot start must leave no trace.
      if (unfinished.empty()) {
        if (queue) timeline.launch(*stream_);
        origin_.time = ++stream_->clock[stream_->slot];
        for (const auto& [storage, access] : operands_) record(storage, access);
        return;
      }
    }
    for (Position entry : unfinished) order.finish(entry);
    start(device, queue, overtakes);
  }

  at::Tensor made(at::Tensor x) {
    auto is_its = [&](auto& operand) { return operand.first.is_alias_of(x.storage()); };
    if (x.numel() && std::ranges::none_of(operands_, is_its)) {
      signature.add(x, Signature::kWritten);
      Order::Lock lock(order.mutex);
      record(x.storage(), access_to(x, true));
    }
    return x;
  }

  void charge() const {
    if (!function_name) timeline.charge(*stream_, timeline.price_of(*origin_.name, signature));
  }

  Signature signature;

 private:
  static Access access_to(const at::Tensor& x, bool writes,
                          std::shared_ptr<Picks> picks = nullptr) {
    Region region(x);
    region.begin += block_of(x.storage()).offset;
    return {std::move(region), writes, std::move(picks)};
  }

  void record(const c10::Storage& storage, const Access& access) {
    History& history = *block_of(storage).history;
    const bool is_all = access.region.width == history.bytes && !access.picks;
    // Whatever conflicts with an earlier access also conflicts with a write of everything.
    if (is_all && access.writes()) history.clear();
    auto own = std::ranges::find(history, stream_->slot, &Track::slot);
    if (own == history.end()) own = &history.emplace_back(Track{stream_->slot});
    if (is_all) {
      own->of_all[access.writes()] = origin_;
    } else {
      // What the host has waited for can race with nothing.
      const bool is_finished = !stream_->is_queue || own->last <= stream_->finished;
      if (is_finished && own->last <= order.host.of(own->slot)) own->forget_parts();
      own->add_part(access, origin_);
    }
    own->last = std::max(own->last, origin_.time);
  }

  std::string race(const Origin& earlier, bool wrote, const Stream& other, bool writes) const {
    auto line = [](const Origin& origin, bool writes, const Stream& stream) {
      return c10::str("\n  ", shown(*origin.name), writes ? " writes it on " : " reads it on ",
                      stream.name, ", ", origin.site.text());
    };
    return c10::str("data race: nothing orders these two accesses to the same memory on the NPU",
                    line(earlier, wrote, other), line(origin_, writes, *stream_),
                    "\nBefore the second, ",
                    other.is_queue ? "call wait() on the handle of the first"
                                   : "make its stream wait with wait_stream or wait_event",
                    ". mc2emu exec --no-race-check turns this check off");
  }

  Stream* stream_ = nullptr;
  Origin origin_;
  c10::SmallVector<std::pair<c10::Storage, Access>, 4> operands_;
};

}  // namespace mc2emu
