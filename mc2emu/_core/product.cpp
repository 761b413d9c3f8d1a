// Divides a matmul among threads.
#include "product.h"

#include <algorithm>
#include <future>
#include <limits>
#include <vector>

#include "float_mode.h"

namespace mc2emu {
namespace {

// Fewer products than this take no longer than starting a thread does.
constexpr size_t kLeastProducts = 1 << 21;
// Parts are cut at whole squares, and share no cache line of their sums.
constexpr size_t kCut = 32;

void run_part(const Product& part, size_t threads, Multiply multiply) {
  const DefaultFloatMode mode;
  multiply(part, threads);
  // Which NaN an operation gives depends on the CPU.
  for (size_t row = 0; row < part.m; ++row) {
    float* const sums = part.sums + row * part.sums_stride;
    for (size_t i = 0; i < part.n; ++i) {
      sums[i] = sums[i] == sums[i] ? sums[i] : std::numeric_limits<float>::quiet_NaN();
    }
  }
}

}  // namespace

void run(const Product& whole, size_t threads, Multiply multiply) {
  if (!whole.m || !whole.n) return;
  const bool by_rows = whole.m > whole.n;
  const size_t length = std::max(whole.m, whole.n), cuts = (length + kCut - 1) / kCut;
  threads =
      std::max<size_t>(std::min({threads, cuts, whole.m * whole.k * whole.n / kLeastProducts}), 1);
  std::vector<std::future<void>> others;
  for (size_t i = threads; i--;) {
    const size_t first = cuts * i / threads * kCut;
    Product part = whole;
    (by_rows ? part.m : part.n) = std::min(cuts * (i + 1) / threads * kCut, length) - first;
    part.a = whole.a.from(by_rows ? first : 0, 0);
    part.b = whole.b.from(0, by_rows ? 0 : first);
    part.sums += by_rows ? first * whole.sums_stride : first;
    // A part for which no thread can be started is done in get().
    if (i) others.push_back(std::async(run_part, part, threads, multiply));
    if (!i) run_part(part, threads, multiply);
  }
  for (auto& other : others) other.get();
}

}  // namespace mc2emu
