// What the AVX2 and AVX-512 paths share.
//
// They replace the portable table look-ups. A small float is moved into the fields of a float16,
// which the CPU widens exactly and at full speed, subnormals included.
#pragma once

// GCC 12 warns of the undefined vectors within its own AVX-512 intrinsics (its bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "portable.h"

namespace mc2emu {
namespace {

using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));

constexpr float kE4M3Shortfall = 256;

// A sign-extended code shifted up by 7 is the float16 of its value / 256, but for a copy of the
// sign in bit 14. Adding one to the code carries into that bit for NaN alone, so one XOR both
// clears the copy and gives NaN a full exponent.
inline Halves e4m3_as_float16(Halves codes) {
  const Halves moved = codes << 7;
  return moved ^ ((moved + (1 << 7)) & 1 << 14);
}

// The float16 of each HiFloat8 magnitude.
struct HiF8Halves {
  alignas(64) uint16_t of[128] = {};

  constexpr HiF8Halves() {
    for (int code = 0; code < 128; ++code) {
      float value = kValues<HiF8>.of[code];
      int binades = 0;
      if (value != kInfinity) {
        for (value *= 0x1p14f; value >= 2; value /= 2) ++binades;
      }
      of[code] = uint16_t(value == kInfinity ? 0x7C00 : (binades << 10) + int(value * 1024));
    }
  }
};

constexpr HiF8Halves kHiF8Halves;

// How each lane gets its element from a window of bytes that is repeated across the vector: a byte
// shuffle brings the two bytes that hold it to the top of the lane, and a shift then the element.
template <int Bits>
struct Fields {
  static constexpr size_t kWindow = kLanes * Bits > 64 ? 16 : 8;
  alignas(64) uint32_t bytes[kRun] = {}, shifts[kRun] = {};

  static constexpr size_t window(size_t vector) {
    return window_at<Bits>(vector * kLanes * Bits / 8, kWindow);
  }

  constexpr Fields() {
    for (size_t i = 0; i < kRun; ++i) {
      const auto last = uint32_t((i + 1) * Bits - 1 - 8 * window(i / kLanes));
      bytes[i] = last / 8 << 24 | (last / 8 - (last >= 8)) << 16;
      shifts[i] = 7 - last % 8;
    }
  }
};

template <int Bits>
constexpr Fields<Bits> kFields;

// `at_top` is given a vector's window and shuffle, and returns what the shuffle gives.
template <int Bits, bool Signed, class Shuffle>
Ints unpacked(const uint8_t* data, size_t vector, Shuffle at_top) {
  const auto& fields = kFields<Bits>;
  const Ints shuffle = read<Ints>(fields.bytes + vector * kLanes);
  const Words top = Words(at_top(data + fields.window(vector), shuffle))
                    << read<Words>(fields.shifts + vector * kLanes);
  return Signed ? Ints(top) >> (32 - Bits) : Ints(top >> (32 - Bits));
}

// Packs a run of codes, one in each byte.
template <int Bits>
void write_packed(__m256i codes, uint8_t* data) {
  if constexpr (Bits == 8) {
    write(data, codes);
  } else {
    const __m256i twos = _mm256_maddubs_epi16(_mm256_set1_epi16(short(1 | 256 << Bits)), codes);
    if constexpr (Bits == 4) {
      write(data,
            _mm_packus_epi16(_mm256_castsi256_si128(twos), _mm256_extracti128_si256(twos, 1)));
    } else {
      const __m256i fours = _mm256_madd_epi16(twos, _mm256_set1_epi32(1 | 65536 << 2 * Bits));
      const __m256i eights = (fours & _mm256_set1_epi64x(0xFFFFFFFF)) |
                             _mm256_slli_epi64(_mm256_srli_epi64(fours, 32), 4 * Bits);
      // A word's spare bytes are overwritten by the next, where they stay within the run.
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) {
        const long long word = eights[i];
        std::memcpy(data + i * Bits, &word, i * Bits + 8 <= 4 * Bits ? 8 : Bits);
      }
    }
  }
}

}  // namespace
}  // namespace mc2emu
