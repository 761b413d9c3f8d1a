// Picks an encoding's kernels. They are written once, for every element type and kernel path.
#pragma once

#include "add.h"
#include "store.h"

namespace mc2emu {
namespace {

template <class Path, class E>
Kernels plain() {
  return {add_plain<Path, E, false>, add_plain<Path, E, true>, store_plain<Path, E>,
          largest_finite<E>};
}

template <class Path, class E>
Kernels scaled() {
  return {add_scaled<Path, E, false>, add_scaled<Path, E, true>, store_scaled<Path, E>};
}

template <class Path, bool Signed, int Bits = 8>
Kernels integer(unsigned bits) {
  if constexpr (Bits > 2) {
    if (bits < Bits) return integer<Path, Signed, Bits - 1>(bits);
  }
  return scaled<Path, Integer<Bits, Signed>>();
}

template <class Path, class T>
Kernels combine(Recipe recipe) {
  if (recipe == Recipe::CombineRounded) {
    return {add_scaled<Path, Int8, false, T>, add_scaled<Path, Int8, true, T>,
            store_combine<Path, T>};
  }
  return {add_scaled<Path, Int8, false>, add_scaled<Path, Int8, true>, store_combine<Path, T>};
}

template <class Path>
Kernels find_kernels(const Encoding& encoding) {
  if (encoding.recipe != Recipe::Usual) {
    if (encoding.scale == Scale::Float16) return combine<Path, Float16>(encoding.recipe);
    if (encoding.scale == Scale::BFloat16) return combine<Path, BFloat16>(encoding.recipe);
    return combine<Path, Float32>(encoding.recipe);
  }
  switch (encoding.element) {
    case Element::Float32:
      return plain<Path, Float32>();
    case Element::Float16:
      return plain<Path, Float16>();
    case Element::BFloat16:
      return plain<Path, BFloat16>();
    case Element::E4M3:
      return scaled<Path, E4M3>();
    case Element::E5M2:
      return scaled<Path, E5M2>();
    case Element::HiF8:
      return scaled<Path, HiF8>();
    case Element::E2M1:
      return scaled<Path, E2M1>();
    case Element::E1M2:
      return scaled<Path, E1M2>();
    case Element::Unsigned:
      return integer<Path, false>(encoding.bits);
    case Element::Signed:
      break;
  }
  // Bare int8 is only ever read, in static int8 communication.
  if (encoding.scale == Scale::None) {
    return {add_plain<Path, Int8, false>, add_plain<Path, Int8, true>, nullptr};
  }
  return integer<Path, true>(encoding.bits);
}

}  // namespace
}  // namespace mc2emu
