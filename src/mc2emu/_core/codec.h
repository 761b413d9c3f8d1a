// How a tensor is stored, and the pair of kernels that move it to and from float32.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mc2emu {

enum class Element { Float32, Float16, BFloat16, Int8, E4M3, E5M2, HiF8, E2M1, E1M2, Int4 };
// Under Narrow the elements are int8 in groups of 8, and `element` is the dtype of their scales.
enum class Scale { None, Float32, E8M0, Narrow };

// Kernels work on runs of the smallest Format's group, and on tiles that stay in the L1 cache.
constexpr size_t kRun = 32;
constexpr size_t kTile = 2048;

struct Encoding {
  Element element;
  Scale scale;
  unsigned group_log2;  // of kRun for a plain dtype
  float limit;          // what a group's largest magnitude is scaled to
  bool ceil;            // the MX scale rule
  bool rounds;          // whether decoded values are rounded to the dtype of a narrow scale
};

// What a decoded value does to its place in a tile. Under Weigh it is multiplied, and then added.
enum Onto { Set, Add, Weigh };

// Decodes `count` elements, a multiple of kRun, onto a tile.
using Load = void (*)(const Encoding&, const uint8_t* data, const uint8_t* scales, float* tile,
                      size_t count, float weight);
// Encodes `count` elements of a tile, a multiple of the group and of kRun.
using Store = void (*)(const Encoding&, const float* tile, size_t count, uint8_t* data,
                       uint8_t* scales);

struct Codec {
  size_t element_bits;
  size_t scale_bytes;
  Load load[3];  // by Onto
  Store store;
};

// One function for each kernel path.
using CodecFinder = Codec (*)(const Encoding&);
Codec portable_codec(const Encoding&);
Codec avx2_codec(const Encoding&);

}  // namespace mc2emu
