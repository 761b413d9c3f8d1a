// The kernel path for x86-64 with AVX2, FMA and F16C.
#define MC2EMU_LANES 8

#include "cube.h"
#include "kernels.h"
#include "x86.h"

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

void widen_upper_bytes(__m128i bytes, Floats* to) {
  to[0] = _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), bytes));
  to[1] = _mm256_cvtph_ps(_mm_unpackhi_epi8(_mm_setzero_si128(), bytes));
}

void widen_halves(__m256i halves, Floats& lower, Floats& upper) {
  lower = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
  upper = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}

// The float16 of each HiFloat8 magnitude: its bits 14 to 7, in rows of 16 for byte shuffles. A
// shuffle gives 0 for a negative index, so each row holds its difference from the one before. Only
// subnormals, in the first row, have lower bits.
struct HiF8Rows {
  uint8_t upper[128] = {}, lower[16] = {};

  constexpr HiF8Rows() {
    const auto& halves = kHiF8Halves.of;
    for (int code = 0; code < 128; ++code) {
      upper[code] = uint8_t((halves[code] ^ (code < 16 ? 0 : halves[code - 16])) >> 7);
      if (code < 16) lower[code] = uint8_t(halves[code] << 1);
    }
  }
};

constexpr HiF8Rows kHiF8Rows;

__m256i look_up(const uint8_t* row, __m256i indices) {
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(row)), indices);
}

struct Avx2 : Portable {
  using Portable::shortfall;

  static Doubles to_float64(HalfFloats values) { return _mm256_cvtps_pd(values); }

  static Ints pieces(const uint8_t* first, ptrdiff_t stride) {
    return Ints(_mm256_set_m128i(read<__m128i>(first + stride), read<__m128i>(first)));
  }

  static Doubles multiply_add(double a, Doubles b, Doubles sums) {
    return _mm256_fmadd_pd(_mm256_set1_pd(a), b, sums);
  }

  template <int Mantissa>
  static Run decode(SmallFloat<4, Mantissa, 0> element, const uint8_t* data) {
    const __m128i pairs = read<__m128i>(data), nibble = _mm_set1_epi8(0xF);
    const __m128i table = upper_bytes<decltype(element)>();
    const __m128i even = _mm_shuffle_epi8(table, _mm_and_si128(pairs, nibble));
    const __m128i odd = _mm_shuffle_epi8(table, _mm_and_si128(_mm_srli_epi16(pairs, 4), nibble));
    Run run;
    widen_upper_bytes(_mm_unpacklo_epi8(even, odd), run.of);
    widen_upper_bytes(_mm_unpackhi_epi8(even, odd), run.of + 2);
    return run;
  }

  template <int Bits, bool Signed>
  static Run decode(Integer<Bits, Signed>, const uint8_t* data) {
    const auto at_top = [](const uint8_t* window, Ints shuffle) {
      return _mm256_shuffle_epi8(_mm256_set1_epi64x(read<long long>(window)), __m256i(shuffle));
    };
    Run run;
    for (size_t v = 0; v < kVectors; ++v) {
      if constexpr (Bits == 8) {
        const __m128i bytes = _mm_cvtsi64_si128(read<long long>(data + 8 * v));
        run.of[v] =
            converted(Ints(Signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes)));
      } else {
        run.of[v] = converted(unpacked<Bits, Signed>(data, v, at_top));
      }
    }
    return run;
  }

  static Run decode(E5M2, const uint8_t* data) {
    Run run;
    for (size_t v = 0; v < kVectors; v += 2)
      widen_upper_bytes(read<__m128i>(data + 8 * v), run.of + v);
    return run;
  }

  static constexpr float shortfall(E4M3) { return kE4M3Shortfall; }

  static Run decode(E4M3, const uint8_t* data) {
    Run run;
    for (size_t v = 0; v < kVectors; v += 2) {
      const Halves codes = Halves(_mm256_cvtepi8_epi16(read<__m128i>(data + 8 * v)));
      widen_halves(__m256i(e4m3_as_float16(codes)), run.of[v], run.of[v + 1]);
    }
    return run;
  }

  static Run decode(HiF8, const uint8_t* data) {
    const __m256i codes = read<__m256i>(data), top = _mm256_set1_epi8(-128);
    const __m256i nan = _mm256_cmpeq_epi8(codes, top), sign = codes & top & ~nan;
    __m256i index = codes & ~top, upper = nan & _mm256_set1_epi8(-4);
    const __m256i lower = look_up(kHiF8Rows.lower, _mm256_add_epi8(index, _mm256_set1_epi8(0x70)));
    for (size_t row = 0; row < 128; row += 16) {
      upper ^= look_up(kHiF8Rows.upper + row, index);
      index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
    }
    // Unpacking works within each half of a vector.
    Run run;
    const auto widen = [&](__m256i magnitudes, __m256i signs, size_t v) {
      widen_halves(_mm256_srli_epi16(magnitudes, 1) | signs, run.of[v], run.of[v + 2]);
    };
    const __m256i zero = _mm256_setzero_si256();
    widen(_mm256_unpacklo_epi8(lower, upper), _mm256_unpacklo_epi8(zero, sign), 0);
    widen(_mm256_unpackhi_epi8(lower, upper), _mm256_unpackhi_epi8(zero, sign), 1);
    return run;
  }

  static Run decode(Float32, const uint8_t* data) { return run_at(data); }

  static Run decode(BFloat16, const uint8_t* data) {
    Run run;
    // Lane i gets bytes 2i and 2i + 1, above two zeros.
    const auto to_top = __m256i(lane_numbers(kEachLane) * 0x02020000 + 0x01008080);
    for (size_t v = 0; v < kVectors; ++v) {
      const __m256i twice = _mm256_broadcastsi128_si256(read<__m128i>(data + 16 * v));
      run.of[v] = Floats(_mm256_shuffle_epi8(twice, to_top));
    }
    return run;
  }

  static Run decode(Float16, const uint8_t* data) {
    Run run;
    for (size_t v = 0; v < kVectors; ++v) run.of[v] = _mm256_cvtph_ps(read<__m128i>(data + 16 * v));
    return run;
  }

  static void encode(BFloat16 element, const Run& run, uint8_t* data) {
    pack(element, encoded(element, run), data);
  }

  static void encode(Float16, const Run& run, uint8_t* data) {
    for (size_t v = 0; v < kVectors; ++v) {
      write(data + 16 * v, _mm256_cvtps_ph(run.of[v], _MM_FROUND_TO_NEAREST_INT));
    }
  }

  // Packing works within each half of a vector.
  template <class E>
  static void pack(E, const Codes& codes, uint8_t* data) {
    const __m256i first = _mm256_packus_epi32(__m256i(codes.of[0]), __m256i(codes.of[1]));
    const __m256i second = _mm256_packus_epi32(__m256i(codes.of[2]), __m256i(codes.of[3]));
    if constexpr (E::kBits == 16) {
      write(data, _mm256_permute4x64_epi64(first, 0xD8));
      write(data + 32, _mm256_permute4x64_epi64(second, 0xD8));
    } else {
      const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
      write_packed<E::kBits>(_mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second), order),
                             data);
    }
  }

  static void pack(HiF8 element, const Codes& codes, uint8_t* data) {
    Portable::pack(element, codes, data);
  }
};

}  // namespace

Kernels avx2_kernels(const Encoding& encoding) { return find_kernels<Avx2>(encoding); }
void avx2_multiply(const Product& product, size_t threads) { multiply<Avx2>(product, threads); }

}  // namespace mc2emu
