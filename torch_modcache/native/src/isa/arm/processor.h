// Which variants this Arm processor can run. Only variants.cpp includes it.
#pragma once

#include <sys/auxv.h>

#include "variants.h"

namespace modcache::native {

// native/build.py has each one's compiler flags. One that was not built is null.
extern const Kernels kKernels_neon __attribute__((weak));
extern const Kernels kKernels_neon_dot __attribute__((weak));
extern const Kernels kKernels_neon_i8mm __attribute__((weak));
extern const Kernels kKernels_neon_bf16 __attribute__((weak));

namespace {

std::vector<Variant> known_variants() {
  // Linux sets these only if every core has the instructions. Older headers have no names for them.
  constexpr unsigned long kDot = 1 << 20, kI8mm = 1 << 13, kBf16 = 1 << 14;
  const bool has_dot = getauxval(AT_HWCAP) & kDot, has_i8mm = has_dot && getauxval(AT_HWCAP2) & kI8mm;
  return {{&kKernels_neon, true},
          {&kKernels_neon_dot, has_dot},
          {&kKernels_neon_i8mm, has_i8mm},
          {&kKernels_neon_bf16, has_i8mm && getauxval(AT_HWCAP2) & kBf16}};
}

}  // namespace
}  // namespace modcache::native
