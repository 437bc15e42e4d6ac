// Control of the calling thread's floating-point mode.
#pragma once

#include <cfenv>
#include <limits>

namespace gradpool {

// Until the end of its scope, the thread rounds to nearest and keeps subnormal numbers. Any
// worker's thread may close a round, and one that flushes subnormals to zero (as after
// torch.set_flush_denormal) would otherwise publish other bits than the rest.
class DefaultFloatMode {
 public:
  DefaultFloatMode() : changed_(!is_default()) {
    if (!changed_) return;
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() {
    if (changed_) std::fesetenv(&before_);
  }

 private:
  // Far cheaper than saving and restoring the mode, which a small round would notice.
  static bool is_default() {
    const volatile float subnormal = std::numeric_limits<float>::denorm_min();
    const volatile float sum = subnormal + subnormal;
    return sum != 0 && std::fegetround() == FE_TONEAREST;
  }

  bool changed_;
  std::fenv_t before_{};
};

}  // namespace gradpool
