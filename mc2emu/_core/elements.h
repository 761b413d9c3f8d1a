// The element types: the value of a code, and the code nearest to a value.
//
// Everything is branch-free, so that it works on vectors. A scaled type's encode() is given the
// bits of a finite magnitude within its range, and any bits with the value's sign. Its step() is
// the bits of the distance between the two values around that magnitude, always a power of two.
#pragma once

#include "vectors.h"

namespace mc2emu {
namespace {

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
  static constexpr int kDropped = 23 - Mantissa;  // of a float32's mantissa
  static constexpr int32_t kSmallestNormal = (127 + MinExponent) << 23;

  static constexpr float value(int code) {
    const int field = (code & (kSign - 1)) >> Mantissa;
    const int steps = (code & ((1 << Mantissa) - 1)) | (field ? 1 << Mantissa : 0);
    const float size =
        float(steps) * power_of_two((field ? field - 1 : 0) + MinExponent - Mantissa);
    return code & kSign ? -size : size;
  }

  // Adding a float whose last place equals the target's makes the FPU round, ties to even.
  template <class I>
  static I adder_for(I size) {
    return larger(size & kInfinityBits, kSmallestNormal) + (kDropped << 23);
  }

  // The code of a magnitude, from the bits of its sum with its adder.
  template <class I>
  static I code_of(I sum, I adder) {
    return sum - adder + ((adder - (kSmallestNormal + (kDropped << 23))) >> kDropped);
  }

  template <class I>
  static I encode(I size, I sign) {
    const I adder = adder_for(size);
    return code_of(bits_of(float_of(size) + float_of(adder)), adder) | ((sign >> 31) & kSign);
  }

  static Ints step(Ints size) {
    return larger(size & kInfinityBits, kSmallestNormal) - (Mantissa << 23);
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

// Two's complement, or else unsigned with a zero point or a minimum for each group.
template <int Bits, bool Signed>
struct Integer {
  static constexpr int kBits = Bits;

  static constexpr float value(int code) {
    return float(!Signed || code < 1 << (Bits - 1) ? code : code - (1 << Bits));
  }

  // Around 1.5 * 2^23 the last place is 1, and the low bits are the two's complement.
  static Ints encode(Ints size, Ints sign) {
    const Ints bits = Signed ? size | (sign & ~kMagnitude) : size;
    return bits_of(float_of(bits) + 0x1.8p23f) & ((1 << Bits) - 1);
  }

  static Ints step(Ints) { return Ints{} + bits_of(1.0f); }
};

using Int8 = Integer<8, true>;

template <class E>
constexpr bool kAsymmetric = false;
template <int Bits>
constexpr bool kAsymmetric<Integer<Bits, false>> = true;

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

  // This is an index into kHiF8Codes, which each kernel path looks up in its own way.
  static Ints encode(Ints size, Ints sign) { return size >> 19 | ((sign >> 31) & 1 << 12); }

  // A comparison of vectors gives -1 where it holds.
  static Ints step(Ints size) {
    const Ints exponent = larger((size >> 23) - 127, -22), far = larger(exponent, -exponent);
    return (exponent + 127 + (far < 4) + (far < 8) + (far < 16)) << 23;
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

// The plain dtypes. Their encode() takes any float32.
struct Float32 {
  static constexpr int kBits = 32;
  using Code = int32_t;

  static float value(Code code) { return float_of(code); }
  static int32_t encode(int32_t bits) { return bits; }
};

struct BFloat16 {
  static constexpr int kBits = 16;
  using Code = uint16_t;

  static float value(Code code) { return float_of(shifted_up(code, 16)); }

  template <class I>
  static I encode(I bits) {
    const I safe = (bits & kMagnitude) > kInfinityBits ? I{} + 0x7FC00000 : bits;
    return (safe + 0x7FFF + (safe >> 16 & 1)) >> 16 & 0xFFFF;
  }
};

struct Float16 {
  static constexpr int kBits = 16;
  using Code = uint16_t;
  using Finite = SmallFloat<16, 10, -14>;

  static float value(Code code) {
    const int32_t size = code & 0x7FFF;
    const int32_t normal = (size << 13) + ((size >= 0x7C00 ? 255 - 31 : 127 - 15) << 23);
    const int32_t subnormal = bits_of(float(size) * 0x1p-24f);
    return float_of((size < 0x400 ? subnormal : normal) | shifted_up(code & 0x8000, 16));
  }

  // 65536 is one step past the largest value, so its code is that of infinity.
  template <class I>
  static I encode(I bits) {
    const I size = bits & kMagnitude, capped = smaller(size, bits_of(65536.0f));
    return size > kInfinityBits ? I{} + 0x7E00 : Finite::encode(capped, bits);
  }
};

}  // namespace
}  // namespace mc2emu
