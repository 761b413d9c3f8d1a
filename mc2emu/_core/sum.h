// The core's one operation: decode some tensors, add them in order, and encode the sum.
//
// With one term it quantizes, dequantizes or casts.
#pragma once

#include <optional>
#include <vector>

#include "encoding.h"

namespace mc2emu {

// `count` consecutive elements of a row-major tensor whose rows are `width` long, from `column`
// of some row on. Groups and packed bytes never span two rows.
struct Extent {
  size_t width;
  size_t column;
  size_t count;
};

template <class Byte>
struct Operand {
  Encoding encoding;
  Byte* data;
  size_t data_size;
  Byte* scales;
  size_t scales_size;
};

struct Sum {
  std::vector<Operand<const uint8_t>> terms;
  Operand<uint8_t> out;
  std::vector<Operand<uint8_t>> copies;  // which get the same bytes as `out`
  Extent extent;
  bool from_zero;                    // start at +0.0, not at the first term
  std::optional<Encoding> rounding;  // a plain dtype, applied after each addition but the last
  std::vector<float> weights;        // none, or under from_zero one that multiplies each term
  Noise noise;                       // of the first element, if `out` rounds stochastically
};

// Throws std::invalid_argument, before it touches memory, if an operand does not fit the extent.
void run(const Sum& sum, KernelFinder find_kernels);

// `count` rows that lie apart in memory. The operand is the first.
template <class Byte>
struct Rows {
  Operand<Byte> first;
  size_t count;
  ptrdiff_t data_stride;
  ptrdiff_t scales_stride = 0;
  const uint8_t* tensor_scales = nullptr;  // a float for each row, if each has its own
  ptrdiff_t tensor_scales_stride = 0;
};

// A sum for each row of `out`, of rows that it picks from the sources.
struct RowSums {
  std::vector<Rows<const uint8_t>> sources;  // whose rows are numbered through
  Rows<uint8_t> out;
  size_t width;
  size_t slots;
  const int64_t* picks;  // `slots` for each row of `out`; a negative one picks nothing
  const float* weights;  // likewise, for sums from +0.0; or null
};

void run(const RowSums& sums, KernelFinder find_kernels);

}  // namespace mc2emu
