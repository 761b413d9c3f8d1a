// Registers the device with torch. It is compiled at first use, as torch has no stable ABI for
// this.

#include <ATen/NativeFunctions.h>
#include <pthread.h>

#include "attention.h"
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
  launch.uses(x, Signature::kRead);
  launch.start(x.device());
  // `numpy()` forbids a storage to grow, so this has one of its own, which keeps the block's alive.
  auto* owner = new c10::Storage(block_of(x.storage()).host);
  auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
  return tensor_on(
      host_storage(owner->nbytes(), {owner->mutable_data(), owner, release, c10::kCPU}), x);
}

// The NPU takes any integers as this argument, and the CPU's kernel only a wider type.
template <size_t index, at::ScalarType wide>
void with_any_integers(const c10::OperatorHandle& op, Stack* stack) {
  c10::IValue& argument = top(stack, op.schema().arguments().size())[index];
  const auto own = argument.toTensor().scalar_type();
  const bool widens = at::isIntegralType(own, /*includeBool=*/false);
  auto cast = [&](c10::IValue& x, at::ScalarType type) {
    const Fused parts(op.schema().name());
    x = at::native::_to_copy(x.toTensor(), type);
  };
  if (widens) cast(argument, wide);
  on_host<false>(op, stack);
  if (widens && at::isFloatingType(wide)) cast(stack->back(), own);
}

// torch_npu turns a plain cast to float64 into one to float32, and programs depend on that.
at::Tensor to_copy(const at::Tensor& x, std::optional<at::ScalarType> type,
                   std::optional<at::Layout> layout, std::optional<c10::Device> device,
                   std::optional<bool> pins, bool non_blocking,
                   std::optional<c10::MemoryFormat> format) {
  if (type == at::kDouble && type != x.scalar_type() && !layout && !device &&
      ask_python<bool>("mc2emu::lacks_float64")) {
    TORCH_WARN_ONCE("this NPU has no float64, so a cast to it gives float32");
    type = at::kFloat;
  }
  return at::native::_to_copy(x, type, layout, device, pins, non_blocking, format);
}

at::Tensor one_hot(const at::Tensor& x, int64_t classes) {
  return at::native::one_hot(x.scalar_type() == at::kInt ? x.to(at::kLong) : x, classes);
}

constexpr int64_t kMostExperts = 2048;  // a choice among more, such as words, is no routing

// In a dry run, a choice among a router's unknown scores is the job's typical one.
void top_k(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = top(stack, op.schema().arguments().size());
  const at::Tensor scores = arguments[0].toTensor();
  const int64_t axis = arguments[2].toInt();
  on_host<false>(op, stack);
  const at::Tensor& indices = stack->back().toTensor();
  if (!scores.is_floating_point() || scores.dim() < 2 || (axis != -1 && axis != scores.dim() - 1) ||
      values_of(indices) == Values::kKnown || scores.size(-1) > kMostExperts)
    return;
  {
    Order::Lock lock(order.mutex);
    routers_sizes.insert({scores.size(-1), indices.size(-1)});
  }
  mark(indices, Values::kRouted);
  const Fused parts(op.schema().name());
  ask_python<void, const at::Tensor&>("mc2emu::route", host_alias(indices), scores.size(-1));
}

Kernel kernel_for(const c10::FunctionSchema& schema) {
  auto name = schema.name().substr(std::strlen("aten::"));
  auto* result = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  // These two only call other operators, which have their own times.
  const bool is_layer =
      name == "_transformer_encoder_layer_fwd" || name == "_native_multi_head_attention";
  if ((result && !result->isWrite()) || name == "set_" || name == "is_set_to" || is_layer)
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
  aten.impl("_to_copy", &to_copy);
  aten.impl("topk", Kernel::makeFromBoxedFunction<&top_k>());
  aten.impl("scaled_dot_product_attention", &attention);
  aten.impl("_fused_sdp_choice", &at::native::_fused_sdp_choice_cpp);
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
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(Key::PrivateUse1))
      continue;
    if (op->hasKernelForDispatchKey(Key::CPU))
      aten.impl(c10::toString(name).c_str(), kernel_for(op->schema()));
    else if (name.name.starts_with("aten::_foreach_"))
      aten.impl(c10::toString(name).c_str(), Kernel::makeFromBoxedFunction<&fused_kernel>());
  }
}

void start_dry_run() {
  is_dry = true;
  c10::SetCPUAllocator(new LazyMemory, /*priority=*/1);
  auto& aten =
      *new torch::Library(torch::Library::IMPL, "aten", Key::BackendSelect, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && name.name.ends_with('_') &&
        op->schema().returns().size() == 1 &&
        op->schema().returns()[0].type()->kind() == c10::TypeKind::TensorType &&
        !op->hasTag(at::Tag::inplace_view) && !op->hasKernelForDispatchKey(Key::BackendSelect))
      aten.impl(c10::toString(name).c_str(), Kernel::makeFromBoxedFunction<&unless_large>());
  }
}

// What Python needs of the timeline, for the kernels that it runs itself.
void register_timeline(torch::Library& library) {
  library.def("price(str op, int[] signature) -> int[]");
  library.def("flush() -> ()");
  library.def("capacity() -> int");
  library.def("mark_range", &mark_range);
  library.def("set_timeline", [](bool is_kept, int64_t host_launch_ns) {
    Order::Lock lock(order.mutex);
    timeline.is_kept = is_kept, timeline.host_launch_ns = host_launch_ns;
    timeline.prices.clear();
  });
  library.def("span", [] { return timeline.span; });
  library.def("charge", [](c10::Device device, int64_t kind, int64_t ns) {
    timeline.charge(current_of(device), {kind, ns});
  });
  // A kernel that communicates: return its stream and when it could start, and later say its end.
  library.def("arrive", [](c10::Device device) {
    Stream& stream = current_of(device);
    Order::Lock lock(order.mutex);
    timeline.launch(stream);
    return std::tuple(stream.name, timeline.span, stream.clock.ns());
  });
  library.def("hold",
              [](c10::Device device, int64_t ns) { order.wait(current_stream(device), ns); });
  library.def("take_timeline", [] {
    Order::Lock lock(order.mutex);
    std::vector<std::string> streams;
    for (const Stream& stream : order.streams) streams.push_back(stream.name);
    for (const Usage& usage : usages)
      if (timeline.span) timeline.peak = std::max<int64_t>(timeline.peak, usage.recent_peak);
    c10::Dict<std::string, int64_t> reads;
    for (const auto& [site, count] : std::exchange(unknown_reads, {})) reads.insert(site, count);
    return std::tuple(std::exchange(timeline.log, {}), streams, timeline.peak, reads);
  });
  library.def("start_dry_run", &start_dry_run);
  library.def("route(Tensor indices, int experts) -> ()");
  library.def("is_large(Tensor x) -> bool", &is_large);
  library.def("forget(Tensor x) -> ()", [](const at::Tensor& x) { mark(x, Values::kUnknown); });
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
  pthread_atfork([] { order.mutex.lock(), Block::mutex.lock(); },
                 [] { Block::mutex.unlock(), order.mutex.unlock(); },
                 [] { Block::mutex.unlock(), order.mutex.unlock(), admitted = 0; });
  cube = reinterpret_cast<Multiply>(multiply);
  device_count = static_cast<c10::DeviceIndex>(std::min<int64_t>(devices, kMostDevices));
  c10::SetAllocator(kNpu, device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(
      &at::native::_fused_sdp_choice_cpp);
}

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(mc2emu, library) {
  register_timeline(library);
  library.def("start", &start);
  library.def(
      "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float p, bool is_causal, "
      "float? scale, bool enable_gqa) -> Tensor");
  library.def("host_alias", &host_alias);
  library.def("host_memory(Tensor x) -> Tensor", &host_memory);
  library.def("lacks_float64() -> bool");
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
  library.def("finish(int queue, int time) -> int");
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
  library.impl("scaled_dot_product_attention", &attention);
}
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) { register_autocast(library); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(Kernel::makeFallthrough()); }

}  // namespace mc2emu
