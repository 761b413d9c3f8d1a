// The accesses that the streams have made to one block of memory.
#pragma once

#include <bit>
#include <list>
#include <map>

#include "picks.h"
#include "sites.h"

namespace mc2emu {

struct Access {
  // Accesses sort by kind and by the magnitude of their extent, and then by where they begin. So
  // those in reach of a region are a short range of each group.
  Access(Region own, bool writes, std::shared_ptr<Picks> picks = nullptr)
      : group(2 * std::bit_width(uint64_t(own.extent)) + writes),
        region(std::move(own)),
        picks(std::move(picks)) {}
  Access(int group, int64_t begin) : group(group), region(begin, 0) {}
  bool writes() const { return group % 2; }
  bool operator<(const Access& other) const {
    return std::tie(group, region.begin, region.width, region.axes) <
           std::tie(other.group, other.region.begin, other.region.width, other.region.axes);
  }

  int group;
  Region region;
  std::shared_ptr<Picks> picks;  // if it touches only some parts of the region
};

// Parts that are not known overlap only what has all of them.
inline bool overlap(const Access& a, const Region& b) {
  auto meets = [&](const Region& part) { return overlap(part, b); };
  if (a.picks && !a.picks->are_known()) return covers(b, a.region);
  return meets(a.region) && (!a.picks || a.picks->any(a.region, b, meets));
}

inline bool overlap(const Access& a, const Access& b) {
  if (!a.picks || !b.picks) return a.picks ? overlap(a, b.region) : overlap(b, a.region);
  auto meets = [&](const Region& part) { return overlap(b, part); };
  return a.picks->are_known() && overlap(a.region, b.region) &&
         a.picks->any(a.region, b.region, meets);
}

// What made an access, and its time on its stream.
struct Origin {
  const std::string* name = nullptr;
  Site site;
  int64_t time = 0;
};

// One stream's accesses. A repeated one is kept once.
struct Track {
  // Call visit(origin, writes) for those later than `time` that conflict with an access.
  template <class F>
  void conflicts(const Access& access, int64_t time, const F& visit) const {
    if (last <= time) return;
    for (bool writes : {true, false})
      if ((writes || access.writes()) && of_all[writes].time > time) visit(of_all[writes], writes);
    const Region& region = access.region;
    for (auto at = of_parts.begin(); at != of_parts.end();) {
      const int group = at->first.group;
      if (access.writes() || at->first.writes()) {
        at = of_parts.lower_bound({group, region.begin - (int64_t(1) << group / 2)});
        for (const Access end(group, region.begin + region.extent);
             at != of_parts.end() && at->first < end; ++at)
          if (at->second.time > time && overlap(at->first, access))
            visit(at->second, at->first.writes());
      }
      at = of_parts.lower_bound({group + 1, 0});
    }
    for (auto at = of_picks.rbegin(); at != of_picks.rend() && at->origin.time > time; ++at)
      if ((access.writes() || at->access.writes()) && overlap(at->access, access))
        visit(at->origin, at->access.writes());
  }

  void forget_parts() { of_parts.clear(), of_picks.clear(), indices = 0; }

  void add_part(const Access& access, const Origin& origin) {
    if (!access.picks) {
      of_parts.insert_or_assign(access, origin);
      return;
    }
    // Accesses by indices are seldom alike, so only the latest are kept.
    constexpr int64_t kLeast = 64;  // the indices that one counts as
    while (indices > Picks::kMostIndices) indices -= of_picks.front().indices, of_picks.pop_front();
    indices +=
        of_picks.emplace_back(access, origin, std::max(access.picks->keep(), kLeast)).indices;
  }

  struct Picked {
    Access access;
    Origin origin;
    int64_t indices;
  };

  size_t slot;
  int64_t last = 0;
  Origin of_all[2];  // the last read and the last write of the whole block, as most are
  std::map<Access, Origin> of_parts;
  std::list<Picked> of_picks;
  int64_t indices = 0;  // the sum over `of_picks`
};

// What a dry run knows of some values. Those that follow from a router's choice are unknown too,
// but are computed at any usual size.
enum class Values { kKnown, kUnknown, kRouted };

struct History : c10::SmallVector<Track, 1> {
  int64_t bytes = 0;  // of the memory
  Values values = Values::kKnown;
};

}  // namespace mc2emu
