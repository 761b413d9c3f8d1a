// Each storage's history of accesses. It finds races, and the communication that an access needs.
#pragma once

#include <bit>
#include <unordered_set>

#include "regions.h"
#include "sites.h"
#include "streams.h"

namespace mc2emu {

inline bool checks_races = true;

struct Access {
  // Accesses sort by kind and by the magnitude of their extent, and then by where they begin. So
  // those in reach of a region are a short range of each group.
  Access(Region own, bool writes)
      : group(2 * std::bit_width(uint64_t(own.extent)) + writes), region(std::move(own)) {}
  Access(int group, int64_t begin) : group(group), region(begin, 0) {}
  bool writes() const { return group % 2; }
  bool operator<(const Access& other) const {
    return std::tie(group, region.begin, region.width, region.axes) <
           std::tie(other.group, other.region.begin, other.region.width, other.region.axes);
  }

  int group;
  Region region;
};

// What made an access, and its time on its stream.
struct Origin {
  const std::string* name;
  Site site;
  int64_t time;
};

// One stream's accesses to one storage. A repeated one is kept once.
struct Track {
  // Visit those later than `time` that conflict with an access.
  template <class F>
  void conflicts(const Access& access, int64_t time, const F& visit) const {
    const Region& region = access.region;
    for (auto at = accesses.begin(); last > time && at != accesses.end();) {
      const int group = at->first.group;
      if (access.writes() || at->first.writes()) {
        at = accesses.lower_bound({group, region.begin - (int64_t(1) << group / 2)});
        for (const Access end(group, region.begin + region.extent);
             at != accesses.end() && at->first < end; ++at)
          if (at->second.time > time && overlap(at->first.region, region)) visit(*at);
      }
      at = accesses.lower_bound({group + 1, 0});
    }
  }

  size_t slot;
  int64_t last = 0;
  std::map<Access, Origin> accesses;
};

struct History {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // keeps its address from being reused
  c10::SmallVector<Track, 1> tracks;
};

// This needs the order's lock.
inline History& history_of(const c10::Storage& storage) {
  static auto& histories = *new std::unordered_map<c10::StorageImpl*, History>;
  static size_t next_sweep = 0;
  if (auto found = histories.find(storage.unsafeGetStorageImpl()); found != histories.end())
    return found->second;
  if (histories.size() > next_sweep) {
    std::erase_if(histories, [](auto& each) { return each.second.storage.expired(); });
    next_sweep = histories.size() + std::max<size_t>(histories.size() / 4, 16);
  }
  return histories.emplace(storage.unsafeGetStorageImpl(), History{storage.getWeakStorageImpl()})
      .first->second;
}

// Wait for all communication that uses a storage, before its memory is replaced.
inline void settle(const c10::Storage& storage, bool forget) {
  std::vector<Position> unfinished;
  {
    Order::Lock lock(order.mutex);
    auto& tracks = history_of(storage).tracks;
    for (const Track& track : tracks)
      if (auto& stream = order.streams[track.slot]; stream.is_queue && stream.finished < track.last)
        unfinished.emplace_back(track.slot, track.last);
    if (forget) tracks.clear();
  }
  for (Position entry : unfinished) order.finish(entry);
}

// The vendor's function that this thread is in. Its operators are launched under that name.
inline thread_local std::string function_name;

// One entry of a stream: name its operands, start it, and then name its results.
class Launch {
 public:
  explicit Launch(const std::string& name) : name_(function_name.empty() ? name : function_name) {}

  void uses(const at::Tensor& x, bool writes) {
    if (x.is_privateuseone() && x.has_storage() && x.numel())
      operands_.emplace_back(x.storage(), Access(Region(x), writes));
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
      static auto& names = *new std::unordered_set<std::string>;
      origin_.name = &*names.insert(name_).first;
      stream_ = &order.of(current);
      if (queue) order.at(*queue).clock.join(stream_->clock), stream_ = &order.streams[*queue];
      for (const auto& [storage, access] : operands_) {
        for (const Track& track : history_of(storage).tracks) {
          const Stream& other = order.streams[track.slot];
          if (&other == stream_ && !overtakes) continue;
          const int64_t ordered = checks_races ? stream_->clock.of(other.slot) : track.last;
          const int64_t finished = other.is_queue ? other.finished : track.last;
          track.conflicts(access, std::min(ordered, finished), [&](auto& earlier) {
            TORCH_CHECK(earlier.second.time <= ordered, race(access, earlier, other));
            unfinished.emplace_back(other.slot, earlier.second.time);
          });
        }
      }
      // An entry that cannot start must leave no trace.
      if (unfinished.empty()) {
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
      Order::Lock lock(order.mutex);
      record(x.storage(), Access(Region(x), true));
    }
    return x;
  }

 private:
  void record(const c10::Storage& storage, const Access& access) {
    auto& tracks = history_of(storage).tracks;
    // Whatever conflicts with an earlier access also conflicts with a write of everything.
    if (access.writes() && size_t(access.region.width) == storage.nbytes()) tracks.clear();
    auto own = std::ranges::find(tracks, stream_->slot, &Track::slot);
    if (own == tracks.end()) own = &tracks.emplace_back(Track{stream_->slot});
    // What the host has waited for can race with nothing.
    const bool is_finished = !stream_->is_queue || own->last <= stream_->finished;
    if (is_finished && own->last <= order.host.of(own->slot)) own->accesses.clear();
    own->last = std::max(own->last, origin_.time);
    own->accesses.insert_or_assign(access, origin_);
  }

  std::string race(const Access& access, const std::pair<const Access, Origin>& earlier,
                   const Stream& other) const {
    auto line = [](const Access& access, const Origin& origin, const Stream& stream) {
      const bool is_item = *origin.name == "aten::_local_scalar_dense";
      return c10::str("\n  ", is_item ? "aten::item" : *origin.name,
                      access.writes() ? " writes it on " : " reads it on ", stream.name, ", ",
                      origin.site.text());
    };
    return c10::str("data race: nothing orders these two accesses to the same memory on the NPU",
                    line(earlier.first, earlier.second, other), line(access, origin_, *stream_),
                    "\nBefore the second, ",
                    other.is_queue ? "call wait() on the handle of the first"
                                   : "make its stream wait with wait_stream or wait_event",
                    ". mc2emu exec --no-race-check turns this check off");
  }

  const std::string& name_;
  Stream* stream_ = nullptr;
  Origin origin_{};
  c10::SmallVector<std::pair<c10::Storage, Access>, 4> operands_;
};

}  // namespace mc2emu
