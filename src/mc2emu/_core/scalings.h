// The two kinds of scale: how one is read, chosen for a group, and divided out.
#pragma once

#include "codec.h"
#include "elements.h"

namespace mc2emu {
namespace {

// KG: a float32 scale.
struct FloatScaling {
  using Code = float;
  static constexpr bool kZeroKeepsSigns = false;

  static float value(Code code) { return code; }

  static Code choose(const Encoding& encoding, int32_t amax) {
    return amax < kInfinityBits ? float_of(amax) / encoding.limit : kNaN;
  }

  static float unscale(float x, Code code) { return x / code; }
};

// MX: a power of two.
struct ExponentScaling {
  using Code = uint8_t;
  // Under code 0 every element becomes a zero of its own sign.
  static constexpr bool kZeroKeepsSigns = true;

  // The NPU shifts the code into an exponent field, so code 0 is +0.0 where OCP has 2^-127.
  static float value(Code code) { return float_of(code << 23 | (code + 1) >> 8 << 22); }

  // The bits of a positive float are an exponent with the mantissa as its fraction. Their
  // difference, rounded up, is then the ceiling of log2(amax / limit). Of the subnormals only the
  // upper half can get a code above 0, and `top` is their bits as if there were one more binade.
  static Code choose(const Encoding& encoding, int32_t amax) {
    constexpr int32_t kMantissa = (1 << 23) - 1;
    const int32_t top = amax + smaller(amax - (1 << 23), 0), limit = bits_of(encoding.limit);
    const int32_t gap = top - (encoding.ceil ? limit - kMantissa : limit & ~kMantissa);
    return Code(amax < kInfinityBits ? smaller(larger((gap >> 23) + 127, 0), 254) : 255);
  }

  // Every reciprocal is exact, that of code 254 as a subnormal, so this rounds as a division does.
  static float unscale(float x, Code code) {
    return x * float_of(larger(shifted_up(254 - code, 23), 1 << 22));
  }
};

}  // namespace
}  // namespace mc2emu
