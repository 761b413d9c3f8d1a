// The parts of a tensor that an operator picks by indices, such as some rows of a cache.
#pragma once

#include <ATen/record_function.h>

#include <memory>
#include <span>

#include "regions.h"

namespace mc2emu {

// Few operators are ever compared with another stream's, so the indices are read only then.
class Picks {
 public:
  struct Index {
    int64_t axis;
    at::Tensor values;  // on the CPU
  };

  static constexpr int64_t kMostIndices = 1 << 18;

  // With no indices, or with too many, it is not known which parts are picked.
  Picks(const at::Tensor& x, std::vector<Index> indices)
      : sizes_(x.sizes().vec()), strides_(x.strides().vec()), indices_(std::move(indices)) {
    std::vector<int64_t> sizes = sizes_;
    for (auto& [axis, values] : indices_) {
      std::vector<int64_t> stored = values.sizes().vec();
      for (int64_t at = 0; at < values.dim(); ++at)
        if (stored[at] && !values.stride(at)) stored[at] = 1;
      values = at::native::as_strided_tensorimpl(values, stored, values.strides());
      sizes[axis] = 1, count_ += values.numel();
    }
    if (count_ > kMostIndices) indices_.clear(), count_ = 0;
    for (int64_t& stride : strides_) stride *= x.itemsize();
    part_ = Region(x, sizes);
  }

  bool are_known() const { return !indices_.empty(); }

  // Copy the indices, which the program may change, and return their number.
  int64_t keep() {
    const at::DisableRecordFunctionGuard unprofiled;
    for (Index& index : indices_) index.values = index.values.clone();
    return count_;
  }

  // Tell if any part meets `test`, among those in reach of `other`. `whole` is the tensor's region.
  template <class F>
  bool any(const Region& whole, const Region& other, const F& test) {
    if (!offsets_) offsets_ = offsets();
    Region part = part_;
    auto at = std::ranges::upper_bound(*offsets_, other.begin - whole.begin - part.extent);
    for (; at != offsets_->end(); ++at) {
      if ((part.begin = whole.begin + *at) >= other.begin + other.extent) break;
      if (test(part)) return true;
    }
    return false;
  }

 private:
  std::vector<int64_t> offsets() const try {
    const at::DisableRecordFunctionGuard unprofiled;
    at::Tensor sum = at::zeros({}, at::kLong);
    for (const auto& [axis, values] : indices_)
      sum = sum.add(values.to(at::kLong).remainder(sizes_[axis]), strides_[axis]);
    const at::Tensor sorted = std::get<0>(at::_unique(sum));
    return {sorted.data_ptr<int64_t>(), sorted.data_ptr<int64_t>() + sorted.numel()};
  } catch (const c10::Error&) {
    return {};  // the operator itself refuses indices whose shapes differ
  }

  std::vector<int64_t> sizes_, strides_;
  std::vector<Index> indices_;
  int64_t count_ = 0;
  Region part_{0, 0};
  std::optional<std::vector<int64_t>> offsets_;
};

// Return the integer indices by which an operator picks from its first argument, if it touches no
// other part of that. A mask counts as its whole axes, and so do a gather's other axes.
inline std::vector<Picks::Index> indices_of(const c10::FunctionSchema& schema,
                                            std::span<c10::IValue> arguments) {
  std::vector<Picks::Index> found;
  const std::string& name = schema.name();
  if (name == "aten::index" || name == "aten::_index_put_impl_") {
    for (int64_t axis = 0; const c10::IValue& item : arguments[1].toListRef()) {
      const at::Tensor index = item.isTensor() ? item.toTensor() : at::Tensor();
      const bool is_mask = index.defined() && index.element_size() == 1;
      if (index.defined() && !is_mask) found.push_back({axis, index});
      axis += is_mask ? index.dim() : 1;
    }
  } else if (arguments.size() > 2 && schema.arguments()[2].name() == "index" &&
             name.starts_with("aten::") && arguments[1].isInt() && arguments[2].isTensor() &&
             (name.ends_with('_') || name == "aten::index_select" || name == "aten::gather")) {
    const int64_t axis = arguments[1].toInt();
    found.push_back({axis + (axis < 0) * arguments[0].toTensor().dim(), arguments[2].toTensor()});
  }
  auto is_wrong = [&](const Picks::Index& index) {
    return index.axis < 0 || index.axis >= arguments[0].toTensor().dim();
  };
  if (std::ranges::any_of(found, is_wrong)) found.clear();
  return found;
}

}  // namespace mc2emu
