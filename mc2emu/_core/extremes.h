// The extremes of each group of a tile.
#pragma once

#include <algorithm>

#include "vectors.h"

namespace mc2emu {
namespace {

// Where a lane comes from when `Count` vectors are merged: every other lane of a and then of b.
// AVX2 is slow to cross the halves of a vector, so it merges within them, and the halves last.
template <size_t Count>
constexpr int merged_lane(int lane, int odd) {
  if (kLanes != 8) return 2 * lane + odd;
  if (Count == 8) return lane / 4 * 8 + odd * 4 + lane % 4;
  return (lane & 2) * 4 + (lane & 4) + lane % 2 * 2 + odd;
}

template <size_t Count, int Odd, int... Lane>
Ints alternate_lanes(Ints a, Ints b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return Ints(__builtin_shufflevector(Floats(a), Floats(b), merged_lane<Count>(Lane, Odd)...));
#else
  return Ints(__builtin_shuffle(Floats(a), Floats(b), Ints{merged_lane<Count>(Lane, Odd)...}));
#endif
}

struct Bounds {
  Ints top, bottom;
};

inline Bounds around(Bounds a, Bounds b) {
  return {larger(a.top, b.top), smaller(a.bottom, b.bottom)};
}

template <size_t Count, int Odd>
Bounds alternate_lanes(Bounds a, Bounds b) {
  return {alternate_lanes<Count, Odd>(a.top, b.top, kEachLane),
          alternate_lanes<Count, Odd>(a.bottom, b.bottom, kEachLane)};
}

// Merges `Count` vectors from `first` on into one, in which each has 1 / Count of the lanes.
template <size_t Count, class Load>
Bounds merged(size_t first, Load load) {
  if constexpr (Count == 1) {
    return load(first);
  } else {
    const Bounds a = merged<Count / 2>(first, load), b = merged<Count / 2>(first + Count / 2, load);
    return around(alternate_lanes<Count, 0>(a, b), alternate_lanes<Count, 1>(a, b));
  }
}

inline Ints magnitudes(Ints bits) { return bits & kMagnitude; }

// Turns a float's bits into an integer of the same order, and back.
template <class I>
I ordered(I bits) {
  return bits ^ (bits >> 31 & kMagnitude);
}

// The bits of each group's largest magnitude, or else its largest and smallest value as ordered()
// gives them. Past the last group are zeros, up to a whole vector.
template <bool Asymmetric>
struct Extremes {
  [[gnu::flatten, gnu::noinline]] Extremes(const Tile& tile, unsigned log2) {
    const size_t group = size_t{1} << log2;
    const auto load = [&](size_t at) {
      const Ints bits = read<Ints>(tile.values + at);
      const Ints key = Asymmetric ? ordered(bits) : magnitudes(bits);
      return Bounds{key, key};
    };
    // `part` is a group, or a vector if that is longer.
    const auto find = [&](auto parts, size_t part) {
      const auto within_lanes = [&](size_t index) {
        if (index * part >= tile.count) return Bounds{};
        Bounds bounds = load(index * part);
        for (size_t at = kLanes; at < part; at += kLanes) {
          bounds = around(bounds, load(index * part + at));
        }
        return bounds;
      };
      for (size_t i = 0; i * parts * part < tile.count; ++i) {
        const Bounds bounds = merged<decltype(parts)::value>(i * parts, within_lanes);
        write(top + i * kLanes, bounds.top);
        if constexpr (Asymmetric) write(bottom + i * kLanes, bounds.bottom);
      }
    };
    const std::integral_constant<size_t, kLanes> one_each;
    if constexpr (kLanes > kSmallestGroup) {
      if (group < kLanes) {
        find(std::integral_constant<size_t, kSmallestGroup>{}, kLanes);
        return;
      }
    }
    // The usual sizes are known to the compiler.
    if (group == kLanes) {
      find(one_each, kLanes);
    } else if (group == 32) {
      find(one_each, 32);
    } else if (group == 128) {
      find(one_each, 128);
    } else {
      find(one_each, group);
    }
  }

  alignas(64) int32_t top[kMostGroups], bottom[kMostGroups];
};

// The largest finite magnitude among plain floats, or 0.
template <class E>
float largest_finite(const uint8_t* data, size_t count) {
  using Code = std::make_signed_t<typename E::Code>;
  const auto infinity = Code(E::encode(kInfinityBits));
  Code largest = 0;
  for (size_t i = 0; i < count; ++i) {
    const auto size = Code(read<Code>(data + i * sizeof(Code)) & std::numeric_limits<Code>::max());
    largest = std::max(largest, Code(size & -Code(size < infinity)));
  }
  return E::value(typename E::Code(largest));
}

}  // namespace
}  // namespace mc2emu
