// Adds products to a tile of sums, which stay in registers.
//
// A product of two float32 is exact in float64, so a fused multiply-add changes no bit.
#pragma once

#include "squares.h"

namespace mc2emu {
namespace {

constexpr size_t kWide = kLanes / 2;  // float64 in a vector
// A tile takes 12 of 16 registers, or with AVX-512 24 of 32.
constexpr size_t kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2;
constexpr size_t kTileColumns = kTileVectors * kWide;

// b is either a square as it was read (float), or a strip of a tile's width that was widened
// (double) and stays in the L1 cache. These are the columns of a that are widened at once for each.
template <class B>
constexpr size_t kDepth = std::is_same_v<B, float> ? 4096 : 2048 / std::max<size_t>(kLanes, 8);
// The 8 puts a's rows into different cache sets.
template <class B>
constexpr size_t kPitchOfA = kDepth<B> + 8;
template <class B>
constexpr size_t kPitchOfB = std::is_same_v<B, float> ? kRun : kTileColumns;

template <class Path>
Doubles wide_at(const float* values) {
  return Path::to_float64(read<HalfFloats>(values));
}

template <class Path>
Doubles wide_at(const double* values) {
  return read<Doubles>(values);
}

inline HalfFloats to_float32(Doubles values) { return __builtin_convertvector(values, HalfFloats); }

// Sums, and the rows of a whose products they take. Both have room for whole blocks.
struct Sums {
  const double* a;
  float* first;
  size_t stride;
  size_t depth, block;
};

// `meanwhile` is called before every four products of a sum.
template <class Path, size_t Rows, size_t Vectors, class B, class Meanwhile>
void add_products(const Sums& sums, const B* b, Meanwhile meanwhile) {
  constexpr size_t kCount = Rows * Vectors;
  const auto at = [&](size_t i) {
    return sums.first + i / Vectors * sums.stride + i % Vectors * kWide;
  };
  Doubles own[kCount];
#pragma GCC unroll 24
  for (size_t i = 0; i < kCount; ++i) own[i] = wide_at<Path>(at(i));
  for (const double *a = sums.a, *const end = a + sums.depth;;) {
    const double* const next_block = a + sums.block;
    do {
      meanwhile();
#pragma GCC unroll 4
      for (size_t step = 0; step < 4; ++step, ++a, b += kPitchOfB<B>) {
#pragma GCC unroll 24
        for (size_t i = 0; i < kCount; ++i) {
          const Doubles right = wide_at<Path>(b + i % Vectors * kWide);
          own[i] = Path::multiply_add(a[i / Vectors * kPitchOfA<B>], right, own[i]);
        }
      }
    } while (a < next_block);
    if (a >= end) break;
#pragma GCC unroll 24
    for (size_t i = 0; i < kCount; ++i) own[i] = Path::to_float64(to_float32(own[i]));
  }
#pragma GCC unroll 24
  for (size_t i = 0; i < kCount; ++i) write(at(i), to_float32(own[i]));
}

// The same for sums that may have fewer columns than their vectors hold.
template <class Path, size_t Rows, size_t Vectors, class B>
[[gnu::noinline, gnu::flatten]] void add_to_columns(const Sums& sums, const B* b, size_t columns) {
  constexpr size_t kColumns = Vectors * kWide;
  if (columns >= kColumns) return add_products<Path, Rows, Vectors>(sums, b, [] {});
  float padded[Rows][kColumns] = {};
  for (size_t i = 0; i < Rows; ++i) std::copy_n(sums.first + i * sums.stride, columns, padded[i]);
  add_to_columns<Path, Rows, Vectors>({sums.a, padded[0], kColumns, sums.depth, sums.block}, b,
                                      kColumns);
  for (size_t i = 0; i < Rows; ++i) std::copy_n(padded[i], columns, sums.first + i * sums.stride);
}

// Calls `use` with each tile of `rows` rows, and how many it has as a constant.
template <class B, size_t Rows = kTileRows, class Use>
void for_tiles(Sums sums, size_t rows, Use use) {
  for (; rows >= Rows; rows -= Rows) {
    use(sums, std::integral_constant<size_t, Rows>{});
    sums.a += Rows * kPitchOfA<B>;
    sums.first += Rows * sums.stride;
  }
  if constexpr (Rows > 1) for_tiles<B, Rows - 1>(sums, rows, use);
}

}  // namespace
}  // namespace mc2emu
