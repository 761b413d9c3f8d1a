// The kernels that decode terms and add them. A run's sum stays in registers across the terms.
#pragma once

#include "portable.h"
#include "scales.h"

namespace mc2emu {
namespace {

// VectorCompute's step: `decode` ends with a multiply, and then comes an add, never fused.
template <class E, bool Weighted, size_t Runs, class Decode>
void add_at(size_t at, const Term* __restrict terms, size_t batch, Start start,
            float* __restrict tile, Decode decode) {
  constexpr size_t kRunBytes = kRun * E::kBits / 8;
  // Adding to -0.0 changes no value, not even +0.0.
  const Floats zero = start == Start::Zero ? Floats{} : -Floats{};
  Floats sums[Runs * kVectors];
  for (size_t v = 0; v < Runs * kVectors; ++v) {
    sums[v] = start == Start::Tile ? read<Floats>(tile + at + v * kLanes) : zero;
  }
  for (size_t term = 0; term < batch; ++term) {
    const uint8_t* const data = terms[term].data + at / 8 * E::kBits;
    for (size_t line = 0; line < Runs * kRunBytes; line += 64) {
      prefetch(reinterpret_cast<uintptr_t>(data) + terms[term].ahead + line, 64);
    }
#pragma GCC unroll 4
    for (size_t r = 0; r < Runs; ++r) {
      const Run run = decode(data + r * kRunBytes, term, at + r * kRun);
      for (size_t v = 0; v < kVectors; ++v) {
        sums[r * kVectors + v] += Weighted ? run.of[v] * terms[term].weight : run.of[v];
      }
    }
  }
  for (size_t v = 0; v < Runs * kVectors; ++v) write(tile + at + v * kLanes, sums[v]);
}

// Takes as many runs at a time as fill eight registers.
template <class E, bool Weighted, class Decode>
void add_runs(const Term* terms, size_t batch, Start start, float* tile, size_t count,
              Decode decode) {
  constexpr size_t kRuns = 8 / kVectors;
  size_t at = 0;
  for (; kRuns > 1 && at + kRuns * kRun <= count; at += kRuns * kRun) {
    add_at<E, Weighted, kRuns>(at, terms, batch, start, tile, decode);
  }
  for (; at < count; at += kRun) add_at<E, Weighted, 1>(at, terms, batch, start, tile, decode);
}

template <class Path, class E, bool Weighted>
[[gnu::flatten]] void add_plain(const Encoding&, const Term* terms, size_t batch, Start start,
                                float* tile, size_t count) {
  add_runs<E, Weighted>(terms, batch, start, tile, count, [](const uint8_t* data, size_t, size_t) {
    return Path::decode(E{}, data);
  });
}

// Decoded values are rounded to the plain dtype `Rounding`.
template <class Path, class E, bool Weighted, class Rounding = Float32>
[[gnu::flatten]] void add_scaled(const Encoding& encoding, const Term* terms, size_t batch,
                                 Start start, float* tile, size_t count) {
  constexpr size_t kEach = kAsymmetric<E> ? 2 : 1;  // a scale, and then any offset
  constexpr float kShortfall = Path::shortfall(E{});
  const unsigned group_log2 = encoding.group_log2;
  const size_t groups = (count + (size_t{1} << group_log2) - 1) >> group_log2;
  float scales[kBatch][kEach * kMostGroups];
  const bool zero_point = kAsymmetric<E> && encoding.zero_point;
  bool finite = true;
  for (size_t term = 0; term < batch; ++term) {
    finite &= read_scales<Path>(encoding.scale, terms[term].scales, kEach * groups,
                                terms[term].tensor_scale * kShortfall, scales[term]);
    // E4M3 has too few whole numbers, so a zero point beside such a scale is a plain byte.
    for (size_t i = 1; zero_point && encoding.scale == Scale::E4M3 && i < 2 * groups; i += 2) {
      scales[term][i] = terms[term].scales[i];
    }
  }
  // The scales make up for a shortfall exactly, unless that makes one overflow.
  if (kShortfall != 1 && !finite) {
    const Kernels exact = portable_kernels(encoding);
    return (Weighted ? exact.add_weighted : exact.add)(encoding, terms, batch, start, tile, count);
  }
  with_groups(group_log2, [&](auto two, auto group_of) {
    const auto decode = [&](const uint8_t* data, size_t term, size_t at) {
      Run run = Path::decode(E{}, data);
      for (size_t v = 0; v < kVectors; ++v) {
        const float* const scale = scales[term] + kEach * group_of(at, v);
        const auto factor = in_lanes<decltype(two)::value, kEach>(scale);
        if constexpr (kAsymmetric<E>) {
          const auto offset = in_lanes<decltype(two)::value, kEach>(scale + 1);
          run.of[v] = zero_point ? (run.of[v] - offset) * factor : run.of[v] * factor + offset;
        } else {
          run.of[v] *= factor;
        }
      }
      if constexpr (Rounding::kBits < 32) run = rounded<Path>(Rounding{}, run);
      return run;
    };
    add_runs<E, Weighted>(terms, batch, start, tile, count, decode);
  });
}

}  // namespace
}  // namespace mc2emu
