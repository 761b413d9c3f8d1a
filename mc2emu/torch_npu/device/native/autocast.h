// torch.autocast("npu"), with the lists of operators that torch has for accelerators.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "kernels.h"

namespace mc2emu {

enum class Cast { kLower, kFloat32, kWidest };

template <Cast cast>
void autocast(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  auto arguments = top(stack, op.schema().arguments().size());
  auto type = cast == Cast::kFloat32 ? at::kFloat : at::autocast::get_autocast_dtype(kNpu);
  for (auto& argument : arguments)
    if (cast == Cast::kWidest && argument.isTensor())
      type = at::autocast::prioritize(type, argument.toTensor(), kNpu);
  for (auto& argument : arguments)
    map_tensors(argument, [&](auto& x) { return at::autocast::cached_cast(type, x, kNpu); });
  op.callBoxed(stack);
}

template <Cast cast>
void register_casts(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names)
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&autocast<cast>>());
}

inline void register_autocast(torch::Library& library) {
#define NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
  register_casts<Cast::kLower>(library, {AT_FORALL_LOWER_PRECISION_FP(NAME)});
  register_casts<Cast::kFloat32>(library, {AT_FORALL_FP32(NAME)});
  register_casts<Cast::kFloat32>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(NAME)});
  register_casts<Cast::kWidest>(library, {AT_FORALL_PROMOTE(NAME)});
#undef NAME
}

}  // namespace mc2emu
