// Registers the device with torch. It is compiled at first use, as torch has no stable ABI for
// this.

#include <ATen/NativeFunctions.h>
#include <ATen/native/transformers/attention.h>
#include <pthread.h>

#include "autocast.h"
#include "matmul.h"
#include "queues.h"

namespace mc2emu {
namespace {

using Key = c10::DispatchKey;
using Kernel = torch::CppFunction;

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> type,
                 std::optional<at::Layout>, std::optional<c10::Device> device, std::optional<bool>,
                 std::optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, device_memory, c10::DispatchKeySet(Key::PrivateUse1),
                                   c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> type, std::optional<at::Layout>,
                         std::optional<c10::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, strides, device_memory,
                                           c10::DispatchKeySet(Key::PrivateUse1),
                                           c10::dtype_or_default(type));
}

at::Tensor& set_empty(at::Tensor& x) { return x.set_(at::empty({0}, x.options())); }

// The CPU's kernel would draw from the CPU's generator.
std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& x, double p,
                                           std::optional<bool> train) {
  if (!train.value_or(true)) return {x.clone(), at::ones_like(x, at::kBool)};
  at::Tensor kept = at::empty_like(x, at::kBool).bernoulli_(1 - p);
  return {x.mul(kept).mul_(p == 1 ? 0 : 1 / (1 - p)), kept};
}

// This lets Module.to keep each Parameter object, and so its class and any weight tying.
bool can_take_data(const at::Tensor& self, const at::Tensor& from) {
  auto plain = [](const at::Tensor& x) {
    return (x.is_cpu() || x.is_privateuseone()) && x.layout() == at::kStrided &&
           !x.is_quantized() && !x.is_nested() && !x.key_set().has(Key::Python);
  };
  return (plain(self) && plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

// The vendor's functions read their operands through this.
at::Tensor host_alias(const at::Tensor& x) {
  TORCH_CHECK(!x.key_set().has(Key::Python), "expected a plain tensor, not one such as a DTensor");
  Launch launch("a function of torch_npu");
  launch.uses(x, false);
  launch.start(x.device());
  // `numpy()` forbids a storage to grow, so this has one of its own, which keeps the block's alive.
  auto* owner = new c10::Storage(block_of(x.storage()).host);
  auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
  return tensor_on(
      host_storage(owner->nbytes(), {owner->mutable_data(), owner, release, c10::kCPU}), x);
}

int64_t attention_kernel(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double p, bool is_causal,
                         std::optional<double> scale, bool enable_gqa) {
  // The CPU's fused kernel gives a mask no gradient. The CPU's own choice would not notice, as the
  // mask's alias does not require one.
  if (mask && mask->defined() && mask->requires_grad()) return int64_t(at::SDPBackend::math);
  return at::_fused_sdp_choice(query, key, value, mask, p, is_causal, scale, enable_gqa);
}

// The NPU takes any integers as this argument, and the CPU's kernel only a wider type.
template <size_t index, at::ScalarType wide>
void with_any_integers(const c10::OperatorHandle& op, Stack* stack) {
  c10::IValue& argument = top(stack, op.schema().arguments().size())[index];
  const auto own = argument.toTensor().scalar_type();
  const bool widens = at::isIntegralType(own, /*includeBool=*/false);
  if (widens) argument = argument.toTensor().to(wide);
  on_host<false>(op, stack);
  if (widens && at::isFloatingType(wide)) stack->back() = stack->back().toTensor().to(own);
}

at::Tensor one_hot(const at::Tensor& x, int64_t classes) {
  return at::native::one_hot(x.scalar_type() == at::kInt ? x.to(at::kLong) : x, classes);
}

Kernel kernel_for(const c10::FunctionSchema& schema) {
  auto name = schema.name().substr(std::strlen("aten::"));
  auto* result = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if ((result && !result->isWrite()) || name == "set_" || name == "is_set_to")
    return Kernel::makeFromBoxedFunction<&view_kernel>();
  if (matmul_form(schema.name())) return Kernel::makeFromBoxedFunction<&matmul_kernel>();
  return Kernel::makeFromBoxedFunction<&on_host<false>>();
}

void register_operators(torch::Library& aten) {
  aten.impl("empty.memory_format", &empty);
  aten.impl("empty_strided", &empty_strided);
  // The commonest views skip the cost of boxing.
  aten.impl("as_strided", &at::native::as_strided_tensorimpl);
  aten.impl("view", &at::native::view);
  aten.impl("set_", &set_empty);
  aten.impl("native_dropout", &dropout);
  aten.impl("record_stream", [](at::Tensor&, c10::Stream) {});
  aten.impl("_has_compatible_shallow_copy_type", &can_take_data);
  aten.impl("copy_", Kernel::makeFromBoxedFunction<&on_host<true>>());
  aten.impl("one_hot", &one_hot);
  aten.impl("histc", Kernel::makeFromBoxedFunction<&with_any_integers<0, at::kDouble>>());
  aten.impl("nll_loss_forward", Kernel::makeFromBoxedFunction<&with_any_integers<1, at::kLong>>());
  aten.impl("nll_loss_backward", Kernel::makeFromBoxedFunction<&with_any_integers<2, at::kLong>>());
  // These are composites that would call a vendor's kernels.
  for (auto name : {"clone", "convolution", "convolution_backward"})
    aten.impl(name, Kernel::makeFromBoxedFunction<&on_host<false>>());

  // A fallback would not do, as the composite kernel of an operator outranks it.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && op->hasKernelForDispatchKey(Key::CPU) &&
        !op->hasKernelForDispatchKey(Key::PrivateUse1))
      aten.impl(c10::toString(name).c_str(), kernel_for(op->schema()));
  }
}

// Sparse and nested tensors stay on the CPU, so their operators must accept NPU operands too.
template <Key layout>
void register_mixed(torch::Library& aten) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && op->hasKernelForDispatchKey(layout))
      aten.impl(c10::toString(name).c_str(),
                Kernel::makeFromBoxedFunction<&on_host<true, layout>>());
  }
}

// Under relaxed rules, pass NPU tensors to a CPU backend as aliases.
void on_cpu_backend(const c10::OperatorHandle& op, Stack* stack) {
  TORCH_CHECK(is_relaxed(), "No backend type associated with device type npu (in ",
              op.schema().name(), "); use a group whose backend is \"hccl\"");
  on_host<true>(op, stack);
}

// This overrides torch's kernels, so silence its warning.
void register_collectives(torch::Library& c10d) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames())
    if (name.name.starts_with("c10d::"))
      c10d.impl(c10::toString(name).c_str(), Kernel::makeFromBoxedFunction<&on_cpu_backend>());
}

void start(int64_t devices, int64_t multiply, bool checks, std::vector<std::string> libraries) {
  checks_races = checks;
  library_paths = std::move(libraries);
  pthread_atfork([] { order.mutex.lock(); }, [] { order.mutex.unlock(); },
                 [] { order.mutex.unlock(), admitted = 0; });
  cube = reinterpret_cast<Multiply>(multiply);
  device_count = static_cast<c10::DeviceIndex>(std::min<int64_t>(devices, kMostDevices));
  c10::SetAllocator(kNpu, device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&attention_kernel);
}

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(mc2emu, library) {
  library.def("start", &start);
  library.def("host_alias", &host_alias);
  library.def("name_function", [](std::optional<std::string> name) {
    const auto* outer = std::exchange(function_name, name ? lasting(*name) : nullptr);
    return outer ? std::optional(*outer) : std::nullopt;
  });
  library.def("new_queue", &new_queue);
  library.def("enqueue", &enqueue);
  library.def("wait_for", &wait_for);
  library.def("pass_all", [](c10::Device device) { order.pass_all(device.index()); });
  library.def("future(Device device, int queue, int[] clock, Tensor[] outputs) -> Future(Tensor[])",
              Kernel::makeFromBoxedFunction<&future_of>());
  library.def("is_relaxed() -> bool");
  library.def("admit(int index) -> ()");
  library.def("finish(int queue, int time) -> ()");
  library.def("default_generator",
              [](int64_t index) { return std::optional(default_generator(index)); });
}
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) { register_operators(library); }
TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) { register_collectives(library); }
TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(Kernel::makeFromBoxedFunction<&on_host<false>>());
}
TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) { register_mixed<Key::SparseCPU>(library); }
TORCH_LIBRARY_IMPL(aten, SparseCsrPrivateUse1, library) {
  register_mixed<Key::SparseCsrCPU>(library);
}
TORCH_LIBRARY_IMPL(aten, NestedTensorPrivateUse1, library) {
  register_mixed<Key::NestedTensorCPU>(library);
}
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", &can_take_data);
}
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) { register_autocast(library); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(Kernel::makeFallthrough()); }

}  // namespace mc2emu
