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

struct Avx2 : Portable {
  using Portable::encode;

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
    for (size_t i = 0; i < kRun; ++i) run[i] *= 256;
  }

  static void decode(Float16, const uint8_t* data, float* run) {
    for (size_t i = 0; i < kRun; i += 8) widen_halves(read<__m128i>(data + 2 * i), run + i);
  }

  static void encode(Float16, const float* run, uint8_t* data) {
    for (size_t i = 0; i < kRun; i += 8) {
      write(data + 2 * i, _mm256_cvtps_ph(_mm256_loadu_ps(run + i), _MM_FROUND_TO_NEAREST_INT));
    }
  }
};

}  // namespace

Codec avx2_codec(const Encoding& encoding) { return find_codec<Avx2>(encoding); }

}  // namespace mc2emu
