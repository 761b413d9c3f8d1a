// Reads a matrix in squares of float32, whatever its type and strides.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "portable.h"
#include "product.h"

namespace mc2emu {
namespace {

struct Square {
  alignas(64) float of[kRun][kRun];
};

// A line is a row or a column, whichever is contiguous. This many are decoded at once.
constexpr size_t kLines = std::max<size_t>(kLanes, 8);

template <class Path, class E>
void decode_rows(const uint8_t* data, ptrdiff_t stride, float (*rows)[kRun]) {
#pragma GCC unroll 8
  for (size_t row = 0; row < kLines; ++row, data += stride) {
    const Run run = Path::decode(E{}, data);
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) write(rows[row] + v * kLanes, run.of[v]);
  }
}

// Within each four lanes, the lower or the upper two of a in turn with those of b.
template <int Upper, int... Lane>
Ints zipped(Ints a, Ints b, std::integer_sequence<int, Lane...>) {
  constexpr auto from = [](int lane) {
    return lane / 4 * 4 + Upper * 2 + lane % 4 / 2 + lane % 2 * int(kLanes);
  };
#ifdef __clang__
  return __builtin_shufflevector(a, b, from(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{from(Lane)...});
#endif
}

// Transposes words of 32 bits. A vector takes four from each of several columns, so that no word
// has to leave its four lanes.
template <class Path, class E>
void decode_columns(const uint8_t* data, ptrdiff_t stride, size_t first, Square& square) {
  for (size_t at = first; at < first + kLines; at += kLanes, data += ptrdiff_t{kLanes} * stride) {
#pragma GCC unroll 8
    for (size_t word = 0; word < kRun * E::kBits / 32; word += 4) {
      Ints in[4];
      for (int i = 0; i < 4; ++i) in[i] = Path::pieces(data + i * stride + 4 * word, 4 * stride);
      for (int round = 0; round < 2; ++round) {
        const Ints a = in[0], b = in[1], c = in[2], d = in[3];
        in[0] = zipped<0>(a, c, kEachLane), in[1] = zipped<1>(a, c, kEachLane);
        in[2] = zipped<0>(b, d, kEachLane), in[3] = zipped<1>(b, d, kEachLane);
      }
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) {
        if constexpr (std::is_same_v<E, BFloat16>) {
          write(square.of[2 * (word + i)] + at, shifted_up(in[i], 16));
          write(square.of[2 * (word + i) + 1] + at, in[i] & ~0xFFFF);
        } else {
          write(square.of[word + i] + at, in[i]);
        }
      }
    }
  }
}

// Decodes the lines from `first` on, of a square that starts at `data`.
template <class Path, class E>
void decode_lines(const uint8_t* data, ptrdiff_t stride, bool are_columns, size_t first,
                  Square& square) {
  data += ptrdiff_t(first) * stride;
  if (!are_columns) return decode_rows<Path, E>(data, stride, square.of + first);
  if constexpr (std::is_same_v<E, Float16>) {
    alignas(64) float wide[kLines][kRun];
    decode_rows<Path, E>(data, stride, wide);
    decode_columns<Path, Float32>(reinterpret_cast<uint8_t*>(wide), sizeof wide[0], first, square);
  } else {
    decode_columns<Path, E>(data, stride, first, square);
  }
}

// A matrix in the order of memory.
struct Lines {
  Lines(const Matrix& x, size_t rows, size_t columns)
      : are_columns(std::abs(x.row_stride) < std::abs(x.column_stride)),
        count(are_columns ? columns : rows),
        length(are_columns ? rows : columns),
        data(x.data),
        stride(are_columns ? x.column_stride : x.row_stride),
        step(are_columns ? x.row_stride : x.column_stride) {}

  const uint8_t* at(size_t line, size_t element) const {
    return data + ptrdiff_t(line) * stride + ptrdiff_t(element) * step;
  }

  bool are_columns;
  size_t count, length;
  const uint8_t* data;
  ptrdiff_t stride, step;  // in bytes, from line to line and within one
};

// The CPU does not follow the streams of a whole square by itself. So the lines of the squares
// below are fetched in turn, as fast as those above are read.
class Fetcher {
 public:
  Fetcher(const Lines& lines, size_t first)
      : line_(reinterpret_cast<uintptr_t>(lines.data) + first * size_t(lines.stride)),
        stride_(size_t(lines.stride)),
        bytes_(lines.length * size_t(lines.step)) {}

  void fetch(size_t bytes) {
    for (size_t done = 0; done < bytes; done += 256) {
      prefetch(line_ + offset_, 128);
      prefetch(line_ + offset_ + 128, 128);
      if ((offset_ += 256) >= bytes_) offset_ = 0, line_ += stride_;
    }
  }

 private:
  uintptr_t line_;
  size_t stride_, bytes_, offset_ = 0;
};

// Where the matrix ends within the square, the rest is zeros.
template <class Path, class E>
[[gnu::flatten]] void read_square(const Lines& lines, size_t line, size_t first,
                                  bool negative_zeros, Square& square) {
  using Code = typename E::Code;
  const size_t count = std::min(lines.count - line, kRun);
  const size_t length = std::min(lines.length - first, kRun);
  const bool contiguous = lines.step == sizeof(Code);
  const uint8_t* data = lines.at(line, first);
  ptrdiff_t stride = lines.stride;
  Code padded[kRun][kRun];
  if (count < kRun || length < kRun || !contiguous) {
    const auto zero = Code(uint32_t{negative_zeros} << (E::kBits - 1));
    for (auto& codes : padded) std::fill_n(codes, kRun, zero);
    for (size_t i = 0; i < count; ++i) {
      if (contiguous) std::memcpy(padded[i], lines.at(line + i, first), length * sizeof(Code));
      for (size_t j = 0; j < length && !contiguous; ++j) {
        padded[i][j] = read<Code>(lines.at(line + i, first + j));
      }
    }
    data = reinterpret_cast<const uint8_t*>(padded);
    stride = sizeof padded[0];
  }
  for (size_t i = 0; i < kRun; i += kLines) {
    decode_lines<Path, E>(data, stride, lines.are_columns, i, square);
  }
}

template <class Function>
auto with_element(Real type, Function function) {
  if (type == Real::Float32) return function(Float32{});
  return type == Real::Float16 ? function(Float16{}) : function(BFloat16{});
}

// Calls `use` with each square of a matrix and its first row and column, in the order of memory.
template <class Path, class Use>
void for_squares(const Matrix& x, size_t rows, size_t columns, bool negative_zeros, Use use) {
  const auto read_one = with_element(x.type, [](auto e) { return read_square<Path, decltype(e)>; });
  const Lines lines(x, rows, columns);
  Square square;
  for (size_t line = 0; line < lines.count; line += kRun) {
    Fetcher fetcher(lines, line + kRun);
    for (size_t at = 0; at < lines.length; at += kRun) {
      if (line + kRun < lines.count) fetcher.fetch(kRun * kRun * size_of(x.type));
      read_one(lines, line, at, negative_zeros, square);
      use(square, lines.are_columns ? at : line, lines.are_columns ? line : at);
    }
  }
}

}  // namespace
}  // namespace mc2emu
