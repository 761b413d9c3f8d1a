// How a tensor is stored, and the kernels that move it to and from float32.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mc2emu {

enum class Element { Float32, Float16, BFloat16, E4M3, E5M2, HiF8, E2M1, E1M2, Signed, Unsigned };
enum class Scale { None, Float32, Float16, BFloat16, E4M3, E8M0 };
// MoE combine has an int8 of its own. One of its kernels rounds decoded values to the scale's type.
enum class Recipe { Usual, Combine, CombineRounded };

// Kernels work on runs that stay in registers, within tiles that stay in the L1 cache.
constexpr size_t kRun = 32;
constexpr size_t kTile = 2048;
constexpr size_t kSmallestGroup = 8;
constexpr size_t kMostGroups = kTile / kSmallestGroup;
// The most terms that are added in one pass over a tile.
constexpr size_t kBatch = 8;

struct Encoding {
  Element element;
  unsigned bits;
  Scale scale = Scale::None;
  unsigned group_log2 = 5;  // of kRun for a plain dtype
  float limit = 0;          // what a group's largest magnitude is scaled to
  float tensor_scale = 1;   // multiplies every e4m3 scale
  bool ceil = false;        // whether scales round up
  bool stochastic = false;
  Recipe recipe = Recipe::Usual;
  bool zero_point = false;  // whether an unsigned group's offset is that, and not its minimum
};

// Where a term's part of a tile lies, and what its values are multiplied by in a weighted sum.
struct Term {
  const uint8_t* data;
  const uint8_t* scales;
  float weight;
  float tensor_scale;
  size_t ahead;  // how many bytes ahead it is prefetched
};

// What a sum starts from.
enum class Start { FirstTerm, Zero, Tile };

// The random bits of stochastic rounding are a function of a key and a counter, which goes up by
// one for each element.
struct Noise {
  uint32_t counter;
  uint32_t key;
};

// What is to be encoded: a multiple of the group and of kRun. The work on it hides the wait for
// the `upcoming` bytes, of which each run prefetches `run_bytes`.
struct Tile {
  const float* values;
  size_t count;
  Noise noise;
  uintptr_t upcoming;
  size_t run_bytes;
};

// Decodes `count` elements, a multiple of kRun, of up to kBatch terms, and adds them in a tile.
using Add = void (*)(const Encoding&, const Term* terms, size_t batch, Start, float* tile,
                     size_t count);
using Store = void (*)(const Encoding&, Tile, uint8_t* data, uint8_t* scales);

struct Kernels {
  Add add;
  Add add_weighted;
  Store store;
  float (*largest)(const uint8_t* data, size_t count) = nullptr;  // of a plain float dtype
};

// One function for each kernel path.
using KernelFinder = Kernels (*)(const Encoding&);
Kernels portable_kernels(const Encoding&);
Kernels avx2_kernels(const Encoding&);
Kernels avx512_kernels(const Encoding&);

}  // namespace mc2emu
