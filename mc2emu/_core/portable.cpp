// The kernel path for any CPU.
#define MC2EMU_LANES 4

#include "cube.h"
#include "kernels.h"

namespace mc2emu {

Kernels portable_kernels(const Encoding& encoding) { return find_kernels<Portable>(encoding); }
void portable_multiply(const Product& product, size_t threads) {
  multiply<Portable>(product, threads);
}

}  // namespace mc2emu
