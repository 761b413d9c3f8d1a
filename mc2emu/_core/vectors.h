// Vectors of the kernel path that is being compiled, which sets MC2EMU_LANES.
//
// They are the vector extension of GCC and Clang: operators work lane by lane, so a template serves
// for one value and for a vector.
#pragma once

#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "encoding.h"

namespace mc2emu {
// Each kernel path compiles this for its own instruction set, so the linker must not merge copies.
namespace {

constexpr size_t kLanes = MC2EMU_LANES;
constexpr size_t kVectors = kRun / kLanes;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Doubles = double __attribute__((vector_size(4 * kLanes)));
using HalfFloats = float __attribute__((vector_size(2 * kLanes)));  // as many as Doubles has

// A run of values, and one of codes.
struct Run {
  Floats of[kVectors];
};

struct Codes {
  Ints of[kVectors];
};

template <class T>
T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(void* to, const T& value) {
  std::memcpy(to, &value, sizeof value);
}

inline Run run_at(const void* from) {
  Run run;
  for (size_t v = 0; v < kVectors; ++v) {
    run.of[v] = read<Floats>(static_cast<const uint8_t*>(from) + v * sizeof(Floats));
  }
  return run;
}

// Magnitudes are compared as the integers that their bits spell; NaN is then above infinity.
inline int32_t bits_of(float value) { return read<int32_t>(&value); }
inline Ints bits_of(Floats values) { return Ints(values); }
inline float float_of(int32_t bits) { return read<float>(&bits); }
inline Floats float_of(Ints bits) { return Floats(bits); }
inline Floats converted(Ints numbers) { return __builtin_convertvector(numbers, Floats); }
inline Ints truncated(Floats values) { return __builtin_convertvector(values, Ints); }
inline int32_t shifted_up(int32_t bits, int by) { return int32_t(uint32_t(bits) << by); }
inline Ints shifted_up(Ints bits, int by) { return Ints(Words(bits) << by); }

// `b` may be one value for all lanes.
template <class A, class B>
A smaller(A a, B b) {
  const A other = A{} + b;
  return a < other ? a : other;
}

template <class A, class B>
A larger(A a, B b) {
  const A other = A{} + b;
  return a > other ? a : other;
}

template <int... Lane>
Words lane_numbers(std::integer_sequence<int, Lane...>) {
  return Words{Lane...};
}

constexpr auto kEachLane = std::make_integer_sequence<int, int(kLanes)>{};

// The value of each lane's group, from an array with `Step` values for each. A vector holds one
// group or a part of it, or else two.
template <bool TwoGroups, size_t Step = 1, class T>
auto in_lanes(const T* first) {
  if constexpr (!TwoGroups) {
    return first[0];
  } else {
    using Vector = std::conditional_t<std::is_same_v<T, float>, Floats, Ints>;
    const auto all = [](const T* value) { return Ints{} + read<int32_t>(value); };
    return Vector(lane_numbers(kEachLane) < uint32_t{kLanes / 2} ? all(first) : all(first + Step));
  }
}

// Calls `function` with whether a vector holds two groups, and how to find the first of a run's
// vector, so that each case is compiled apart.
template <class Function>
void with_groups(unsigned log2, Function function) {
  const auto by_vector = [=](size_t run, size_t v) { return (run + v * kLanes) >> log2; };
  if (size_t{1} << log2 >= kRun) {
    return function(std::false_type{}, [=](size_t run, size_t) { return run >> log2; });
  }
  if constexpr (kLanes > kSmallestGroup) {
    if (size_t{1} << log2 < kLanes) return function(std::true_type{}, by_vector);
  }
  function(std::false_type{}, by_vector);
}

inline void prefetch(uintptr_t address, size_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
  if (bytes > 64) __builtin_prefetch(reinterpret_cast<const void*>(address + 64));
}

constexpr int32_t kMagnitude = 0x7FFFFFFF;
constexpr int32_t kInfinityBits = 0x7F800000;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

}  // namespace
}  // namespace mc2emu
