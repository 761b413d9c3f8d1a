// The device's operators, which are the CPU's kernels on aliases.
#pragma once

#include <span>

#include "aliases.h"

namespace mc2emu {

using Stack = torch::jit::Stack;
constexpr c10::DispatchKeySet kCpuKernel(c10::DispatchKey::CPU);

// Replace each tensor within an argument or a result.
template <class F>
void map_tensors(c10::IValue& value, const F& replace) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = replace(value.toTensor());
  } else if (value.isList()) {
    auto list = value.toList();
    auto kind = list.elementType()->kind();
    if (kind != c10::TypeKind::TensorType && kind != c10::TypeKind::OptionalType &&
        kind != c10::TypeKind::ListType)
      return;
    list = list.copy();
    for (size_t index = 0; index < list.size(); ++index) {
      c10::IValue item = list.get(index);
      map_tensors(item, replace);
      list.set(index, std::move(item));
    }
    value = std::move(list);
  }
}

inline std::span<c10::IValue> top(Stack* stack, size_t count) {
  return std::span(*stack).last(count);
}

// An operator takes a scalar or indices from the CPU, but not to write to or to index.
inline void check_device(const c10::FunctionSchema& schema, size_t index, const at::Tensor& x,
                         c10::Device device) {
  auto* alias = schema.arguments()[index].alias_info();
  bool is_index = index && !at::isFloatingType(x.scalar_type()) &&
                  schema.arguments()[index].name().starts_with("ind") &&
                  schema.name().find("index") != std::string::npos;
  TORCH_CHECK(x.is_cpu() && !(alias && alias->isWrite()) && (!x.dim() || is_index),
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
    auto is_mask = [](auto& x) { return x.isTensor() && x.toTensor().element_size() == 1; };
    return std::ranges::any_of(arguments[1].toListRef(), is_mask);
  }
  return std::ranges::any_of(op.getTags(), [](at::Tag tag) {
    return tag == at::Tag::data_dependent_output || tag == at::Tag::dynamic_output_shape;
  });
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
  for (size_t index = 0; index < arguments.size(); ++index) {
    auto& argument = arguments[index];
    const auto* alias = schema.arguments()[index].alias_info();
    const bool writes = (alias && alias->isWrite()) || (trains_norm && (index == 3 || index == 4));
    map_tensors(argument, [&](const at::Tensor& x) {
      if (resizes && !is_idle) settle(x.storage());
      if (!is_idle) launch.uses(x, writes);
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
  op.redispatchBoxed(c10::DispatchKeySet(kernel), stack);
  aliases.carry_back();
  for (auto& result : top(stack, schema.returns().size())) {
    map_tensors(result, [&](const at::Tensor& x) {
      auto same = [&](const auto& operand) { return operand.second.is_same(x); };
      // The device has dense tensors only.
      bool stays = x.layout() != at::kStrided || x.is_nested() || x.is_quantized() ||
                   std::any_of(elsewhere.begin(), elsewhere.end(), same);
      if (stays) return x;
      return resizes ? aliases.on_device(x, *device) : launch.made(aliases.on_device(x, *device));
    });
  }
  if (blocks) order.synchronize(own);
}

// A view's CPU kernel touches no memory, so it works on NPU tensors without aliases.
inline void view_kernel(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(kCpuKernel, stack);
}

}  // namespace mc2emu
