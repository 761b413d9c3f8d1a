// The device's operators, which are the CPU's kernels on aliases.
#pragma once

#include <c10/util/ScopeExit.h>

#include "aliases.h"
#include "dry.h"

namespace mc2emu {

// An operator takes a scalar or indices from the CPU, but not to write to or to index.
inline void check_device(const c10::FunctionSchema& schema, size_t index, const at::Tensor& x,
                         c10::Device device) {
  bool may_index = index && !at::isFloatingType(x.scalar_type()) &&
                   schema.arguments()[index].name().starts_with("ind") &&
                   schema.name().find("index") != std::string::npos;
  TORCH_CHECK(x.is_cpu() && !is_written(schema, index) && (!x.dim() || may_index),
              "Expected all tensors to be on the same device, but found at least two devices, ",
              device, " and ", x.device(), "! (when checking argument ",
              schema.arguments()[index].name(), " of ", schema.name(), ")");
}

// As on the device, the host waits for its stream when it needs a value or a result's shape.
inline bool blocks_host(const c10::OperatorHandle& op, std::span<c10::IValue> arguments) {
  if (function_name) return false;
  const std::string& name = op.schema().name();
  if (name == "aten::copy_") {
    const bool crosses = arguments[0].toTensor().is_cpu() || arguments[1].toTensor().is_cpu();
    return crosses && !arguments[2].toBool();
  }
  if (name == "aten::index") {
    auto is_mask = [](auto& x) {
      return x.isTensor() && x.toTensor().defined() && x.toTensor().element_size() == 1;
    };
    return std::ranges::any_of(arguments[1].toListRef(), is_mask);
  }
  return std::ranges::any_of(op.getTags(), [](at::Tag tag) {
    return tag == at::Tag::data_dependent_output || tag == at::Tag::dynamic_output_shape;
  });
}

// Return what an operator picks from its first argument, or nothing if it may touch all of it.
inline std::shared_ptr<Picks> picks_of(const c10::FunctionSchema& schema,
                                       std::span<c10::IValue> arguments) {
  std::vector<Picks::Index> indices = indices_of(schema, arguments);
  if (!checks_races || indices.empty() || !arguments[0].toTensor().is_privateuseone())
    return nullptr;
  auto is_unknown = [](const Picks::Index& x) { return values_of(x.values) != Values::kKnown; };
  if (std::ranges::any_of(indices, is_unknown)) indices.clear();
  for (auto& [axis, x] : indices)
    if (x.is_privateuseone()) x = host_memory(x);
  return std::make_shared<Picks>(arguments[0].toTensor(), std::move(indices));
}

// Run the CPU's kernel in a dry run, or skip it. Return what is known of its results.
// A kernel that fails on unknown values is skipped after all, as it may take the real ones.
inline Values run_or_skip(const c10::OperatorHandle& op, const Outcome* outcome, Values values,
                          c10::DispatchKeySet kernel, Stack* stack) {
  if (!outcome ||
      !(values == Values::kRouted ? outcome->is_large_for_routing : outcome->is_large)) {
    const Stack before = *stack;
    const auto leave =
        c10::make_scope_exit([outer = std::exchange(is_in_kernel, true)] { is_in_kernel = outer; });
    try {
      op.redispatchBoxed(kernel, stack);
      return values;
    } catch (const c10::Error&) {
      if (!outcome || values == Values::kKnown) throw;
      *stack = before;
    }
  }
  skip(op.schema(), *outcome, stack);
  return Values::kUnknown;
}

// Run the CPU's kernel. Refuse an operand on another device, unless the operator `mixes` devices.
template <bool mixes, c10::DispatchKey kernel = c10::DispatchKey::CPU>
void on_host(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  auto arguments = top(stack, schema.arguments().size());
  Aliases aliases;
  std::optional<c10::Device> device;
  c10::SmallVector<std::pair<size_t, at::Tensor>, 2> elsewhere;
  Launch launch(schema.name());
  const bool blocks = blocks_host(op, arguments), resizes = schema.name() == "aten::resize_";
  // A tensor that does not grow is not touched. Batch norm's schema omits what training writes.
  const bool is_idle = resizes && c10::multiply_integers(arguments[1].toDimVector()) <=
                                      arguments[0].toTensor().numel();
  const bool trains_norm = schema.name() == "aten::native_batch_norm" && arguments[5].toBool();
  const bool is_dense_work = !resizes && kernel == c10::DispatchKey::CPU;
  const Outcome* outcome = is_dry && is_dense_work ? outcome_of(op, arguments) : nullptr;
  const auto picks = is_dense_work ? picks_of(schema, arguments) : nullptr;
  c10::SmallVector<at::Tensor, 2> written;
  Values values = Values::kKnown;
  for (size_t index = 0; index < arguments.size(); ++index) {
    auto& argument = arguments[index];
    const bool writes = is_written(schema, index) || (trains_norm && (index == 3 || index == 4));
    const bool is_out = schema.arguments()[index].is_out();
    if (argument.isBool()) launch.signature.add(argument.toBool());
    map_tensors(argument, [&](const at::Tensor& x) {
      if (resizes && !is_idle) settle(x.storage());
      if (!is_idle)
        launch.uses(x, is_out ? Signature::kWritten : Signature::Role(writes),
                    index ? nullptr : picks);
      if (is_dry && x.is_privateuseone()) {
        values = std::max(values, values_of(x));
        if (writes) written.push_back(x);
      }
      if (!device && x.is_privateuseone()) device = x.device();
      if (device != x.device()) elsewhere.emplace_back(index, x);
      return x.is_privateuseone() ? aliases.on_host(x) : x;
    });
    if (argument.isDevice() && argument.toDevice().is_privateuseone()) {
      device = npu(argument.toDevice().index());
      argument = c10::Device(c10::kCPU);
    }
  }
  device = device.value_or(npu());
  if constexpr (!mixes)
    for (const auto& [index, x] : elsewhere) check_device(schema, index, x, *device);
  static const auto generator_type = c10::OptionalType::get(c10::GeneratorType::get());
  for (size_t index = 0; index < arguments.size(); ++index) {
    auto& argument = arguments[index];
    if (argument.isGenerator() && argument.toGenerator().device().is_cpu()) {
      TORCH_CHECK(is_relaxed(), "Expected a 'npu' device type for generator but found 'cpu'");
    } else if (argument.isGenerator()) {
      argument = next_draw(argument.toGenerator());
    } else if (argument.isNone() && *schema.arguments()[index].type() == *generator_type) {
      argument = next_draw(default_generator(device->index()));
    }
  }

  // A copy between two NPUs waits for the current streams of both, and both wait for it.
  const c10::Stream own = current_stream(*device);
  for (const auto& [index, x] : elsewhere)
    if (x.is_privateuseone()) order.wait(own, order.clock_of(current_stream(x.device())));
  launch.start(*device);
  for (const auto& [index, x] : elsewhere)
    if (x.is_privateuseone()) order.wait(current_stream(x.device()), order.clock_of(own));

  c10::impl::ExcludeDispatchKeyGuard as_given(c10::DispatchKey::AutocastCPU);
  if (values != Values::kKnown && blocks && (!mixes || written.empty()))
    note_unknown_read(schema.name());
  if (is_dry) {
    values = run_or_skip(op, outcome, values, c10::DispatchKeySet(kernel), stack);
  } else {
    op.redispatchBoxed(c10::DispatchKeySet(kernel), stack);
  }
  aliases.carry_back();
  for (auto& result : top(stack, schema.returns().size())) {
    map_tensors(result, [&](const at::Tensor& x) {
      auto same = [&](const auto& operand) { return operand.second.is_same(x); };
      // The device has dense tensors only.
      bool stays = x.layout() != at::kStrided || x.is_nested() || x.is_quantized() ||
                   std::any_of(elsewhere.begin(), elsewhere.end(), same);
      if (stays) return x;
      at::Tensor own = aliases.on_device(x, *device);
      if (is_dry) written.push_back(own);
      return resizes ? own : launch.made(std::move(own));
    });
  }
  for (const at::Tensor& x : written) mark(x, values);
  if (is_dense_work) launch.charge();
  if (blocks) order.synchronize(own);
}

// An operator that is one kernel on the NPU, and a loop over other operators here.
inline void fused_kernel(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  Signature signature;
  c10::Device device = npu();
  auto add = [&](c10::IValue value, Signature::Role role) {
    map_tensors(value, [&](const at::Tensor& x) {
      if (x.is_privateuseone()) signature.add(x, role), device = x.device();
      return x;
    });
  };
  for (size_t index = 0; auto& argument : top(stack, schema.arguments().size()))
    add(argument, Signature::Role(is_written(schema, index++)));
  {
    const Fused parts(schema.name());
    op.redispatchBoxed(kCpuKernel, stack);
  }
  for (auto& result : top(stack, schema.returns().size())) add(result, Signature::kWritten);
  if (!function_name)
    timeline.charge(current_of(device), timeline.price_of(schema.name(), signature));
}

// A view's CPU kernel touches no memory itself, so it works on NPU tensors without aliases.
inline void view_kernel(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(kCpuKernel, stack);
}

}  // namespace mc2emu
