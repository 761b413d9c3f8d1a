// The kernel path for x86-64 with AVX2 and F16C.
//
// It replaces the table look-ups, which do not vectorize: a small float is moved into the fields
// of a float16, which the CPU widens exactly and at full speed, subnormals included.
#include <immintrin.h>

#include "kernels.h"

namespace mc2emu {
namespace {

// The upper byte of each code's float16. That is all of it: a 4-bit value has no more mantissa.
template <class E>
__m128i upper_bytes() {
  static_assert(E::kBits == 4);
  struct Table {
    uint8_t of[16] = {};
    constexpr Table() {
      for (int code = 0; code < 16; ++code) {
        const float value = kValues<E>.of[code];
        while (kValues<E5M2>.of[of[code]] != (value < 0 ? -value : value)) ++of[code];
        of[code] |= uint8_t(code >> 3 << 7);
      }
    }
  };
  static constexpr Table kTable;
  return read<__m128i>(kTable.of);
}

void widen_halves(__m128i halves, float* to) { _mm256_storeu_ps(to, _mm256_cvtph_ps(halves)); }

void widen_upper_bytes(__m128i bytes, float* to) {
  widen_halves(_mm_unpacklo_epi8(_mm_setzero_si128(), bytes), to);
  widen_halves(_mm_unpackhi_epi8(_mm_setzero_si128(), bytes), to + 8);
}

// The float16 of each HiFloat8 magnitude: its bits 14 to 7, in rows of 16 for byte shuffles. A
// shuffle gives 0 for a negative index, so each row holds its difference from the one before. Only
// subnormals, in the first row, have lower bits.
struct HiF8Rows {
  uint8_t upper[128] = {}, lower[16] = {};

  constexpr HiF8Rows() {
    for (int code = 0; code < 128; ++code) {
      upper[code] = uint8_t((float16(code) ^ (code < 16 ? 0 : float16(code - 16))) >> 7);
      if (code < 16) lower[code] = uint8_t(float16(code) << 1);
    }
  }

  static constexpr int float16(int code) {
    float value = kValues<HiF8>.of[code] * 0x1p14f;
    if (value == kInfinity) return 0x7C00;
    int binades = 0;
    for (; value >= 2; value /= 2) ++binades;
    return (binades << 10) + int(value * 1024);
  }
};

constexpr HiF8Rows kHiF8Rows;

__m256i look_up(const uint8_t* row, __m256i indices) {
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(row)), indices);
}

struct Avx2 : Portable {
  using Portable::encode;
  using Portable::shortfall;

  template <class E>
  static void decode(E element, const uint8_t* data, float* run) {
    if constexpr (E::kBits == 4) {
      const __m128i pairs = read<__m128i>(data), nibble = _mm_set1_epi8(0xF);
      const __m128i table = upper_bytes<E>();
      const __m128i even = _mm_shuffle_epi8(table, _mm_and_si128(pairs, nibble));
      const __m128i odd = _mm_shuffle_epi8(table, _mm_and_si128(_mm_srli_epi16(pairs, 4), nibble));
      widen_upper_bytes(_mm_unpacklo_epi8(even, odd), run);
      widen_upper_bytes(_mm_unpackhi_epi8(even, odd), run + 16);
    } else {
      Portable::decode(element, data, run);
    }
  }

  static void decode(Int8, const uint8_t* data, float* run) {
    for (size_t i = 0; i < kRun; i += 8) {
      const __m128i bytes = _mm_cvtsi64_si128(read<long long>(data + i));
      _mm256_storeu_ps(run + i, _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes)));
    }
  }

  static void decode(E5M2, const uint8_t* data, float* run) {
    for (size_t i = 0; i < kRun; i += 16) widen_upper_bytes(read<__m128i>(data + i), run + i);
  }

  static constexpr float shortfall(E4M3) { return 256; }

  // A sign-extended code shifted up by 7 is the float16 of its value / 256, but for a copy of the
  // sign in bit 14. Adding one to the code carries into that bit for NaN alone, so one XOR both
  // clears the copy and gives NaN a full exponent.
  static void decode(E4M3, const uint8_t* data, float* run) {
    for (size_t i = 0; i < kRun; i += 16) {
      const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(data + i)), 7);
      const __m256i carried = _mm256_add_epi16(moved, _mm256_set1_epi16(1 << 7));
      const __m256i halves =
          _mm256_xor_si256(moved, _mm256_and_si256(carried, _mm256_set1_epi16(1 << 14)));
      widen_halves(_mm256_castsi256_si128(halves), run + i);
      widen_halves(_mm256_extracti128_si256(halves, 1), run + i + 8);
    }
  }

  static void decode(HiF8, const uint8_t* data, float* run) {
    const __m256i codes = read<__m256i>(data), top = _mm256_set1_epi8(-128);
    const __m256i nan = _mm256_cmpeq_epi8(codes, top), sign = codes & top & ~nan;
    __m256i index = codes & ~top, upper = nan & _mm256_set1_epi8(-4);
    const __m256i lower = look_up(kHiF8Rows.lower, _mm256_add_epi8(index, _mm256_set1_epi8(0x70)));
    for (size_t row = 0; row < 128; row += 16) {
      upper ^= look_up(kHiF8Rows.upper + row, index);
      index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
    }
    // Unpacking works within each half of a vector.
    const auto widen = [](__m256i magnitudes, __m256i signs, float* to) {
      const __m256i halves = _mm256_srli_epi16(magnitudes, 1) | signs;
      widen_halves(_mm256_castsi256_si128(halves), to);
      widen_halves(_mm256_extracti128_si256(halves, 1), to + 16);
    };
    const __m256i zero = _mm256_setzero_si256();
    widen(_mm256_unpacklo_epi8(lower, upper), _mm256_unpacklo_epi8(zero, sign), run);
    widen(_mm256_unpackhi_epi8(lower, upper), _mm256_unpackhi_epi8(zero, sign), run + 8);
  }

  static void decode(Float16, const uint8_t* data, float* run) {
    for (size_t i = 0; i < kRun; i += 8) widen_halves(read<__m128i>(data + 2 * i), run + i);
  }

  static void encode(Float16, const float* run, uint8_t* data) {
    for (size_t i = 0; i < kRun; i += 8) {
      write(data + 2 * i, _mm256_cvtps_ph(_mm256_loadu_ps(run + i), _MM_FROUND_TO_NEAREST_INT));
    }
  }

  template <class E>
  static void pack(E, const int32_t* run, uint8_t* data) {
    const __m256i first = _mm256_packus_epi32(read<__m256i>(run), read<__m256i>(run + 8));
    const __m256i second = _mm256_packus_epi32(read<__m256i>(run + 16), read<__m256i>(run + 24));
    const __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second),
                                                      _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    if constexpr (E::kBits == 4) {
      const __m256i pairs = _mm256_maddubs_epi16(bytes, _mm256_set1_epi16(0x1001));
      write(data,
            _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1)));
    } else {
      write(data, bytes);
    }
  }

  static void pack(HiF8 element, const int32_t* run, uint8_t* data) {
    Portable::pack(element, run, data);
  }

  // Eight runs at a time, so that their lanes are folded together and end in one vector.
  static void largest_magnitudes(const float* tile, size_t runs, int32_t* largest) {
    const auto of_run = [](const float* run) {
      const auto part = [&](size_t at) {
        return read<__m256i>(run + at) & _mm256_set1_epi32(kMagnitude);
      };
      return _mm256_max_epi32(_mm256_max_epi32(part(0), part(8)),
                              _mm256_max_epi32(part(16), part(24)));
    };
    const auto of_two = [&](const float* first) {
      const __m256i a = of_run(first), b = of_run(first + kRun);
      return _mm256_max_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    };
    const auto of_four = [&](const float* first) {
      const __m256i a = of_two(first), b = of_two(first + 2 * kRun);
      return _mm256_max_epi32(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
    };
    for (; runs >= 8; runs -= 8, tile += 8 * kRun, largest += 8) {
      const __m256i a = of_four(tile), b = of_four(tile + 4 * kRun);
      write(largest, _mm256_max_epi32(_mm256_permute2x128_si256(a, b, 0x20),
                                      _mm256_permute2x128_si256(a, b, 0x31)));
    }
    Portable::largest_magnitudes(tile, runs, largest);
  }
};

}  // namespace

Codec avx2_codec(const Encoding& encoding) { return find_codec<Avx2>(encoding); }

}  // namespace mc2emu
