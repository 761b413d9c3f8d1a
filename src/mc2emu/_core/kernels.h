// The tile kernels, written once for every element type, scaling and instruction set.
//
// The loops have fixed lengths and are left to the compiler to vectorize. A kernel path is a class
// that converts one run of elements: Portable, or a subclass with faster overloads.
#pragma once

#include <stdexcept>

#include "codec.h"
#include "elements.h"
#include "scalings.h"

namespace mc2emu {
namespace {

struct Portable {
  // The power of two by which decode()'s values are too small.
  template <class E>
  static constexpr float shortfall(E) {
    return 1;
  }

  template <class E>
  static void decode(E, const uint8_t* __restrict data, float* __restrict run) {
    if constexpr (E::kBits == 4) {
      for (size_t i = 0; i < kRun / 2; ++i) {
        run[2 * i] = kValues<E>.of[data[i] & 0xF];
        run[2 * i + 1] = kValues<E>.of[data[i] >> 4];
      }
    } else if constexpr (E::kBits == 8) {
      for (size_t i = 0; i < kRun; ++i) run[i] = kValues<E>.of[data[i]];
    } else {
      using Code = typename E::Code;
      for (size_t i = 0; i < kRun; ++i) run[i] = E::value(read<Code>(data + i * sizeof(Code)));
    }
  }

  // To a plain dtype.
  template <class E>
  static void encode(E, const float* __restrict run, uint8_t* __restrict data) {
    using Code = typename E::Code;
    for (size_t i = 0; i < kRun; ++i) write(data + i * sizeof(Code), E::encode(bits_of(run[i])));
  }

  // From what a scaled type's encode() gives.
  template <class E>
  static void pack(E, const int32_t* __restrict run, uint8_t* __restrict data) {
    if constexpr (E::kBits == 4) {
      for (size_t i = 0; i < kRun / 2; ++i) data[i] = uint8_t(run[2 * i] | run[2 * i + 1] << 4);
    } else {
      for (size_t i = 0; i < kRun; ++i) data[i] = uint8_t(run[i]);
    }
  }

  static void pack(HiF8, const int32_t* __restrict run, uint8_t* __restrict data) {
    for (size_t i = 0; i < kRun; ++i) data[i] = kHiF8Codes.of[run[i]];
  }

  static void largest_magnitudes(const float* __restrict tile, size_t runs,
                                 int32_t* __restrict largest) {
    for (size_t run = 0; run < runs; ++run) {
      int32_t top = 0;
#pragma GCC unroll 1
      for (size_t i = 0; i < kRun; ++i)
        top = larger(top, bits_of(tile[run * kRun + i]) & kMagnitude);
      largest[run] = top;
    }
  }
};

// The terms of a sum take turns, a tile each, and the CPU does not see a term's next tile coming.
template <class Path, class E>
void decode_run(const uint8_t* data, size_t at, float* run) {
  const uintptr_t next_tile = reinterpret_cast<uintptr_t>(data) + (kTile + at) * E::kBits / 8;
  for (size_t line = 0; line < kRun * E::kBits / 8; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(next_tile + line));
  }
  Path::decode(E{}, data + at * E::kBits / 8, run);
}

template <Onto How>
void put(float& place, float value, float weight) {
  place = How == Set ? value : place + (How == Weigh ? value * weight : value);
}

template <class Path, class E>
struct PlainKernels {
  static constexpr size_t kScaleBytes = 0;

  template <Onto How>
  static void load(const Encoding&, const uint8_t* __restrict data, const uint8_t*,
                   float* __restrict tile, size_t count, float weight) {
    for (size_t at = 0; at < count; at += kRun) {
      float run[kRun];
      decode_run<Path, E>(data, at, run);
      for (size_t i = 0; i < kRun; ++i) put<How>(tile[at + i], run[i], weight);
    }
  }

  static void store(const Encoding&, [[maybe_unused]] const float* __restrict tile,
                    [[maybe_unused]] size_t count, [[maybe_unused]] uint8_t* __restrict data,
                    uint8_t*) {
    if constexpr (E::kBits > 8) {
      for (size_t at = 0; at < count; at += kRun) {
        Path::encode(E{}, tile + at, data + at * E::kBits / 8);
      }
    } else {
      throw std::invalid_argument("bare int8 is only ever loaded, in static int8 communication");
    }
  }
};

template <class Path, class E, class Scaling>
struct ScaledKernels {
  using ScaleCode = typename Scaling::Code;
  static constexpr size_t kScaleBytes = sizeof(ScaleCode);

  // VectorCompute's step: a multiply and then an add, each rounded to float32.
  template <Onto How>
  [[gnu::flatten]] static void load(const Encoding& encoding, const uint8_t* __restrict data,
                                    const uint8_t* scales, float* __restrict tile, size_t count,
                                    float weight) {
    const unsigned group_log2 = encoding.group_log2;
    float factors[kTile / kRun];
    int32_t largest = 0;
    const size_t groups = (count + (size_t{1} << group_log2) - 1) >> group_log2;
    for (size_t i = 0; i < groups; ++i) {
      factors[i] = Scaling::value(read<ScaleCode>(scales + i * kScaleBytes));
      largest = larger(largest, bits_of(factors[i]) & kMagnitude);
    }
    const auto multiply = [&](float on_value, float on_scale) {
      for (size_t at = 0; at < count; at += kRun) {
        const float scale = factors[at >> group_log2] * on_scale;
        float run[kRun];
        decode_run<Path, E>(data, at, run);
        for (size_t i = 0; i < kRun; ++i) {
          put<How>(tile[at + i], run[i] * on_value * scale, weight);
        }
      }
    };
    // Either side of the product can make up a shortfall exactly, unless the scale overflows.
    constexpr float kShortfall = Path::shortfall(E{});
    if (kShortfall == 1 || float_of(largest) * kShortfall < kInfinity) {
      multiply(1, kShortfall);
    } else {
      multiply(kShortfall, 1);
    }
  }

  // All scales come first, so that no group's elements wait for its scale's latency.
  static void store(const Encoding& encoding, const float* __restrict tile, size_t count,
                    uint8_t* __restrict data, uint8_t* __restrict scales) {
    const size_t runs = count / kRun, groups = count >> encoding.group_log2;
    int32_t largest[kTile / kRun];
    Path::largest_magnitudes(tile, runs, largest);
    for (size_t left = runs / 2; left >= groups && left; left /= 2) {
      for (size_t i = 0; i < left; ++i) largest[i] = larger(largest[2 * i], largest[2 * i + 1]);
    }
    const Encoding format = encoding;  // which no write can change, as the compiler must know
    for (size_t i = 0; i < groups; ++i) {
      write(scales + i * kScaleBytes, Scaling::choose(format, largest[i]));
    }

    const int32_t limit = bits_of(format.limit);
    for (size_t at = 0; at < count; at += kRun) {
      const auto scale = read<ScaleCode>(scales + (at >> format.group_log2) * kScaleBytes);
      uint8_t* const codes = data + at * E::kBits / 8;
      if (Scaling::value(scale) > 0) {
        int32_t run[kRun];
        for (size_t i = 0; i < kRun; ++i) {
          const int32_t bits = bits_of(Scaling::unscale(tile[at + i], scale));
          run[i] = E::encode(smaller(bits & kMagnitude, limit), bits);
        }
        Path::pack(E{}, run, codes);
      } else if (Scaling::kZeroKeepsSigns && Scaling::value(scale) == 0) {
        int32_t run[kRun];
        for (size_t i = 0; i < kRun; ++i) run[i] = E::encode(0, bits_of(tile[at + i]));
        Path::pack(E{}, run, codes);
      } else {  // the scale is 0 or NaN
        std::memset(codes, 0, kRun * E::kBits / 8);
      }
    }
  }
};

// The int8 of MoE combine. The sender divides by a float32 scale, and sends it as a T.
template <class Path, class T>
struct NarrowKernels {
  static constexpr size_t kScaleBytes = T::kBits / 8, kGroup = 8;

  template <Onto How>
  [[gnu::flatten]] static void load(const Encoding& encoding, const uint8_t* __restrict data,
                                    const uint8_t* scales, float* __restrict tile, size_t count,
                                    float weight) {
    for (size_t at = 0; at < count; at += kRun) {
      float run[kRun];
      decode_run<Path, Int8>(data, at, run);
      for (size_t first = 0; first < kRun; first += kGroup) {
        const uint8_t* const code = scales + (at + first) / kGroup * kScaleBytes;
        const float scale = T::value(read<typename T::Code>(code));
        for (size_t i = 0; i < kGroup; ++i) run[first + i] *= scale;
      }
      if (encoding.rounds) round_run<T>(run);
      for (size_t i = 0; i < kRun; ++i) put<How>(tile[at + i], run[i], weight);
    }
  }

  [[gnu::flatten]] static void store(const Encoding&, const float* __restrict tile, size_t count,
                                     uint8_t* __restrict data, uint8_t* __restrict scales) {
    float factors[kTile / kGroup];
    for (size_t group = 0; group < count / kGroup; ++group) {
      int32_t top = 0;
      for (size_t i = 0; i < kGroup; ++i)
        top = larger(top, bits_of(tile[group * kGroup + i]) & kMagnitude);
      factors[group] = float_of(top) * float(1.0 / 127);
      write(scales + group * kScaleBytes, T::encode(bits_of(factors[group])));
    }
    for (size_t at = 0; at < count; at += kRun) {
      float run[kRun];
      for (size_t first = 0; first < kRun; first += kGroup) {
        const float scale = factors[(at + first) / kGroup];
        for (size_t i = 0; i < kGroup; ++i) run[first + i] = tile[at + first + i] / scale;
      }
      round_run<Float16>(run);
      int32_t codes[kRun];
      for (size_t i = 0; i < kRun; ++i) {
        const int32_t bits = bits_of(run[i]), size = bits & kMagnitude;
        const int32_t most = bits_of(bits < 0 ? 128.0f : 127.0f);
        codes[i] = Int8::encode(size > kInfinityBits ? 0 : smaller(size, most), bits);
      }
      Path::pack(Int8{}, codes, data + at);
    }
  }

 private:
  template <class E>
  static void round_run(float* run) {
    uint8_t narrow[kRun * sizeof(float)];
    Path::encode(E{}, run, narrow);
    Path::decode(E{}, narrow, run);
  }
};

template <class Path, class E>
Codec codec_of(Scale scale) {
  const auto from = [](auto kernels, size_t bits = E::kBits) -> Codec {
    using K = decltype(kernels);
    return {bits,
            K::kScaleBytes,
            {K::template load<Set>, K::template load<Add>, K::template load<Weigh>},
            K::store};
  };
  if constexpr (E::kBits > 8) {
    return scale == Scale::Narrow ? from(NarrowKernels<Path, E>{}, 8)
                                  : from(PlainKernels<Path, E>{});
  } else {
    if (scale == Scale::None) return from(PlainKernels<Path, Int8>{});
    return scale == Scale::E8M0 ? from(ScaledKernels<Path, E, ExponentScaling>{})
                                : from(ScaledKernels<Path, E, FloatScaling>{});
  }
}

template <class Path>
Codec find_codec(const Encoding& encoding) {
  // In the order of Element.
  constexpr Codec (*kFinders[])(Scale) = {codec_of<Path, Float32>,  codec_of<Path, Float16>,
                                          codec_of<Path, BFloat16>, codec_of<Path, Int8>,
                                          codec_of<Path, E4M3>,     codec_of<Path, E5M2>,
                                          codec_of<Path, HiF8>,     codec_of<Path, E2M1>,
                                          codec_of<Path, E1M2>,     codec_of<Path, Int4>};
  return kFinders[size_t(encoding.element)](encoding.scale);
}

}  // namespace
}  // namespace mc2emu
