// The scales of a tile's groups: how they are read, and how they are chosen.
//
// These loops go over groups, not elements, and are left to the compiler to vectorize.
#pragma once

#include <type_traits>

#include "elements.h"
#include "extremes.h"

namespace mc2emu {
namespace {

// A floating-point scale is held between two magnitudes, given here as bits. A group that is not
// finite gets the code `NaN`.
template <class Type, int32_t NaN, int32_t Largest, int32_t Least = 0>
struct Bounded : Type {
  static constexpr int32_t kNaNCode = NaN, kLargest = Largest, kLeast = Least;
};

// E4M3 once more, decoded as a plain dtype is, with no table.
struct PlainE4M3 {
  static constexpr int kBits = 8;
  using Code = uint8_t;
  using Finite = E4M3;

  static float value(Code code) {
    const int32_t size = code & 0x7F;
    const int32_t normal = size == 0x7F ? bits_of(kNaN) : (size << 20) + ((127 - 7) << 23);
    const int32_t subnormal = bits_of(float(size) * 0x1p-9f);
    return float_of((size < 8 ? subnormal : normal) | shifted_up(code & 0x80, 24));
  }
};

using Float32Scale = Bounded<Float32, 0x7FC00000, 0x7F7FFFFF>;
using Float16Scale = Bounded<Float16, 0x7E00, 0x477FE000>;
using BFloat16Scale = Bounded<BFloat16, 0x7FC0, 0x7F7F0000>;
using E4M3Scale = Bounded<PlainE4M3, 0x7F, 0x43E00000, E4M3::kSmallestNormal>;

// MX: a power of two.
struct E8M0Scale {
  using Code = uint8_t;

  // The NPU shifts the code into an exponent field, so code 0 is +0.0 where OCP has 2^-127.
  static float value(Code code) { return float_of(code << 23 | (code + 1) >> 8 << 22); }
};

template <class Function>
void with_scale_type(Scale scale, Function function) {
  if (scale == Scale::E8M0) function(E8M0Scale{});
  if (scale == Scale::Float32) function(Float32Scale{});
  if (scale == Scale::Float16) function(Float16Scale{});
  if (scale == Scale::BFloat16) function(BFloat16Scale{});
  if (scale == Scale::E4M3) function(E4M3Scale{});
}

// Decodes `count` scales, each times `factor`. Returns false if a factor above 1 may have made one
// overflow.
template <class Path>
bool read_scales(Scale scale, const uint8_t* __restrict codes, size_t count, float factor,
                 float* __restrict values) {
  int32_t largest = 0;
  with_scale_type(scale, [&](auto type) {
    using Code = typename decltype(type)::Code;
    size_t i = 0;
    // The CPU may have an instruction for these.
    if constexpr (std::is_same_v<decltype(type), Float16Scale>) {
      for (; factor == 1 && i + kRun <= count; i += kRun) {
        write(values + i, Path::decode(Float16{}, codes + i * sizeof(Code)));
      }
    }
    for (; i < count; ++i) {
      values[i] = type.value(read<Code>(codes + i * sizeof(Code))) * factor;
      largest = larger(largest, bits_of(values[i]) & kMagnitude);
    }
  });
  return largest < kInfinityBits;
}

// What takes the elements of each group to the range of their type.
struct Divisors {
  float offset[kMostGroups];  // a minimum is subtracted first, and a zero point added last
  float by[kMostGroups];      // the scale, or its reciprocal
  int32_t kept[kMostGroups];  // a mask for the quotient: nothing if the scale is 0 or NaN
};

// The reciprocal of a power of two is exact. torchao multiplies in NVFP4, and with a zero point.
inline bool multiplies(const Encoding& encoding) {
  return encoding.scale == Scale::E8M0 || encoding.scale == Scale::E4M3 || encoding.zero_point;
}

// Adding this to a smaller magnitude rounds it to a whole number.
constexpr float kRounder = 0x1.8p23f;

// The bits of a positive float are an exponent with the mantissa as its fraction. Their
// difference, rounded up, is then the ceiling of log2(amax / limit). Of the subnormals only the
// upper half can get a code above 0, and `top` is their bits as if there were one more binade.
inline void choose_scales(E8M0Scale, const Encoding encoding, const int32_t* __restrict amax,
                          const int32_t*, size_t groups, uint8_t* __restrict scales,
                          Divisors& __restrict divisors) {
  constexpr int32_t kMantissa = (1 << 23) - 1;
  const int32_t limit = bits_of(encoding.limit);
  const int32_t offset = encoding.ceil ? limit - kMantissa : limit & ~kMantissa;
  int32_t codes[kMostGroups];
  for (size_t i = 0; i < groups; ++i) {
    const int32_t top = amax[i] + smaller(amax[i] - (1 << 23), 0);
    const int32_t code = smaller(larger(((top - offset) >> 23) + 127, 0), 254);
    codes[i] = amax[i] < kInfinityBits ? code : 255;
    divisors.by[i] = float_of(larger((254 - code) << 23, 1 << 22));
    // Under code 0 every element becomes a zero of its own sign.
    divisors.kept[i] = amax[i] < kInfinityBits ? (code ? -1 : ~kMagnitude) : 0;
  }
  for (size_t i = 0; i < groups; ++i) scales[i] = uint8_t(codes[i]);
}

struct Rounded {
  int32_t code;
  float value;
};

// Rounds a magnitude within a type's range: to nearest, unless `up` or `down` is 1.
template <class T>
Rounded rounded_scale(int32_t size, int32_t up, int32_t down) {
  const auto correction = [&](float nearest) {
    return (up & (bits_of(nearest) < size)) - (down & (bits_of(nearest) > size));
  };
  if constexpr (std::is_same_v<T, Float16Scale> || std::is_same_v<T, E4M3Scale>) {
    // The sum's last place is the type's, so nothing needs decoding.
    const float adder = float_of(T::Finite::adder_for(size)), nearest = float_of(size) + adder;
    const int32_t sum = bits_of(nearest) + correction(nearest - adder);
    return {T::Finite::code_of(sum, bits_of(adder)), float_of(sum) - adder};
  } else {
    using Code = typename T::Code;
    const int32_t nearest = T::encode(size), code = nearest + correction(T::value(Code(nearest)));
    return {code, T::value(Code(code))};
  }
}

// The largest value of a type that is not above a finite one, or else its lowest.
template <class T>
Rounded rounded_down(int32_t bits) {
  const int32_t size = smaller(bits & kMagnitude, T::kLargest), negative = (bits < 0) & (size > 0);
  const Rounded got = rounded_scale<T>(size, negative, 1 - negative);
  return {got.code | shifted_up(negative, T::kBits - 1),
          float_of(bits_of(got.value) | shifted_up(negative, 31))};
}

// `top` and `bottom` are the groups' Extremes. `bottom` is null if the format is symmetric.
template <class T>
void choose_scales(T, const Encoding encoding, const int32_t* __restrict top,
                   const int32_t* __restrict bottom, size_t groups, uint8_t* __restrict scales,
                   Divisors& __restrict divisors) {
  using Code = typename T::Code;
  constexpr bool kE4M3 = std::is_same_v<T, E4M3Scale>;
  int32_t ranges[kMostGroups], codes[kMostGroups], offsets[kMostGroups];
  float values[kMostGroups], steps[kMostGroups];
  const bool zero_point = encoding.zero_point, minimum = bottom && !zero_point;
  const float tensor_scale = kE4M3 ? encoding.tensor_scale : 1;
  const auto is_finite = [&](size_t i) { return larger(top[i], ~bottom[i]) < kInfinityBits; };
  const auto span = [&](size_t i, int32_t highest) {
    const int32_t range = bits_of(float_of(highest) - divisors.offset[i]);
    return is_finite(i) ? smaller(larger(range, 0), kInfinityBits - 1) : kInfinityBits;
  };
  for (size_t i = 0; minimum && i < groups; ++i) {
    const float lowest = float_of(ordered(bottom[i]) & -int32_t(is_finite(i)));
    const Rounded rounded = rounded_down<T>(bits_of(lowest / tensor_scale));
    offsets[i] = rounded.code;
    divisors.offset[i] = rounded.value * tensor_scale;
    ranges[i] = span(i, ordered(top[i]));
  }
  for (size_t i = 0; zero_point && i < groups; ++i) {
    divisors.offset[i] = float_of(ordered(smaller(bottom[i], -1)));
    ranges[i] = span(i, larger(top[i], 0));
  }
  // Rounding a zero point moves the grid, so where nothing may saturate, one step is spared.
  const bool spares = zero_point && encoding.ceil;
  const float fewer = encoding.limit > 2 ? encoding.limit - 1 : 1;
  for (size_t i = 0; spares && i < groups; ++i) {
    steps[i] = ((bottom[i] < -1) & (top[i] > 0)) ? fewer : encoding.limit;
  }
  const int32_t* const range = bottom ? ranges : top;
  // A scale that is multiplied by needs a finite reciprocal, and so a normal float32.
  const int32_t up = encoding.ceil, least = larger(T::kLeast, zero_point ? 1 << 23 : 0);
  for (size_t i = 0; i < groups; ++i) {
    const float wanted = float_of(range[i]) / (spares ? steps[i] : encoding.limit) / tensor_scale;
    const int32_t size = smaller(larger(bits_of(wanted), least), T::kLargest);
    const auto [code, scale] = rounded_scale<T>(size, up, 0);
    codes[i] = range[i] < kInfinityBits ? code : T::kNaNCode;
    values[i] = scale;
    divisors.by[i] = kE4M3 ? 1 / tensor_scale / scale : scale;
    divisors.kept[i] = -int32_t((range[i] < kInfinityBits) & (code > 0));
  }
  for (size_t i = 0; zero_point && i < groups; ++i) {
    const int32_t below = bits_of(divisors.offset[i] / (values[i] * tensor_scale)) & kMagnitude;
    const float exact = float_of(smaller(below, bits_of(encoding.limit)) & divisors.kept[i]);
    const float nearest = exact + kRounder - kRounder;
    const float zero = nearest + float(up & (nearest < exact));
    offsets[i] = kE4M3 ? int32_t(zero) : rounded_scale<T>(bits_of(zero), 0, 0).code;
    divisors.offset[i] = zero;
    if constexpr (!kE4M3) divisors.by[i] = 1 / values[i];
  }
  for (size_t i = 0; !bottom && i < groups; ++i) write(scales + i * sizeof(Code), Code(codes[i]));
  for (size_t i = 0; bottom && i < groups; ++i) {
    write(scales + 2 * i * sizeof(Code), Code(codes[i]));
    write(scales + (2 * i + 1) * sizeof(Code), Code(offsets[i]));
  }
}

}  // namespace
}  // namespace mc2emu
