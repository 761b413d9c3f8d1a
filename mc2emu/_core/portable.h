// A kernel path is a class that converts one run of elements to and from bytes. This one works on
// any little-endian CPU; the others are subclasses with faster overloads.
#pragma once

#include <type_traits>

#include "elements.h"

namespace mc2emu {
namespace {

// Element i of a run has the bits from i * Bits on. Eight elements are then a whole number of
// bytes.
template <int Bits>
void write_packed(const uint8_t (&codes)[kRun], uint8_t* data) {
  uint64_t words[kRun / 8];
  std::memcpy(words, codes, kRun);
  for (uint64_t& word : words) {
    word = (word & 0x00FF00FF00FF00FF) | (word & 0xFF00FF00FF00FF00) >> (8 - Bits);
    word = (word & 0x0000FFFF0000FFFF) | (word & 0xFFFF0000FFFF0000) >> (16 - 2 * Bits);
    word = (word & 0x00000000FFFFFFFF) | (word & 0xFFFFFFFF00000000) >> (32 - 4 * Bits);
  }
  for (size_t i = 0; i < kRun / 8; ++i) std::memcpy(data + i * Bits, words + i, Bits);
}

// Where `window` bytes that hold those from `first` on can be read without leaving a run.
template <int Bits>
constexpr size_t window_at(size_t first, size_t window) {
  return first + window <= kRun * Bits / 8 ? first : kRun * Bits / 8 - window;
}

template <class E>
Codes encoded(E, const Run& run) {
  Codes codes;
  for (size_t v = 0; v < kVectors; ++v) codes.of[v] = E::encode(bits_of(run.of[v]));
  return codes;
}

struct Portable {
  // The power of two by which decode()'s values are too small.
  template <class E>
  static constexpr float shortfall(E) {
    return 1;
  }

  template <class E>
  static Run decode(E, const uint8_t* data) {
    float run[kRun];
    if constexpr (E::kBits > 8) {
      using Code = typename E::Code;
      for (size_t i = 0; i < kRun; ++i) run[i] = E::value(read<Code>(data + i * sizeof(Code)));
      return read<Run>(run);
    } else {
      const auto value = [&](size_t i) {
        if constexpr (E::kBits == 8) return kValues<E>.of[data[i]];
        const size_t at = window_at<E::kBits>(i / 8 * E::kBits, 8);
        const uint64_t code = read<uint64_t>(data + at) >> (i * E::kBits - 8 * at);
        return kValues<E>.of[code & ((1 << E::kBits) - 1)];
      };
      Run values;
#pragma GCC unroll 8
      for (size_t v = 0; v < kVectors; ++v) values.of[v] = gathered(value, v * kLanes, kEachLane);
      return values;
    }
  }

  // To a 16-bit float.
  template <class E>
  static void encode(E element, const Run& run, uint8_t* data) {
    pack(element, encoded(element, run), data);
  }

  // From what a type's encode() gives.
  template <class E>
  static void pack(E, const Codes& codes, uint8_t* data) {
    int32_t wide[kRun];
    write(wide, codes);
    if constexpr (E::kBits == 16) {
      for (size_t i = 0; i < kRun; ++i) write(data + 2 * i, uint16_t(wide[i]));
    } else {
      uint8_t bytes[kRun];
      for (size_t i = 0; i < kRun; ++i) bytes[i] = uint8_t(wide[i]);
      write_packed<E::kBits>(bytes, data);
    }
  }

  static void pack(HiF8, const Codes& codes, uint8_t* data) {
    int32_t indices[kRun];
    write(indices, codes);
#pragma GCC unroll 8
    for (size_t i = 0; i < kRun; ++i) data[i] = kHiF8Codes.of[indices[i]];
  }

  static Doubles to_float64(HalfFloats values) { return __builtin_convertvector(values, Doubles); }

  // A vector of pieces of 16 bytes, which lie a stride apart.
  static Ints pieces(const uint8_t* first, ptrdiff_t) { return read<Ints>(first); }

  // Only for exact products, so that it does not matter whether it is fused.
  static Doubles multiply_add(double a, Doubles b, Doubles sums) {
#ifdef __FP_FAST_FMA
    for (size_t i = 0; i < kLanes / 2; ++i) sums[i] = __builtin_fma(a, b[i], sums[i]);
    return sums;
#else
    return a * b + sums;
#endif
  }

 private:
  template <class Function, int... Lane>
  static Floats gathered(Function value, size_t first, std::integer_sequence<int, Lane...>) {
    return Floats{value(first + Lane)...};
  }
};

// To a plain dtype.
template <class Path, class E>
void encode_plain(E element, const Run& run, uint8_t* data) {
  if constexpr (std::is_same_v<E, Float32>) {
    for (size_t v = 0; v < kVectors; ++v) write(data + v * sizeof(Floats), run.of[v]);
  } else {
    Path::encode(element, run, data);
  }
}

template <class Path, class E>
Run rounded(E element, const Run& run) {
  uint8_t narrow[sizeof(Run)];
  encode_plain<Path>(element, run, narrow);
  return Path::decode(element, narrow);
}

}  // namespace
}  // namespace mc2emu
