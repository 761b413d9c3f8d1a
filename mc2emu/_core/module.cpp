// The Python binding; _native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <stdexcept>

#include "float_mode.h"
#include "product.h"
#include "sum.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace mc2emu {
namespace {

template <class T>
using Named = std::vector<std::pair<std::string, T>>;

template <class T>
T look_up(const Named<T>& table, const std::string& name) {
  for (const auto& [key, value] : table) {
    if (key == name) return value;
  }
  throw std::invalid_argument("the native core has no '" + name + "' on this machine");
}

struct Path {
  KernelFinder find_kernels;
  Multiply multiply;
};

// The paths that this CPU can run, slowest first.
Named<Path> find_paths() {
  Named<Path> found = {{"portable", {portable_kernels, portable_multiply}}};
#ifdef MC2EMU_X86
  __builtin_cpu_init();
  // Every CPU with AVX2 has F16C, for which older compilers have no test.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back({"avx2", {avx2_kernels, avx2_multiply}});
  }
  // Every CPU with BW has F, DQ and VL.
  if (__builtin_cpu_supports("avx512bw")) {
    found.push_back({"avx512", {avx512_kernels, avx512_multiply}});
  }
#endif
  return found;
}

const Named<Path> paths = find_paths();
std::pair<std::string, Path> path = paths.back();

Encoding plain(const std::string& dtype) {
  return look_up<Encoding>({{"float32", {Element::Float32, 32}},
                            {"float16", {Element::Float16, 16}},
                            {"bfloat16", {Element::BFloat16, 16}},
                            {"int8", {Element::Signed, 8}}},
                           dtype);
}

Encoding scaled(const std::string& element, const std::string& scale, size_t group, float limit,
                float tensor_scale, bool ceil, bool stochastic) {
  if (group < kSmallestGroup || group > kTile || group & (group - 1)) {
    throw std::invalid_argument("a group must be a power of two, from 8 to a tile");
  }
  Named<Encoding> elements = {{"fp8_e4m3", {Element::E4M3, 8}},
                              {"fp8_e5m2", {Element::E5M2, 8}},
                              {"hif8", {Element::HiF8, 8}},
                              {"fp4_e2m1", {Element::E2M1, 4}},
                              {"fp4_e1m2", {Element::E1M2, 4}}};
  for (unsigned bits = 2; bits <= 8; ++bits) {
    elements.push_back({"int" + std::to_string(bits), {Element::Signed, bits}});
    if (scale == "e8m0") continue;
    Encoding asymmetric{Element::Unsigned, bits};
    elements.push_back({"uint" + std::to_string(bits) + "min", asymmetric});
    asymmetric.zero_point = true;
    elements.push_back({"uint" + std::to_string(bits), asymmetric});
  }
  Encoding encoding = look_up(elements, element);
  encoding.scale = look_up<Scale>({{"float32", Scale::Float32},
                                   {"float16", Scale::Float16},
                                   {"bfloat16", Scale::BFloat16},
                                   {"e4m3", Scale::E4M3},
                                   {"e8m0", Scale::E8M0}},
                                  scale);
  encoding.group_log2 = unsigned(__builtin_ctzll(group));
  encoding.limit = limit;
  encoding.tensor_scale = tensor_scale;
  encoding.ceil = ceil;
  encoding.stochastic = stochastic;
  return encoding;
}

Encoding times(Encoding encoding, float tensor_scale) {
  encoding.tensor_scale *= tensor_scale;
  return encoding;
}

Encoding combine(const std::string& dtype, bool rounds) {
  Encoding encoding = scaled("int8", dtype, 8, 127, 1, false, false);
  encoding.recipe = rounds ? Recipe::CombineRounded : Recipe::Combine;
  return encoding;
}

// An encoding with its data and, if it has any, its scales.
template <class Byte>
using Buffers =
    std::pair<Encoding, std::vector<nb::ndarray<Byte, nb::ndim<1>, nb::c_contig, nb::device::cpu>>>;

template <class Byte>
Operand<Byte> operand_of(const Buffers<Byte>& buffers) {
  const auto& [encoding, planes] = buffers;
  if (encoding.scale == Scale::None) {
    return {encoding, planes.at(0).data(), planes.at(0).size(), nullptr, 0};
  }
  return {encoding, planes.at(0).data(), planes.at(0).size(), planes.at(1).data(),
          planes.at(1).size()};
}

// The same with a row of bytes for each row of elements.
template <class Byte>
using RowBuffers =
    std::pair<Encoding, std::vector<nb::ndarray<Byte, nb::ndim<2>, nb::device::cpu>>>;

template <class T>
using Table = nb::ndarray<const T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

template <class Byte>
Rows<Byte> rows_of(const RowBuffers<Byte>& buffers) {
  const auto& [encoding, planes] = buffers;
  const auto& data = planes.at(0);
  for (const auto& plane : planes) {
    if (plane.shape(0) != data.shape(0) ||
        (plane.size() > plane.shape(0) && plane.stride(1) != 1)) {
      throw std::invalid_argument("planes must have the same number of contiguous rows");
    }
  }
  Rows<Byte> rows{
      {encoding, data.data(), data.shape(1), nullptr, 0}, data.shape(0), data.stride(0)};
  if (encoding.scale != Scale::None) {
    rows.first.scales = planes.at(1).data();
    rows.first.scales_size = planes.at(1).shape(1);
    rows.scales_stride = planes.at(1).stride(0);
  }
  if (planes.size() > 2) {
    if (planes[2].shape(1) != sizeof(float))
      throw std::invalid_argument("a row has one tensor scale");
    rows.tensor_scales = planes[2].data();
    rows.tensor_scales_stride = planes[2].stride(0);
  }
  return rows;
}

// A daemon thread that asks for the GIL while Python shuts down is ended by unwinding its stack,
// which would abort the process from within a destructor. So it sleeps here instead.
class GilRelease {
 public:
  ~GilRelease() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

void add(const std::vector<Buffers<const uint8_t>>& terms,
         const std::vector<Buffers<uint8_t>>& outs, size_t width, size_t start, size_t count,
         bool from_zero, std::optional<Encoding> rounding, uint64_t key) {
  const Noise noise{uint32_t(key + start), uint32_t(key >> 32)};
  const Extent extent{width, width ? start % width : 0, count};
  Sum sum{{}, operand_of(outs.at(0)), {}, extent, from_zero, rounding, {}, noise};
  for (const auto& term : terms) sum.terms.push_back(operand_of(term));
  for (size_t i = 1; i < outs.size(); ++i) sum.copies.push_back(operand_of(outs[i]));
  const KernelFinder find_kernels = path.second.find_kernels;
  const GilRelease released;
  run(sum, find_kernels);
}

void add_rows(const std::vector<RowBuffers<const uint8_t>>& sources, const RowBuffers<uint8_t>& out,
              size_t width, const Table<int64_t>& picks, std::optional<Table<float>> weights) {
  RowSums sums{
      {}, rows_of(out), width, picks.shape(1), picks.data(), weights ? weights->data() : nullptr};
  if (picks.shape(0) != sums.out.count || (weights && weights->size() != picks.size())) {
    throw std::invalid_argument("each row needs its picks, and each pick its weight");
  }
  for (const auto& source : sources) sums.sources.push_back(rows_of(source));
  const KernelFinder find_kernels = path.second.find_kernels;
  const GilRelease released;
  run(sums, find_kernels);
}

void largest(const Encoding& dtype, const Table<uint8_t>& rows,
             const nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu>& out) {
  const auto find = path.second.find_kernels(dtype).largest;
  if (!find || out.size() != rows.shape(0))
    throw std::invalid_argument("each row of floats has one result");
  const GilRelease released;
  const DefaultFloatMode mode;
  for (size_t i = 0, bytes = rows.shape(1); i < out.size(); ++i) {
    out(i) = find(rows.data() + i * bytes, bytes * 8 / dtype.bits);
  }
}

void multiply(const Product& product, size_t threads) {
  run(product, threads, path.second.multiply);
}

// The name of a plain dtype, and a matrix of integers that have its bits.
using Bits = std::pair<std::string, nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>>;

Matrix matrix_of(const Bits& bits, size_t rows, size_t columns) {
  static const Named<Real> types = {
      {"float32", Real::Float32}, {"float16", Real::Float16}, {"bfloat16", Real::BFloat16}};
  const auto& [name, x] = bits;
  const Real type = look_up(types, name);
  if (x.itemsize() != size_of(type) || x.shape(0) != rows || x.shape(1) != columns) {
    throw std::invalid_argument("an operand does not fit its dtype or the sums");
  }
  const auto size = ptrdiff_t(x.itemsize());
  return {static_cast<const uint8_t*>(x.data()), type, x.stride(0) * size, x.stride(1) * size};
}

void add_products(const Bits& a, const Bits& b,
                  const nb::ndarray<float, nb::ndim<2>, nb::device::cpu>& sums, size_t block,
                  size_t threads) {
  const size_t m = sums.shape(0), k = a.second.shape(1), n = sums.shape(1);
  if (block != 4 && block != 16) throw std::invalid_argument("a block has 4 or 16 products");
  if (m && n && ((n > 1 && sums.stride(1) != 1) || (m > 1 && sums.stride(0) < int64_t(n)))) {
    throw std::invalid_argument("the sums must be row-major");
  }
  const Product product{
      matrix_of(a, m, k), matrix_of(b, k, n), sums.data(), size_t(sums.stride(0)), m, k, n, block};
  const GilRelease released;
  multiply(product, threads);
}

}  // namespace
}  // namespace mc2emu

NB_MODULE(_native, m) {
  using namespace mc2emu;
  nb::set_leak_warnings(false);  // cached Encodings may outlive the interpreter's shutdown
  nb::class_<Encoding>(m, "Encoding")
      .def_static("plain", plain)
      .def_static("scaled", scaled)
      .def_static("combine", combine)
      .def("times", times);
  m.def("add", add, "terms"_a.noconvert(), "outs"_a.noconvert(), "width"_a, "start"_a, "count"_a,
        "from_zero"_a, "rounding"_a.none(), "key"_a);
  m.def("add_rows", add_rows, "sources"_a.noconvert(), "out"_a.noconvert(), "width"_a, "picks"_a,
        "weights"_a.none());
  m.def("largest", largest, "dtype"_a, "rows"_a.noconvert(), "out"_a.noconvert());
  m.def("add_products", add_products, "a"_a.noconvert(), "b"_a.noconvert(), "sums"_a.noconvert(),
        "block"_a, "threads"_a);
  m.attr("MULTIPLY") = reinterpret_cast<intptr_t>(&multiply);
  m.def("paths", [] {
    std::vector<std::string> names;
    for (const auto& entry : paths) names.push_back(entry.first);
    return names;
  });
  m.def("path", [] { return path.first; });
  m.def("use_path", [](const std::string& name) { path = {name, look_up(paths, name)}; });
}
