// The kernel path for any CPU.
#include "kernels.h"

namespace mc2emu {

Codec portable_codec(const Encoding& encoding) { return find_codec<Portable>(encoding); }

}  // namespace mc2emu
