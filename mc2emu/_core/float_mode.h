// Another library in the process may have asked the CPU to flush subnormals or round otherwise.
#pragma once

#include <cfenv>

namespace mc2emu {

class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace mc2emu
