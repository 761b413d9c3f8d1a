// The element types: the value of a code, and the code nearest to a value.
//
// Everything is branch-free, so that loops over it vectorize. A scaled type's encode() is
// given the bits of a finite magnitude within its range, and any bits with the value's sign.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

namespace mc2emu {
// Each kernel path compiles this for its own instruction set, so the linker must not merge copies.
namespace {

template <class T>
T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Magnitudes are compared as the integers that their bits spell; NaN is then above infinity.
inline int32_t bits_of(float value) { return read<int32_t>(&value); }
inline float float_of(int32_t bits) { return read<float>(&bits); }
inline int32_t smaller(int32_t a, int32_t b) { return a < b ? a : b; }
inline int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }
inline int32_t shifted_up(int32_t bits, int by) { return int32_t(uint32_t(bits) << by); }

constexpr int32_t kMagnitude = 0x7FFFFFFF;
constexpr int32_t kInfinityBits = 0x7F800000;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

constexpr float power_of_two(int exponent) {
  float value = 1;
  for (; exponent > 0; --exponent) value *= 2;
  for (; exponent < 0; ++exponent) value /= 2;
  return value;
}

// A sign, a biased exponent and a mantissa, with subnormals below 2^MinExponent.
template <int Bits, int Mantissa, int MinExponent>
struct SmallFloat {
  static constexpr int kBits = Bits;
  static constexpr int kSign = 1 << (Bits - 1);

  static constexpr float value(int code) {
    const int field = (code & (kSign - 1)) >> Mantissa;
    const int steps = (code & ((1 << Mantissa) - 1)) | (field ? 1 << Mantissa : 0);
    const float size =
        float(steps) * power_of_two((field ? field - 1 : 0) + MinExponent - Mantissa);
    return code & kSign ? -size : size;
  }

  // Adding a float whose last place equals the target's makes the FPU round, ties to even.
  static int32_t encode(int32_t size, int32_t sign) {
    constexpr int32_t kSmallestNormal = (127 + MinExponent) << 23;
    constexpr int kDropped = 23 - Mantissa;
    const int32_t binade = larger(size & kInfinityBits, kSmallestNormal);
    const int32_t adder = binade + (kDropped << 23);
    const int32_t steps = bits_of(float_of(size) + float_of(adder)) - adder;
    return (steps + ((binade - kSmallestNormal) >> kDropped)) | ((sign >> 31) & kSign);
  }
};

using E2M1 = SmallFloat<4, 1, 0>;
using E1M2 = SmallFloat<4, 2, 0>;

struct E4M3 : SmallFloat<8, 3, -6> {
  static constexpr float value(int code) {
    return (code & 0x7F) == 0x7F ? kNaN : SmallFloat::value(code);
  }
};

struct E5M2 : SmallFloat<8, 2, -14> {
  static constexpr float value(int code) {
    if ((code & 0x7F) == 0x7C) return code & kSign ? -kInfinity : kInfinity;
    return (code & 0x7F) > 0x7C ? kNaN : SmallFloat::value(code);
  }
};

template <int Bits>
struct Integer {
  static constexpr int kBits = Bits;

  static constexpr float value(int code) {
    return float(code < 1 << (Bits - 1) ? code : code - (1 << Bits));
  }

  // Around 1.5 * 2^23 the last place is 1, and the low bits are the two's complement.
  static int32_t encode(int32_t size, int32_t sign) {
    return bits_of(float_of(size | (sign & ~kMagnitude)) + 0x1.8p23f) & ((1 << Bits) - 1);
  }
};

using Int8 = Integer<8>;
using Int4 = Integer<4>;

// After the sign, a prefix gives the width of a sign-magnitude exponent; the mantissa gets the
// bits that are left.
struct HiF8 {
  static constexpr int kBits = 8;

  static constexpr float value(int code) {
    if (code == 0x80) return kNaN;
    if (code > 0x80) return -value(code & 0x7F);
    if (code == 0x6F) return kInfinity;
    if (code < 0x08) return code ? power_of_two(code - 23) : 0;
    const int width = code >= 0x20 ? 1 + (code >> 5) : code >> 4;
    const int mantissa = width > 2 ? 5 - width : 3;
    int exponent = 0;
    if (width) {
      const int top = 1 << (width - 1);
      const int field = (code >> mantissa) & (2 * top - 1);
      exponent = field & top ? -field : top | field;
    }
    const int steps = (1 << mantissa) | (code & ((1 << mantissa) - 1));
    return float(steps) * power_of_two(exponent - mantissa);
  }

  // This is an index into kHiF8Codes, as the look-up does not vectorize.
  static int32_t encode(int32_t size, int32_t sign) {
    return size >> 19 | ((sign >> 31) & 1 << 12);
  }
};

// The value of every code of a type of at most 8 bits.
template <class E>
struct Values {
  float of[1 << E::kBits] = {};

  constexpr Values() {
    for (int code = 0; code < 1 << E::kBits; ++code) of[code] = E::value(code);
  }
};

template <class E>
constexpr Values<E> kValues;

// HiFloat8 rounds ties away from zero, so no bit below the first four of the mantissa can matter:
// the 13 leading bits of a float32 index its code.
struct HiF8Codes {
  uint8_t of[1 << 13] = {};

  constexpr HiF8Codes() {
    const auto& values = kValues<HiF8>.of;
    int code = 0, next = successor(code);
    for (int index = (127 - 23) << 4; index <= (127 + 15) << 4; ++index) {
      const float size = float(16 + index % 16) * power_of_two(index / 16 - 127 - 4);
      if (size >= (values[code] + values[next]) / 2) next = successor(code = next);
      of[index] = uint8_t(code);
      of[index | 1 << 12] = uint8_t(code | 0x80);
    }
  }

  // Codes are not in the order of their values.
  static constexpr int successor(int code) {
    const auto& values = kValues<HiF8>.of;
    int next = 0x6F;
    for (int other = 0; other < 0x80; ++other) {
      if (values[other] > values[code] && values[other] < values[next]) next = other;
    }
    return next;
  }
};

constexpr HiF8Codes kHiF8Codes;

struct Float32 {
  static constexpr int kBits = 32;
  using Code = int32_t;

  static float value(Code code) { return float_of(code); }
  static Code encode(int32_t bits) { return bits; }
};

struct BFloat16 {
  static constexpr int kBits = 16;
  using Code = uint16_t;

  static float value(Code code) { return float_of(shifted_up(code, 16)); }

  static Code encode(int32_t bits) {
    const uint32_t nearest = uint32_t(bits) + 0x7FFF + ((uint32_t(bits) >> 16) & 1);
    return Code(((bits & kMagnitude) > kInfinityBits ? 0x7FC00000 : nearest) >> 16);
  }
};

struct Float16 {
  static constexpr int kBits = 16;
  using Code = uint16_t;

  static float value(Code code) {
    const int32_t size = code & 0x7FFF;
    const int32_t normal = (size << 13) + ((size >= 0x7C00 ? 255 - 31 : 127 - 15) << 23);
    const int32_t subnormal = bits_of(float(size) * 0x1p-24f);
    return float_of((size < 0x400 ? subnormal : normal) | shifted_up(code & 0x8000, 16));
  }

  // 65536 is one step past the largest value, so its code is that of infinity.
  static Code encode(int32_t bits) {
    const int32_t size = bits & kMagnitude;
    const int32_t capped = smaller(size, bits_of(65536.0f));
    return Code(size > kInfinityBits ? 0x7E00 : SmallFloat<16, 10, -14>::encode(capped, bits));
  }
};

}  // namespace
}  // namespace mc2emu
