// A dry run skips every kernel that has a large tensor. Its results are pages that nothing touches.
#pragma once

#include <ATen/EmptyTensor.h>
#include <sys/mman.h>

#include "arguments.h"
#include "launch.h"

namespace mc2emu {

inline bool is_dry = false;
inline thread_local bool is_in_kernel = false;  // one of the CPU's, for the device
constexpr size_t kLazyBytes = 1 << 18;

inline bool is_index(const at::Tensor& x) {
  const auto type = x.scalar_type();
  return type == at::kBool || type == at::kInt || type == at::kLong;
}

// Indices and masks are computed up to a larger size, as shapes and routing depend on them.
inline bool is_large(const at::Tensor& x) {
  if (is_index(x)) return x.numel() > 1 << 22;
  return x.numel() > (x.scalar_type() == at::kByte ? 1 << 20 : 1 << 16);  // bytes may hold a pickle
}

// Each router's number of experts, and of those that it chooses.
inline auto& routers_sizes = *new std::unordered_set<int64_t>;

// A table of the routing has integers, or a number for each pair or for each token and expert.
inline bool is_large_for_routing(const at::Tensor& x) {
  if (!is_large(x)) return false;
  Order::Lock lock(order.mutex);
  auto is_routers = [](int64_t size) { return routers_sizes.contains(size); };
  const bool is_table =
      is_index(x) || x.dim() == 1 || (x.dim() == 2 && std::ranges::any_of(x.sizes(), is_routers));
  return !is_table || x.numel() > 1 << 26;
}

inline Values values_of(const at::Tensor& x) {
  return is_dry && x.is_privateuseone() ? block_of(x.storage()).history->values : Values::kKnown;
}

inline void mark(const at::Tensor& x, Values values) {
  block_of(x.storage()).history->values = std::max(values_of(x), values);
}

// Zeroed host memory, which a large block takes only where it is written.
struct LazyMemory final : c10::Allocator {
  static constexpr size_t kHeader = 64;  // it holds the block's size, and keeps it aligned

  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, nullptr, &release, c10::kCPU};
    size = (size + 2 * kHeader - 1) / kHeader * kHeader;
    void* block = size < kLazyBytes ? std::aligned_alloc(kHeader, size)
                                    : mmap(nullptr, size, PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK(block && block != MAP_FAILED, "a dry run cannot map ", size, " bytes");
    size < kLazyBytes ? void(std::memset(block, 0, size))
                      : void(madvise(block, size, MADV_NOHUGEPAGE));
    *static_cast<size_t*>(block) = size;
    void* data = static_cast<char*>(block) + kHeader;
    return {data, data, &release, c10::kCPU};
  }
  static void release(void* data) {
    if (!data) return;
    void* block = static_cast<char*>(data) - kHeader;
    const size_t size = *static_cast<size_t*>(block);
    size < kLazyBytes ? std::free(block) : void(munmap(block, size));
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t count) const override {
    copy_bytes(to, from, count);
  }
};

// What an operator would return: meta tensors, and the shapes of the arguments that it writes.
struct Outcome {
  Stack arguments, results;
  bool is_large = false, is_large_for_routing = false;
};

inline void add_to(Signature& signature, const c10::IValue& x) {
  signature.add(x.isList() ? x.toListRef().size() : x.isNone());
  if (x.isList()) {
    for (const c10::IValue& item : x.toListRef()) add_to(signature, item);
  } else if (x.isTensor()) {
    if (x.toTensor().defined()) signature.add(x.toTensor(), Signature::Role(x.toTensor().is_cpu()));
  } else if (x.isInt() || x.isDouble() || x.isBool() || x.isString()) {
    signature.add(c10::IValue::hash(x)), signature.add(x.isDouble() + 2 * x.isBool());
  }
}

// Run the operator's shape rule, once for each signature. Return nothing if it has none, if a shape
// depends on values, or if the arguments are wrong.
inline const Outcome* outcome_of(const c10::OperatorHandle& op, std::span<c10::IValue> arguments) {
  static auto& known = *new std::unordered_map<uint64_t, std::optional<Outcome>>;
  Signature signature;
  signature.add(routers_sizes.size());
  for (const c10::IValue& argument : arguments) add_to(signature, argument);
  const uint64_t key = signature.hash(&op.schema());
  {
    Order::Lock lock(order.mutex);
    if (auto found = known.find(key); found != known.end())
      return found->second ? &*found->second : nullptr;
  }
  std::optional<Outcome> outcome(Outcome{Stack(arguments.begin(), arguments.end())});
  auto measured = [&](const at::Tensor& x) {
    outcome->is_large |= is_large(x);
    outcome->is_large_for_routing |= is_large_for_routing(x);
    return x;
  };
  for (c10::IValue& argument : outcome->arguments) {
    if (argument.isGenerator()) argument = c10::IValue();
    if (argument.isDevice()) argument = c10::Device(c10::kMeta);
    map_tensors(argument, [&](const at::Tensor& x) -> at::Tensor {
      if (x.is_cpu() && !x.dim()) return x;
      return measured(at::detail::empty_strided_meta(x.sizes(), x.strides(), x.scalar_type()));
    });
  }
  try {
    outcome->results = outcome->arguments;
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &outcome->results);
    for (c10::IValue& result : outcome->results) map_tensors(result, measured);
  } catch (const std::exception&) {
    outcome.reset();
  }
  Order::Lock lock(order.mutex);
  const auto& kept = known.try_emplace(key, std::move(outcome)).first->second;
  return kept ? &*kept : nullptr;
}

// In place of the CPU's kernel: replace its arguments on the stack with results that hold zeros.
inline void skip(const c10::FunctionSchema& schema, const Outcome& outcome, Stack* stack) {
  Stack arguments = torch::jit::pop(*stack, schema.arguments().size()), written;
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (!is_written(schema, index)) continue;
    written.push_back(arguments[index]);
    if (!arguments[index].isTensor() || !schema.arguments()[index].is_out()) continue;
    const auto sizes = outcome.arguments[index].toTensor().sizes();
    if (arguments[index].toTensor().sizes() != sizes) arguments[index].toTensor().resize_(sizes);
  }
  auto next = written.begin();
  for (size_t index = 0; index < outcome.results.size(); ++index) {
    if (schema.returns()[index].alias_info()) {
      stack->push_back(*next++);
      continue;
    }
    map_tensors(stack->emplace_back(outcome.results[index]), [](const at::Tensor& x) -> at::Tensor {
      return at::detail::empty_strided_cpu(x.sizes(), x.strides(), x.scalar_type());
    });
  }
}

// A model may be built on the CPU, so an operator that changes a large weight there is skipped too.
inline void unless_large(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const auto arguments = top(stack, count);
  const at::Tensor& self = arguments[0].toTensor();
  const bool is_fetch =
      count > 1 && arguments[1].isTensor() && arguments[1].toTensor().is_privateuseone();
  const bool is_weight =
      self.is_floating_point() && self.numel() > (self.dim() > 1 ? 1 << 18 : 1 << 24);
  if (self.is_cpu() && is_weight && !is_fetch && !is_in_kernel)
    return torch::jit::drop(stack, count - 1);
  op.redispatchBoxed(
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect),
      stack);
}

// By operator and line, how often the host has read a value that is not known.
inline auto& unknown_reads = *new std::map<std::string, int64_t>;

inline void note_unknown_read(const std::string& op) {
  const std::string site = current_site().text();
  Order::Lock lock(order.mutex);
  ++unknown_reads[shown(op) + " " + site];
}

}  // namespace mc2emu
