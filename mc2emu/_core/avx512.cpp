// The kernel path for x86-64 with AVX-512 F, BW, DQ and VL.
#define MC2EMU_LANES 16

#include "cube.h"
#include "kernels.h"
#include "x86.h"

namespace mc2emu {
namespace {

Run widened(Halves halves) {
  return {{_mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(halves))),
           _mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(halves), 1))}};
}

Halves sign_extended(const uint8_t* data) {
  return Halves(_mm512_cvtepi8_epi16(read<__m256i>(data)));
}

// The lower half of each code, or the upper.
Halves narrowed(const Codes& codes, bool upper = false) {
  const Words pairs = lane_numbers(kEachLane) * 0x40004 + (upper ? 0x30001u : 0x20000u);
  return Halves(
      _mm512_permutex2var_epi16(__m512i(codes.of[0]), __m512i(pairs), __m512i(codes.of[1])));
}

// In a table of 64, by the low 6 bits.
Halves look_up(const uint16_t* table, Halves indices) {
  return Halves(
      _mm512_permutex2var_epi16(read<__m512i>(table), __m512i(indices), read<__m512i>(table + 32)));
}

// kHiF8Codes by binade, from the one below all that round to a value.
struct HiF8Binades {
  static constexpr uint16_t kLowest = 127 - 24;
  // The code of its power of two, how many of four mantissa bits it drops, and half its step.
  alignas(64) uint16_t first[64] = {}, dropped[64] = {}, half[64] = {};

  constexpr HiF8Binades() {
    for (int i = 0; i <= 24 + 15; ++i) {
      const int far = i < 24 ? 24 - i : i - 24;
      first[i] = kHiF8Codes.of[(kLowest + i) << 4];
      dropped[i] = uint16_t(4 - (far < 4) - (far < 8) - (far < 16));
      half[i] = uint16_t(i ? 1 << (dropped[i] - 1) : 0);
    }
  }
};

constexpr HiF8Binades kHiF8Binades;

struct Avx512 : Portable {
  using Portable::shortfall;

  static Doubles to_float64(HalfFloats values) { return _mm512_cvtps_pd(values); }

  static Ints pieces(const uint8_t* first, ptrdiff_t stride) {
    const auto two = [=](const uint8_t* at) {
      return _mm256_set_m128i(read<__m128i>(at + stride), read<__m128i>(at));
    };
    return Ints(_mm512_inserti64x4(_mm512_castsi256_si512(two(first)), two(first + 2 * stride), 1));
  }

  static Doubles multiply_add(double a, Doubles b, Doubles sums) {
    return _mm512_fmadd_pd(_mm512_set1_pd(a), b, sums);
  }

  template <int Bits, bool Signed>
  static Ints codes_of(const uint8_t* data, size_t vector) {
    if constexpr (Bits == 8) {
      const __m128i bytes = read<__m128i>(data + 16 * vector);
      return Ints(Signed ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
    } else {
      return unpacked<Bits, Signed>(data, vector, [](const uint8_t* window, Ints shuffle) {
        return _mm512_shuffle_epi8(Fields<Bits>::kWindow == 8
                                       ? _mm512_set1_epi64(read<long long>(window))
                                       : _mm512_broadcast_i32x4(read<__m128i>(window)),
                                   __m512i(shuffle));
      });
    }
  }

  // The values of a 4-bit type fill one vector, and a permutation looks at the low 4 bits alone.
  template <class E>
  static Run decode(E, const uint8_t* data) {
    static_assert(E::kBits == 4);
    const Words numbers = lane_numbers(kEachLane);
    Run run;
    for (size_t v = 0; v < kVectors; ++v) {
      const __m512i window = _mm512_set1_epi64(read<long long>(data + 8 * v));
      const Words pairs = Words(_mm512_shuffle_epi8(window, __m512i(numbers / 2)));
      const __m512i codes = __m512i(pairs >> numbers % 2 * 4);
      run.of[v] = _mm512_permutexvar_ps(codes, read<__m512>(kValues<E>.of));
    }
    return run;
  }

  template <int Bits, bool Signed, class = std::enable_if_t<Bits != 4>>
  static Run decode(Integer<Bits, Signed>, const uint8_t* data) {
    return {
        {converted(codes_of<Bits, Signed>(data, 0)), converted(codes_of<Bits, Signed>(data, 1))}};
  }

  static Run decode(E5M2, const uint8_t* data) { return widened(sign_extended(data) << 8); }

  static constexpr float shortfall(E4M3) { return kE4M3Shortfall; }

  static Run decode(E4M3, const uint8_t* data) {
    return widened(e4m3_as_float16(sign_extended(data)));
  }

  static Run decode(HiF8, const uint8_t* data) {
    const Halves codes = sign_extended(data);
    const Halves low = look_up(kHiF8Halves.of, codes), high = look_up(kHiF8Halves.of + 64, codes);
    const Halves halves = ((codes & 64) != 0 ? high : low) | (codes & 0x8000);
    return widened(codes == 0xFF80 ? codes : halves);  // which is a NaN as a float16 too
  }

  static Run decode(Float32, const uint8_t* data) { return run_at(data); }

  static Run decode(BFloat16, const uint8_t* data) {
    Run run;
    for (size_t v = 0; v < kVectors; ++v) {
      run.of[v] =
          float_of(shifted_up(Ints(_mm512_cvtepu16_epi32(read<__m256i>(data + 32 * v))), 16));
    }
    return run;
  }

  static Run decode(Float16, const uint8_t* data) {
    return {{_mm512_cvtph_ps(read<__m256i>(data)), _mm512_cvtph_ps(read<__m256i>(data + 32))}};
  }

  static void encode(BFloat16, const Run& run, uint8_t* data) {
    Codes codes;
    for (size_t v = 0; v < kVectors; ++v) {
      const Words bits = Words(run.of[v]);
      const Words half = (bits & 0x10000) != 0 ? Words{} + 0x8000 : Words{} + 0x7FFF;
      codes.of[v] = run.of[v] == run.of[v] ? Ints(bits + half) : Ints{} + 0x7FC00000;
    }
    write(data, narrowed(codes, true));
  }

  static void encode(Float16, const Run& run, uint8_t* data) {
    for (size_t v = 0; v < kVectors; ++v) {
      write(data + 32 * v, _mm512_maskz_cvtps_ph(0xFFFF, run.of[v], _MM_FROUND_TO_NEAREST_INT));
    }
  }

  template <class E>
  static void pack(E, const Codes& codes, uint8_t* data) {
    write_packed<E::kBits>(_mm512_cvtepi16_epi8(__m512i(narrowed(codes))), data);
  }

  // Adding half a step rounds ties away from zero, and may carry into the next binade.
  static void pack(HiF8, const Codes& codes, uint8_t* data) {
    const auto& binades = kHiF8Binades;
    const Halves indices = narrowed(codes), lowest = Halves{} + (HiF8Binades::kLowest << 4);
    Halves size = Halves(_mm512_subs_epu16(__m512i(indices & 0xFFF), __m512i(lowest)));
    size += look_up(binades.half, size >> 4);
    const Halves code =
        look_up(binades.first, size >> 4) | (size & 15) >> look_up(binades.dropped, size >> 4);
    const Halves with_sign = code != 0 ? code | (indices >> 5 & 0x80) : code;
    write(data, _mm512_cvtepi16_epi8(__m512i(with_sign)));
  }
};

}  // namespace

Kernels avx512_kernels(const Encoding& encoding) { return find_kernels<Avx512>(encoding); }
void avx512_multiply(const Product& product, size_t threads) { multiply<Avx512>(product, threads); }

}  // namespace mc2emu
