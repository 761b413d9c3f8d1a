// Walks the operands of a sum tile by tile, and pads the ragged ends of rows for the kernels.
#include "sum.h"

#include <algorithm>
#include <cfenv>
#include <cstring>
#include <stdexcept>

namespace mc2emu {
namespace {

size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }

// Another library in the process may have asked the CPU to flush subnormals or round otherwise.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

// An operand's position, which moves on as tiles are read or written.
template <class Byte>
class Cursor {
 public:
  Cursor(const Operand<Byte>& operand, const Extent& extent, CodecFinder find_codec)
      : operand_(operand), codec_(find_codec(operand.encoding)) {
    const size_t end = extent.column + extent.count;
    const size_t rows = end / extent.width, last = end % extent.width;
    if (scaled() && (extent.column % group() || last % group())) {
      throw std::invalid_argument("the extent cuts a group");
    }
    const auto spanned = [&](auto bytes) {
      return rows * (this->*bytes)(extent.width) + (this->*bytes)(last) -
             (this->*bytes)(extent.column);
    };
    if (operand.data_size != spanned(&Cursor::data_bytes) ||
        operand.scales_size != spanned(&Cursor::scale_bytes)) {
      throw std::invalid_argument("a buffer's size does not match the extent");
    }
  }

  // Whether rows of this width can be taken as one long row.
  bool joins(size_t width) const { return !scaled() || width % group() == 0; }

  void load(float* tile, size_t count, Onto how, float weight) {
    const Load kernel = codec_.load[how];
    const size_t whole = count / kRun * kRun;
    kernel(operand_.encoding, operand_.data, operand_.scales, tile, whole, weight);
    if (whole < count) {
      uint8_t padded[kRun * sizeof(float)] = {}, scales[kRun] = {};
      std::memcpy(padded, operand_.data + data_bytes(whole), data_bytes(count - whole));
      std::copy(operand_.scales + whole / group() * codec_.scale_bytes,
                operand_.scales + scale_bytes(count), scales);
      kernel(operand_.encoding, padded, scales, tile + whole, kRun, weight);
    }
    advance(count);
  }

  void store(float* tile, size_t count) {
    const size_t unit = std::max(group(), kRun), whole = count / unit * unit;
    codec_.store(operand_.encoding, tile, whole, operand_.data, operand_.scales);
    if (whole < count) {
      uint8_t padded[kTile], scales[kRun];
      std::fill(tile + count, tile + whole + unit, 0.0f);
      codec_.store(operand_.encoding, tile + whole, unit, padded, scales);
      std::copy_n(scales, scale_bytes(count - whole), operand_.scales + scale_bytes(whole));
      std::memcpy(operand_.data + data_bytes(whole), padded, data_bytes(count - whole));
    }
    advance(count);
  }

 private:
  bool scaled() const { return operand_.encoding.scale != Scale::None; }
  size_t group() const { return size_t{1} << operand_.encoding.group_log2; }
  size_t data_bytes(size_t count) const { return ceil_div(count * codec_.element_bits, 8); }
  size_t scale_bytes(size_t count) const {
    return ((count + group() - 1) >> operand_.encoding.group_log2) * codec_.scale_bytes;
  }

  void advance(size_t count) {
    operand_.data += data_bytes(count);
    operand_.scales += scale_bytes(count);
  }

  Operand<Byte> operand_;
  Codec codec_;
};

void round_tile(const Encoding& dtype, const Codec& codec, float* tile, size_t count) {
  alignas(64) uint8_t narrow[kTile * sizeof(float)];
  codec.store(dtype, tile, count, narrow, nullptr);
  codec.load[Set](dtype, narrow, nullptr, tile, count, 1);
}

template <class Byte>
Operand<Byte> row_of(const Rows<Byte>& rows, size_t index) {
  Operand<Byte> row = rows.first;
  row.data += ptrdiff_t(index) * rows.data_stride;
  row.scales += ptrdiff_t(index) * rows.scales_stride;
  return row;
}

Operand<const uint8_t> picked(const std::vector<Rows<const uint8_t>>& sources, size_t index) {
  for (const auto& source : sources) {
    if (index < source.count) return row_of(source, index);
    index -= source.count;
  }
  throw std::invalid_argument("a pick is beyond the last row");
}

}  // namespace

void run(const Sum& sum, CodecFinder find_codec) {
  Extent extent = sum.extent;
  if (extent.count == 0) return;
  if ((sum.terms.empty() && !sum.from_zero) || extent.column >= extent.width) {
    throw std::invalid_argument("a sum needs a term, and a column within the row");
  }
  if (sum.rounding && sum.rounding->scale != Scale::None) {
    throw std::invalid_argument("only a plain dtype can round each addition");
  }
  const Codec rounder = sum.rounding ? find_codec(*sum.rounding) : Codec{};

  Cursor<uint8_t> out(sum.out, extent, find_codec);
  std::vector<Cursor<const uint8_t>> terms;
  terms.reserve(sum.terms.size());
  bool joined = out.joins(extent.width);
  for (const auto& term : sum.terms) {
    joined &= terms.emplace_back(term, extent, find_codec).joins(extent.width);
  }
  if (joined) extent = {extent.count, 0, extent.count};

  const DefaultFloatMode mode;
  alignas(64) float tile[kTile];
  // Short tiles let the next one's prefetches run beside the encoding, where there is much of that.
  const size_t length = terms.size() <= 2 ? kTile / 2 : kTile;
  while (extent.count) {
    const size_t count = std::min({length, extent.count, extent.width - extent.column});
    const size_t padded = ceil_div(count, kRun) * kRun;
    if (sum.from_zero) std::fill(tile, tile + padded, 0.0f);
    for (size_t index = 0; index < terms.size(); ++index) {
      if (index > 1 && sum.rounding) round_tile(*sum.rounding, rounder, tile, padded);
      if (sum.weights.empty()) {
        terms[index].load(tile, count, index > 0 || sum.from_zero ? Add : Set, 1);
      } else {
        terms[index].load(tile, count, Weigh, sum.weights[index]);
      }
    }
    out.store(tile, count);
    extent.count -= count;
    extent.column = (extent.column + count) % extent.width;
  }
}

void run(const RowSums& sums, CodecFinder find_codec) {
  Sum sum{{}, {}, {sums.width, 0, sums.width}, sums.weights != nullptr, std::nullopt, {}};
  for (size_t row = 0; row < sums.out.count; ++row) {
    sum.out = row_of(sums.out, row);
    sum.terms.clear();
    sum.weights.clear();
    for (size_t at = row * sums.slots; at < (row + 1) * sums.slots; ++at) {
      if (sums.picks[at] < 0) continue;
      sum.terms.push_back(picked(sums.sources, size_t(sums.picks[at])));
      if (sums.weights) sum.weights.push_back(sums.weights[at]);
    }
    run(sum, find_codec);
  }
}

}  // namespace mc2emu
