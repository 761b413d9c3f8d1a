// The bytes of a storage that a tensor covers.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>

namespace mc2emu {

// Runs of `width` bytes from `begin`, repeated along each axis.
struct Region {
  using Axis = std::pair<int64_t, int64_t>;  // its stride in bytes, and its length

  Region(int64_t begin, int64_t width) : begin(begin), width(width), extent(width) {}

  explicit Region(const at::Tensor& x) : Region(x, x.sizes()) {}

  // The corner of `x` that has these sizes.
  Region(const at::Tensor& x, c10::IntArrayRef sizes)
      : Region(x.storage_offset() * x.itemsize(), x.itemsize()) {
    if (x.is_contiguous() && sizes == x.sizes()) {
      extent = width *= x.numel();
      return;
    }
    c10::SmallVector<Axis, 5> all;
    for (int64_t axis = 0; axis < x.dim(); ++axis)
      if (sizes[axis] > 1 && x.stride(axis)) all.emplace_back(x.stride(axis) * width, sizes[axis]);
    std::sort(all.begin(), all.end());
    for (auto [stride, length] : all) {
      extent += stride * (length - 1);
      if (axes.empty() && stride <= width) {
        width = extent;
      } else {
        axes.emplace_back(stride, length);
      }
    }
  }

  int64_t begin, width, extent;
  std::vector<Axis> axes;  // the largest stride is last
};

// Tell if `a` is the same as `b`, or one run around it.
inline bool covers(const Region& a, const Region& b) {
  return a.begin <= b.begin && a.begin + a.extent >= b.begin + b.extent &&
         (a.axes.empty() || (a.axes == b.axes && a.width == b.width));
}

// This is exact. It cuts the coarser region along its outer axis, and tries the parts in reach.
inline bool overlap(const Region& a, const Region& b) {
  if (a.begin >= b.begin + b.extent || b.begin >= a.begin + a.extent) return false;
  if (a.axes.empty() && b.axes.empty()) return true;
  if (a.axes.empty() || (!b.axes.empty() && a.axes.back() < b.axes.back())) return overlap(b, a);
  const auto [stride, length] = a.axes.back();
  Region part = a;
  part.axes.pop_back();
  part.extent -= stride * (length - 1);
  for (int64_t i = std::max<int64_t>((b.begin - a.begin - part.extent) / stride, 0);
       i < length && (part.begin = a.begin + i * stride) < b.begin + b.extent; ++i)
    if (overlap(part, b)) return true;
  return false;
}

}  // namespace mc2emu
