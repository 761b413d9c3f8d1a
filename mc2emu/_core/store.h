// The kernels that encode a tile.
#pragma once

#include "extremes.h"
#include "portable.h"
#include "scales.h"

namespace mc2emu {
namespace {

// The finalizer of MurmurHash3.
inline Words mixed(Words bits) {
  bits = (bits ^ bits >> 16) * 0x85EBCA6B;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35;
  return bits ^ bits >> 16;
}

// Stochastic rounding multiplies its counter by this: 2^32 over the golden ratio.
constexpr uint32_t kGolden = 0x9E3779B9;

// Moves magnitudes to one of the two values of their type around them. All the arithmetic is exact.
template <class E>
Ints rounded_at_random(Ints size, Words seeds) {
  const Floats draws = converted(Ints(mixed(seeds) >> 8)) * 0x1p-24f;
  const Ints step = E::step(size);
  const Floats steps = float_of(size) * float_of((254 << 23) - step);
  const Floats below = converted(truncated(steps));
  return bits_of((draws < steps - below ? below + 1 : below) * float_of(step));
}

template <class Path, class E>
[[gnu::flatten]] void store_plain(const Encoding&, Tile tile, uint8_t* __restrict data, uint8_t*) {
  for (size_t at = 0; at < tile.count; at += kRun) {
    prefetch(tile.upcoming + at / kRun * tile.run_bytes, tile.run_bytes);
    encode_plain<Path>(E{}, run_at(tile.values + at), data + at / 8 * E::kBits);
  }
}

// All scales come first, so that no group's elements wait for its scale's latency.
[[gnu::noinline]] inline void store_scales(const Encoding& encoding, const Tile& tile,
                                           uint8_t* scales, Divisors& divisors) {
  const unsigned log2 = encoding.group_log2;
  const auto choose = [&](const int32_t* top, const int32_t* bottom) {
    with_scale_type(encoding.scale, [&](auto type) {
      choose_scales(type, encoding, top, bottom, tile.count >> log2, scales, divisors);
    });
  };
  if (encoding.element == Element::Unsigned) {
    const Extremes<true> values(tile, log2);
    choose(values.top, values.bottom);
  } else {
    choose(Extremes<false>(tile, log2).top, nullptr);
  }
}

template <class Path, class E>
[[gnu::flatten]] void store_scaled(const Encoding& encoding, Tile given, uint8_t* __restrict data,
                                   uint8_t* __restrict scales) {
  Divisors divisors;
  store_scales(encoding, given, scales, divisors);
  const Tile tile = given;  // which the compiler knows that no store can change
  const int32_t limit = bits_of(encoding.limit);
  const bool reciprocal = multiplies(encoding), stochastic = encoding.stochastic;
  const bool zero_point = kAsymmetric<E> && encoding.zero_point;
  const float rounder = stochastic ? 0 : kRounder;
  with_groups(encoding.group_log2, [&](auto two, auto group_of) {
    constexpr bool kTwo = decltype(two)::value;
    Words spread = (lane_numbers(kEachLane) + tile.noise.counter) * kGolden;
    for (size_t at = 0; at < tile.count; at += kRun) {
      prefetch(tile.upcoming + at / kRun * tile.run_bytes, tile.run_bytes);
      Codes codes;
#pragma GCC unroll 8
      for (size_t v = 0; v < kVectors; ++v) {
        const size_t first = at + v * kLanes, group = group_of(at, v);
        const Floats input = read<Floats>(tile.values + first);
        const auto by = in_lanes<kTwo>(divisors.by + group);
        Floats x = input;
        if (zero_point) {
          x = x * by + rounder - rounder + in_lanes<kTwo>(divisors.offset + group);
        } else {
          if constexpr (kAsymmetric<E>) x -= in_lanes<kTwo>(divisors.offset + group);
          x = reciprocal ? x * by : x / by;
        }
        const Ints bits = bits_of(x) & in_lanes<kTwo>(divisors.kept + group);
        Ints size = smaller(kAsymmetric<E> ? larger(bits, 0) : magnitudes(bits), limit);
        if (stochastic) {
          size = rounded_at_random<E>(size, spread ^ tile.noise.key ^ Words(input));
          spread += uint32_t{kLanes} * kGolden;
        }
        codes.of[v] = E::encode(size, bits);
      }
      Path::pack(E{}, codes, data + at / 8 * E::kBits);
    }
  });
}

// The int8 of MoE combine. The sender divides by a float32 scale, and sends that as a T.
template <class Path, class T>
[[gnu::flatten]] void store_combine(const Encoding&, Tile tile, uint8_t* __restrict data,
                                    uint8_t* __restrict scales) {
  using Code = typename T::Code;
  constexpr unsigned kLog2 = 3;
  const Extremes<false> amax(tile, kLog2);
  float factors[kMostGroups];
  for (size_t group = 0; group < tile.count >> kLog2; ++group) {
    factors[group] = float_of(amax.top[group]) * float(1.0 / 127);
    write(scales + group * sizeof(Code), Code(T::encode(bits_of(factors[group]))));
  }
  for (size_t at = 0; at < tile.count; at += kRun) {
    prefetch(tile.upcoming + at / kRun * tile.run_bytes, tile.run_bytes);
    Run run = run_at(tile.values + at);
    for (size_t v = 0; v < kVectors; ++v) {
      run.of[v] /= in_lanes<(kLanes > 1 << kLog2)>(factors + ((at + v * kLanes) >> kLog2));
    }
    run = rounded<Path>(Float16{}, run);
    Codes codes;
    for (size_t v = 0; v < kVectors; ++v) {
      const Ints bits = bits_of(run.of[v]), size = magnitudes(bits);
      const Ints most = bits < 0 ? Ints{} + bits_of(128.0f) : Ints{} + bits_of(127.0f);
      codes.of[v] = Int8::encode(smaller(size, most) & (size <= kInfinityBits), bits);
    }
    Path::pack(Int8{}, codes, data + at);
  }
}

}  // namespace
}  // namespace mc2emu
