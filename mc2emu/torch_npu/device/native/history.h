// The accesses that the streams have made to one block of memory.
#pragma once

#include <bit>
#include <map>

#include "regions.h"
#include "sites.h"

namespace mc2emu {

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
          if (at->second.time > time && overlap(at->first.region, region))
            visit(at->second, at->first.writes());
      }
      at = of_parts.lower_bound({group + 1, 0});
    }
  }

  size_t slot;
  int64_t last = 0;
  Origin of_all[2];  // the last read and the last write of the whole block, as most are
  std::map<Access, Origin> of_parts;
};

using History = c10::SmallVector<Track, 1>;

}  // namespace mc2emu
