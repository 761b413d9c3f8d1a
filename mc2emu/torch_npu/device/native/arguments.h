// An operator's arguments and results, on the dispatcher's stack.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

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

inline bool is_written(const c10::FunctionSchema& schema, size_t index) {
  const auto* alias = schema.arguments()[index].alias_info();
  return alias && alias->isWrite();
}

inline std::span<c10::IValue> top(Stack* stack, size_t count) {
  return std::span(*stack).last(count);
}

}  // namespace mc2emu
