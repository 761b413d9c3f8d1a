// The device's float matmuls, in the Cube's order.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>

#include "../../../_core/product.h"
#include "kernels.h"

namespace mc2emu {

inline Multiply cube = nullptr;  // the native core's

// An operator that computes [beta * self +] [alpha *] a @ b, and the axes of its a and b.
struct MatmulForm {
  int64_t a, b;
  bool adds = false, sums_batches = false;
};

inline const MatmulForm* matmul_form(std::string_view name) {
  static const std::map<std::string_view, MatmulForm> forms{{"aten::dot", {1, 1}},
                                                            {"aten::vdot", {1, 1}},
                                                            {"aten::mv", {2, 1}},
                                                            {"aten::addmv", {2, 1, true}},
                                                            {"aten::mm", {2, 2}},
                                                            {"aten::addmm", {2, 2, true}},
                                                            {"aten::bmm", {3, 3}},
                                                            {"aten::baddbmm", {3, 3, true}},
                                                            {"aten::addbmm", {3, 3, true, true}}};
  auto found = forms.find(name.substr(0, name.size() - name.ends_with('_')));
  return found == forms.end() ? nullptr : &found->second;
}

// A tensor as (batch, row, column), of which it has the axes that are true. It repeats along those
// that it lacks or where its size is 1.
struct Batches {
  Batches(const at::Tensor& x, std::array<bool, 3> has)
      : data(static_cast<const uint8_t*>(x.const_data_ptr())) {
    for (int64_t axis = 2, own = x.dim() - 1; axis >= 0 && own >= 0; --axis) {
      if (!has[axis]) continue;
      sizes[axis] = x.size(own);
      strides[axis] = sizes[axis] == 1 ? 0 : x.stride(own) * x.element_size();
      --own;
    }
  }

  const uint8_t* at(int64_t batch, int64_t row, int64_t column = 0) const {
    return data + batch * strides[0] + row * strides[1] + column * strides[2];
  }

  Matrix matrix(Real type, int64_t batch, int64_t row) const {
    // An axis of size 1 is never the contiguous one.
    auto stride = [&](int axis) {
      return sizes[axis] == 1 ? sizes[3 - axis] * strides[3 - axis] : strides[axis];
    };
    return {at(batch, row), type, stride(1), stride(2)};
  }

  const uint8_t* data;
  std::array<int64_t, 3> sizes{1, 1, 1}, strides{};
};

struct Matmul {
  Batches a, b;
  std::optional<Batches> self;
  float beta, alpha;
  bool is_bias;  // which starts the sums; any other `self` is added to them in float32
  bool sums_batches;

  // Bands of rows bound the memory of the float32 sums.
  template <class T>
  void write(Real type, T* result) const {
    const auto [batches, m, k] = a.sizes;
    const int64_t n = b.sizes[2], band = std::min(m, std::max<int64_t>((1 << 22) / n, 1));
    const auto sums = std::make_unique_for_overwrite<float[]>(band * n);
    for (int64_t batch = 0; batch < (sums_batches ? 1 : batches); ++batch) {
      for (int64_t top = 0; top < m; top += band) {
        const int64_t rows = std::min(band, m - top);
        auto given = [&](int64_t row, int64_t column) {
          return float(*reinterpret_cast<const T*>(self->at(batch, top + row, column)));
        };
        for (int64_t i = 0; i < n; ++i) sums[i] = is_bias ? given(0, i) : 0;
        for (int64_t row = 1; row < rows; ++row) std::copy_n(&sums[0], n, &sums[row * n]);
        for (int64_t i = batch; alpha != 0 && i < (sums_batches ? batches : batch + 1); ++i) {
          cube({a.matrix(type, i, top), b.matrix(type, i, 0), sums.get(), size_t(n), size_t(rows),
                size_t(k), size_t(n), usual_block(sizeof(T))},
               at::get_num_threads());
        }
        for (int64_t i = 0; !is_bias && (self || alpha != 1) && i < rows * n; ++i) {
          const float sum = self ? alpha * sums[i] + beta * given(i / n, i % n) : alpha * sums[i];
          sums[i] = sum == sum ? sum : std::numeric_limits<float>::quiet_NaN();
        }
        result = std::copy_n(sums.get(), rows * n, result);
      }
    }
  }
};

// The CPU's kernel gets the other dtypes, and the calls that torch refuses, which it explains.
inline void matmul_kernel(const c10::OperatorHandle& op, Stack* stack) {
  const auto& declared = op.schema().arguments();
  const MatmulForm& form = *matmul_form(op.schema().name());
  auto arguments = top(stack, declared.size());
  const at::Tensor &self = arguments[0].toTensor(), &a = arguments[form.adds].toTensor(),
                   &b = arguments[form.adds + 1].toTensor();
  const auto type = a.scalar_type();
  auto is_odd = [&](const c10::IValue& x) {
    if (!x.isTensor()) return x.isComplexDouble();
    return x.toTensor().scalar_type() != type || x.toTensor().device() != a.device();
  };
  if ((type != at::kFloat && type != at::kHalf && type != at::kBFloat16) || a.dim() != form.a ||
      b.dim() != form.b || std::ranges::any_of(arguments, is_odd))
    return on_host<false>(op, stack);

  const Batches left(a, {form.a > 2, form.a > 1, true}), right(b, {form.b > 2, true, form.b > 1});
  const std::array has{form.a > 2 && !form.sums_batches, form.a > 1, form.b > 1};
  at::DimVector shape;
  for (int axis = 0; axis < 3; ++axis)
    if (has[axis]) shape.push_back((axis < 2 ? left : right).sizes[axis]);
  const bool in_place = declared[0].alias_info();
  if (left.sizes[0] != right.sizes[0] || left.sizes[2] != right.sizes[1] ||
      (form.adds && !at::is_expandable_to(self.sizes(), shape)) ||
      (in_place && self.sizes() != at::IntArrayRef(shape)))
    return on_host<false>(op, stack);

  auto factor = [&](int index, float usual) {
    return form.adds ? float(arguments[index].toScalar().toDouble()) : usual;
  };
  const float beta = factor(3, 0), alpha = factor(4, 1);
  const bool is_bias = beta == 1 && alpha == 1 && form.b == 2 &&
                       (self.dim() == 1 || (self.dim() == 2 && self.size(0) == 1));
  const Matmul matmul{left,
                      right,
                      beta ? std::optional(Batches(self, has)) : std::nullopt,
                      beta,
                      alpha,
                      is_bias,
                      form.sums_batches};
  Launch launch(op.schema().name());
  if (beta) launch.uses(self, Signature::kRead);
  launch.uses(a, Signature::kRead), launch.uses(b, Signature::kRead);
  launch.start(a.device());
  at::Tensor result;
  {
    const Fused parts(op.schema().name());
    result = launch.made(at::empty(shape, a.options()));
    const bool skips = is_dry && (is_large(a) || is_large(b) || is_large(result));
    if (result.numel() && !skips) {
      if (type == at::kFloat) matmul.write(Real::Float32, result.data_ptr<float>());
      if (type == at::kHalf) matmul.write(Real::Float16, result.data_ptr<at::Half>());
      if (type == at::kBFloat16) matmul.write(Real::BFloat16, result.data_ptr<at::BFloat16>());
    }
    if (skips || std::max({values_of(self), values_of(a), values_of(b)}) != Values::kKnown)
      mark(result, Values::kUnknown);
    if (in_place) result = self.copy_(result);
    if (declared.back().is_out()) result = arguments.back().toTensor().resize_(shape).copy_(result);
  }
  launch.charge();
  torch::jit::drop(stack, declared.size());
  stack->emplace_back(std::move(result));
}

}  // namespace mc2emu
