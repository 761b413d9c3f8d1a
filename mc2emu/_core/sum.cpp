// Walks the operands of a sum tile by tile, and pads the ragged ends of rows for the kernels.
#include "sum.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <tuple>

#include "float_mode.h"
#include "stream.h"

namespace mc2emu {
namespace {

size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }

// A sum that writes this many bytes streams them.
constexpr size_t kStreamedBytes = 4 << 20;
// How far ahead of each term its bytes are prefetched. The CPU does not follow so many streams.
constexpr size_t kPrefetchElements = 1024;

// An operand's position, which moves on as tiles are read or written.
template <class Byte>
class Cursor {
 public:
  Cursor(const Operand<Byte>& operand, const Extent& extent)
      : encoding(operand.encoding), data(operand.data), scales(operand.scales) {
    constexpr size_t kBytes[] = {0, 4, 2, 2, 1, 1};  // by Scale
    group_bytes_ = kBytes[size_t(encoding.scale)] * (asymmetric() ? 2 : 1);
    const size_t end = extent.column + extent.count;
    const size_t rows = end / extent.width, last = end % extent.width;
    if (group_bytes_ && (extent.column % group() || last % group())) {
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

  bool asymmetric() const { return encoding.element == Element::Unsigned; }
  size_t group() const { return size_t{1} << encoding.group_log2; }
  size_t data_bytes(size_t count) const { return ceil_div(count * encoding.bits, 8); }
  size_t scale_bytes(size_t count) const {
    return ((count + group() - 1) >> encoding.group_log2) * group_bytes_;
  }

  // To whole groups and runs.
  size_t padded(size_t count) const {
    const size_t unit = std::max(group(), kRun);
    return (count + unit - 1) & ~(unit - 1);
  }

  // Whether rows of this width can be taken as one long row.
  bool joins(size_t width) const { return !group_bytes_ || width % group() == 0; }

  // The offset of the scale of an element's group.
  size_t scale_at(size_t element) const { return (element >> encoding.group_log2) * group_bytes_; }

  void advance(size_t count) {
    data += data_bytes(count);
    scales += scale_bytes(count);
  }

  const Encoding& encoding;
  Byte* data;
  Byte* scales;

 private:
  size_t group_bytes_;
};

using Source = Cursor<const uint8_t>;
using Target = Cursor<uint8_t>;

bool decode_alike(const Encoding& a, const Encoding& b) {
  const auto fields = [](const Encoding& x) {
    return std::tie(x.element, x.bits, x.scale, x.group_log2, x.zero_point, x.recipe);
  };
  return fields(a) == fields(b);
}

// Consecutive terms that one pass adds.
struct Batch {
  size_t first;
  size_t size;
  Add add;
};

std::vector<Batch> batches_of(const Sum& sum, KernelFinder find_kernels) {
  std::vector<Batch> batches;
  for (size_t index = 0; index < sum.terms.size(); ++index) {
    const Encoding& encoding = sum.terms[index].encoding;
    const bool follows_rounding = sum.rounding && index > 1;
    if (index && !follows_rounding && batches.back().size < kBatch &&
        decode_alike(encoding, sum.terms[index - 1].encoding)) {
      ++batches.back().size;
    } else {
      const Kernels kernels = find_kernels(encoding);
      batches.push_back({index, 1, sum.weights.empty() ? kernels.add : kernels.add_weighted});
    }
  }
  return batches;
}

void add_batch(const Batch& batch, Source* sources, const float* weights, Start start, size_t ahead,
               float* tile, size_t count) {
  const Encoding& encoding = sources->encoding;
  const size_t whole = count / kRun * kRun;
  Term terms[kBatch];
  for (size_t i = 0; i < batch.size; ++i) {
    terms[i] = {sources[i].data, sources[i].scales, weights ? weights[i] : 1,
                sources[i].encoding.tensor_scale, sources[i].data_bytes(ahead)};
  }
  batch.add(encoding, terms, batch.size, start, tile, whole);
  if (whole < count) {
    uint8_t data[kBatch][kRun * sizeof(float)] = {}, scales[kBatch][kRun] = {};
    for (size_t i = 0; i < batch.size; ++i) {
      const Source& source = sources[i];
      std::copy(source.data + source.data_bytes(whole), source.data + source.data_bytes(count),
                data[i]);
      std::copy(source.scales + source.scale_at(whole), source.scales + source.scale_bytes(count),
                scales[i]);
      terms[i] = {data[i], scales[i], terms[i].weight, terms[i].tensor_scale, 0};
    }
    batch.add(encoding, terms, batch.size, start, tile + whole, kRun);
  }
  for (size_t i = 0; i < batch.size; ++i) sources[i].advance(count);
}

void round_tile(const Encoding& dtype, const Kernels& kernels, float* tile, size_t count) {
  alignas(64) uint8_t narrow[kTile * sizeof(float)];
  const Term term{narrow, nullptr, 1, 1, 0};
  kernels.store(dtype, {tile, count, {}, reinterpret_cast<uintptr_t>(tile), 0}, narrow, nullptr);
  kernels.add(dtype, &term, 1, Start::FirstTerm, tile, count);
}

void add_tile(const Sum& sum, const std::vector<Batch>& batches, const Kernels& rounder,
              std::vector<Source>& sources, size_t ahead, float* tile, size_t count) {
  if (batches.empty()) std::fill(tile, tile + count, 0.0f);
  for (const Batch& batch : batches) {
    if (batch.first > 1 && sum.rounding) {
      round_tile(*sum.rounding, rounder, tile, ceil_div(count, kRun) * kRun);
    }
    const Start first = sum.from_zero ? Start::Zero : Start::FirstTerm;
    const float* const weights = sum.weights.empty() ? nullptr : &sum.weights[batch.first];
    add_batch(batch, &sources[batch.first], weights, batch.first ? Start::Tile : first, ahead, tile,
              count);
  }
}

// A tile goes through a buffer if its end is ragged, or it is streamed or has several targets. A
// ragged one must be in `own`.
void store_tile(Store store, std::vector<Target>& targets, bool streams, Tile tile, float* own) {
  const size_t count = tile.count;
  const Target& out = targets[0];
  const size_t padded = out.padded(count);
  if (padded == count && targets.size() == 1 && !streams) {
    store(out.encoding, tile, out.data, out.scales);
  } else {
    alignas(64) uint8_t data[kTile * sizeof(float)], scales[kMostGroups * 2 * sizeof(float)];
    // The padding must not change a group's scale or offset.
    std::fill(own + count, own + padded, out.asymmetric() ? tile.values[count - 1] : 0.0f);
    tile.count = padded;
    store(out.encoding, tile, data, scales);
    const size_t size = out.data_bytes(count);
    if (const size_t used = count * out.encoding.bits % 8) {
      data[size - 1] = uint8_t(data[size - 1] & ((1u << used) - 1));
    }
    for (const Target& target : targets) {
      if (streams) {
        stream(target.data, data, size);
      } else {
        std::memcpy(target.data, data, size);
      }
      std::copy_n(scales, out.scale_bytes(count), target.scales);
    }
  }
  for (Target& target : targets) target.advance(count);
}

template <class Byte>
Operand<Byte> row_of(const Rows<Byte>& rows, size_t index) {
  Operand<Byte> row = rows.first;
  row.data += ptrdiff_t(index) * rows.data_stride;
  row.scales += ptrdiff_t(index) * rows.scales_stride;
  if (rows.tensor_scales) {
    const uint8_t* const own = rows.tensor_scales + ptrdiff_t(index) * rows.tensor_scales_stride;
    std::memcpy(&row.encoding.tensor_scale, own, sizeof(float));
  }
  return row;
}

Operand<const uint8_t> picked(const std::vector<Rows<const uint8_t>>& sources, size_t index) {
  for (const auto& source : sources) {
    if (index < source.count) return row_of(source, index);
    index -= source.count;
  }
  throw std::invalid_argument("a pick is beyond the last row");
}

// `next_row` is null, or the term that the next sum will convert.
void run_sum(const Sum& sum, KernelFinder find_kernels, const uint8_t* next_row) {
  Extent extent = sum.extent;
  if (extent.count == 0) return;
  if ((sum.terms.empty() && !sum.from_zero) || extent.column >= extent.width) {
    throw std::invalid_argument("a sum needs a term, and a column within the row");
  }
  if (sum.rounding && sum.rounding->scale != Scale::None) {
    throw std::invalid_argument("only a plain dtype can round each addition");
  }
  const Kernels rounder = sum.rounding ? find_kernels(*sum.rounding) : Kernels{};
  const Store store = find_kernels(sum.out.encoding).store;
  if (!store || (sum.rounding && !rounder.store)) {
    throw std::invalid_argument("bare int8 can be read, but not written");
  }

  std::vector<Target> targets{{sum.out, extent}};
  for (const auto& copy : sum.copies) {
    if (!decode_alike(targets.emplace_back(copy, extent).encoding, sum.out.encoding)) {
      throw std::invalid_argument("a copy must have the encoding of the result");
    }
  }
  std::vector<Source> sources;
  sources.reserve(sum.terms.size());
  bool joined = targets[0].joins(extent.width);
  for (const auto& term : sum.terms)
    joined &= sources.emplace_back(term, extent).joins(extent.width);
  if (joined) extent = {extent.count, 0, extent.count};
  const std::vector<Batch> batches = batches_of(sum, find_kernels);
  const bool streams = sum.out.data_size * targets.size() >= kStreamedBytes;

  alignas(64) float tile[kTile];
  // With one term most of the work is the encoding, so that prefetches the next tile.
  const bool converts = sources.size() == 1;
  const bool is_tile =
      converts && !sum.from_zero && sources[0].encoding.element == Element::Float32;
  for (Noise noise = sum.noise; extent.count;) {
    const size_t count = std::min({kTile, extent.count, extent.width - extent.column});
    Tile done{tile, count, noise, reinterpret_cast<uintptr_t>(tile), 0};
    if (is_tile && count == targets[0].padded(count)) {
      done.values = reinterpret_cast<const float*>(sources[0].data);
      sources[0].advance(count);
    } else {
      add_tile(sum, batches, rounder, sources, converts ? 0 : kPrefetchElements, tile, count);
    }
    if (converts) {
      const bool jumps = next_row && count == extent.count;
      done.upcoming = reinterpret_cast<uintptr_t>(jumps ? next_row : sources[0].data);
      done.run_bytes = sources[0].data_bytes(kRun);
    }
    store_tile(store, targets, streams, done, tile);
    noise.counter += uint32_t(count);
    extent.count -= count;
    extent.column = extent.column + count < extent.width ? extent.column + count : 0;
  }
  if (streams) finish_streams();
}

}  // namespace

void run(const Sum& sum, KernelFinder find_kernels) {
  const DefaultFloatMode mode;
  run_sum(sum, find_kernels, nullptr);
}

void run(const RowSums& sums, KernelFinder find_kernels) {
  const DefaultFloatMode mode;
  Sum sum{{}, {}, {}, {sums.width, 0, sums.width}, sums.weights != nullptr, std::nullopt, {}, {}};
  for (size_t row = 0; row < sums.out.count; ++row) {
    sum.out = row_of(sums.out, row);
    sum.terms.clear();
    sum.weights.clear();
    for (size_t at = row * sums.slots; at < (row + 1) * sums.slots; ++at) {
      if (sums.picks[at] < 0) continue;
      sum.terms.push_back(picked(sums.sources, size_t(sums.picks[at])));
      if (sums.weights) sum.weights.push_back(sums.weights[at]);
    }
    const int64_t next = sums.slots == 1 && row + 1 < sums.out.count ? sums.picks[row + 1] : -1;
    run_sum(sum, find_kernels, next < 0 ? nullptr : picked(sums.sources, size_t(next)).data);
  }
}

}  // namespace mc2emu
