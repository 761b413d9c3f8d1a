// The Cube's matmul, written once for every kernel path. However it is cut for the caches, each sum
// takes its products in order.
#pragma once

#include <memory>

#include "tiles.h"

namespace mc2emu {
namespace {

// Up to this many rows, b is used as it is read.
constexpr size_t kMostThinRows = 18;
// Else this many rows of a stay in the L2 cache, and this many columns of b in L3.
constexpr size_t kPanelRows = 48, kPanelColumns = 2048;

inline size_t whole_squares(size_t count) { return (count + kRun - 1) / kRun * kRun; }

class Buffer {
 public:
  explicit Buffer(size_t count) : lines_(new CacheLine[count / 8]) {}
  double* at(size_t index) const { return reinterpret_cast<double*>(lines_.get()) + index; }

 private:
  struct alignas(64) CacheLine {
    double of[8];
  };
  std::unique_ptr<CacheLine[]> lines_;
};

template <class Path>
void widen(const float* from, size_t count, double* to) {
  for (size_t at = 0; at < count; at += kWide) write(to + at, wide_at<Path>(from + at));
}

// Past its last column a has -0.0 and b +0.0. Their product changes no sum, not even -0.0.
template <class Path, class B>
void widen_rows(const Matrix& a, size_t rows, size_t depth, const Buffer& to) {
  for_squares<Path>(a, rows, depth, true, [&](const Square& square, size_t top, size_t left) {
    for (size_t row = top; row < std::min(rows, top + kRun); ++row) {
      widen<Path>(square.of[row - top], kRun, to.at(row * kPitchOfA<B> + left));
    }
  });
}

// One row of a, and whole squares of b with contiguous lines and its usual block. Decoding a square
// costs as much as its products do, so the next one is decoded and later ones are fetched between
// the products.
template <class Path, class E, bool AreColumns>
[[gnu::flatten]] void multiply_row(const Sums& row, const Lines& b) {
  Square squares[2];
  Square *now = squares, *next = squares + 1;
  read_square<Path, E>(b, 0, 0, false, *now);
  for (size_t line = 0; line < b.count; line += kRun) {
    Fetcher fetcher(b, line + kRun);
    for (size_t at = 0; at < b.length; at += kRun, std::swap(now, next)) {
      const uint8_t* const data =
          at + kRun < b.length ? b.at(line, at + kRun) : b.at((line + kRun) % b.count, 0);
      const size_t k = AreColumns ? at : line, left = AreColumns ? line : at;
      size_t done = 0;
      const auto meanwhile = [&, stride = b.stride] {
        fetcher.fetch(4 * kRun * sizeof(typename E::Code));
        if (done % kLines == 0) decode_lines<Path, E>(data, stride, AreColumns, done, *next);
        done += 4;
      };
      const Sums sums{row.a + k, row.first + left, 0, kRun, usual_block(E::kBits / 8)};
      add_products<Path, 1, kRun / kWide>(sums, now->of[0], meanwhile);
    }
  }
}

template <class Path>
void add_squares(const Sums& all, size_t rows, const Matrix& b, size_t columns) {
  for_squares<Path>(b, all.depth, columns, false, [&](const Square& square, size_t k, size_t left) {
    const Sums part{all.a + k, all.first + left, all.stride, kRun, all.block};
    for_tiles<float>(part, rows, [&](Sums sums, auto own) {
      // Few rows take more columns, or each sum would wait for its last product.
      constexpr size_t kRows = decltype(own)::value;
      constexpr size_t kColumns = std::min(kTileColumns * (kRows == 1   ? 4
                                                           : kRows <= 3 ? 2
                                                                        : 1),
                                           kRun);
      for (size_t i = 0; i < kRun && left + i < columns; i += kColumns, sums.first += kColumns) {
        add_to_columns<Path, kRows, kColumns / kWide>(sums, square.of[0] + i, columns - left - i);
      }
    });
  });
}

template <class Path>
void multiply_thin(const Product& p) {
  const Buffer a(p.m * kPitchOfA<float>);
  for (size_t first = 0; first < p.k; first += kDepth<float>) {
    const size_t depth = std::min(p.k - first, kDepth<float>);
    widen_rows<Path, float>(p.a.from(0, first), p.m, depth, a);
    const auto sums_from = [&](size_t k, size_t column) {
      return Sums{a.at(k), p.sums + column, p.sums_stride, depth - k, p.block};
    };
    const size_t whole_k = depth / kRun * kRun;
    size_t whole_n = 0;
    const Lines whole(p.b.from(first, 0), whole_k, p.n / kRun * kRun);
    const size_t size = size_of(p.b.type);
    if (p.m == 1 && whole.count && whole.length && size_t(whole.step) == size &&
        p.block == usual_block(size)) {
      whole_n = p.n / kRun * kRun;
      with_element(p.b.type, [&](auto e) {
        using E = decltype(e);
        return whole.are_columns ? multiply_row<Path, E, true> : multiply_row<Path, E, false>;
      })(sums_from(0, 0), whole);
      add_squares<Path>(sums_from(whole_k, 0), 1, p.b.from(first + whole_k, 0), whole_n);
    }
    add_squares<Path>(sums_from(0, whole_n), p.m, p.b.from(first, whole_n), p.n - whole_n);
  }
}

template <class Path>
void multiply_panels(const Product& p, size_t panel_columns) {
  const size_t deepest = whole_squares(std::min(p.k, kDepth<double>));
  const Buffer a(std::min(p.m, kPanelRows) * kPitchOfA<double>);
  const Buffer b(deepest * whole_squares(std::min(p.n, panel_columns)));
  const auto pack = [&](const Square& square, size_t k, size_t left) {
    for (size_t strip = 0; strip < kRun; strip += kTileColumns) {
      double* const to = b.at((left + strip) * deepest + k * kTileColumns);
      for (size_t i = 0; i < kRun; ++i) {
        widen<Path>(square.of[i] + strip, kTileColumns, to + i * kTileColumns);
      }
    }
  };
  for (size_t left = 0; left < p.n; left += panel_columns) {
    const size_t columns = std::min(p.n - left, panel_columns);
    for (size_t first = 0; first < p.k; first += kDepth<double>) {
      const size_t depth = std::min(p.k - first, kDepth<double>);
      for_squares<Path>(p.b.from(first, left), depth, columns, false, pack);
      for (size_t top = 0; top < p.m; top += kPanelRows) {
        const size_t rows = std::min(p.m - top, kPanelRows);
        widen_rows<Path, double>(p.a.from(top, first), rows, depth, a);
        for (size_t column = 0; column < columns; column += kTileColumns) {
          float* const corner = p.sums + top * p.sums_stride + left + column;
          const Sums all{a.at(0), corner, p.sums_stride, depth, p.block};
          for_tiles<double>(all, rows, [&](const Sums& sums, auto own) {
            constexpr size_t kRows = decltype(own)::value, kBytes = kTileColumns * sizeof(float);
            for (size_t row = 0; row < kRows; ++row) {
              prefetch(reinterpret_cast<uintptr_t>(sums.first + row * sums.stride) + kBytes,
                       kBytes);
            }
            add_to_columns<Path, kRows, kTileVectors>(sums, b.at(column * deepest),
                                                      columns - column);
          });
        }
      }
    }
  }
}

// One thread's part of a product. The threads divide the cache among their panels.
template <class Path>
void multiply(const Product& p, size_t threads) {
  if (p.m <= kMostThinRows) return multiply_thin<Path>(p);
  // With few rows, each panel of b is used little, and had better stay in L2.
  const size_t columns = p.m <= 2 * kPanelRows ? 0 : whole_squares(kPanelColumns / threads);
  multiply_panels<Path>(p, std::max<size_t>(columns, 128));
}

}  // namespace
}  // namespace mc2emu
