// A matmul in the Cube's order. The "npu" device's library includes this too, and calls the core.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mc2emu {

enum class Real { Float32, Float16, BFloat16 };

constexpr size_t size_of(Real type) { return type == Real::Float32 ? 4 : 2; }

// The block of operands whose elements have this size.
constexpr size_t usual_block(size_t size) { return size == 4 ? 4 : 16; }

// Strides are in bytes, and may be anything.
struct Matrix {
  const uint8_t* data;
  Real type;
  ptrdiff_t row_stride;
  ptrdiff_t column_stride;

  Matrix from(size_t row, size_t column) const {
    const ptrdiff_t offset = ptrdiff_t(row) * row_stride + ptrdiff_t(column) * column_stride;
    return {data + offset, type, row_stride, column_stride};
  }
};

// sums += a @ b. Along k, each block of products is added to its sum in float64, one by one, and
// the sum is then rounded to float32.
struct Product {
  Matrix a, b;
  float* sums;
  size_t sums_stride;  // in elements, from row to row
  size_t m, k, n;
  size_t block;  // 4 or 16
};

using Multiply = void (*)(const Product&, size_t threads);

// Each kernel path's does the part of one among `threads` threads.
void portable_multiply(const Product&, size_t threads);
void avx2_multiply(const Product&, size_t threads);
void avx512_multiply(const Product&, size_t threads);

// Starts up to `threads` - 1 threads. Every NaN comes out as the positive quiet one.
void run(const Product&, size_t threads, Multiply);

}  // namespace mc2emu
