// Which variants this x86-64 processor can run. Only variants.cpp includes it.
#pragma once

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "variants.h"

namespace modcache::native {

// native/build.py has each one's compiler flags. One that was not built is null.
extern const Kernels kKernels_avx2 __attribute__((weak));
extern const Kernels kKernels_avx2_vnni __attribute__((weak));
extern const Kernels kKernels_avx512 __attribute__((weak));
extern const Kernels kKernels_avx512_vnni __attribute__((weak));
extern const Kernels kKernels_avx512_bf16 __attribute__((weak));
extern const Kernels kKernels_amx __attribute__((weak));

namespace {

struct Registers {
  unsigned a = 0, b = 0, c = 0, d = 0;
};

Registers cpuid(unsigned leaf, unsigned subleaf) {
  Registers registers;
  __get_cpuid_count(leaf, subleaf, &registers.a, &registers.b, &registers.c, &registers.d);
  return registers;
}

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Those that it saves when it switches threads, as the lower half of XCR0.
unsigned registers_kept_by_system() {
  constexpr unsigned kHasXgetbv = 1u << 27;
  unsigned low = 0, high = 0;
  if (has_all(cpuid(1, 0).c, kHasXgetbv)) asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

// Linux keeps the unit's registers only for a process that has asked for them.
bool may_use_tile_unit() {
  constexpr unsigned kBf16TilesAndInt8 = 1u << 22 | 1u << 24 | 1u << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return has_all(cpuid(7, 0).d, kBf16TilesAndInt8) && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

std::vector<Variant> known_variants() {
  // __builtin_cpu_supports lacks names in older compilers, and finds nothing in a library that Zig has linked.
  constexpr unsigned kFmaAvxAndF16c = 1u << 12 | 1u << 28 | 1u << 29, kAvx2 = 1u << 5;
  constexpr unsigned kAvx512FDqBwAndVl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31, kAvx512Vnni = 1u << 11;
  constexpr unsigned kAvxVnni = 1u << 4, kAvx512Bf16 = 1u << 5, kAvxRegisters = 0x6, kAvx512Registers = 0xe0;
  const Registers extended = cpuid(7, 0), newer = extended.a >= 1 ? cpuid(7, 1) : Registers();
  const unsigned kept = registers_kept_by_system();
  const bool has_avx2 =
      has_all(kept, kAvxRegisters) && has_all(cpuid(1, 0).c, kFmaAvxAndF16c) && has_all(extended.b, kAvx2);
  const bool has_avx512 = has_avx2 && has_all(kept, kAvx512Registers) && has_all(extended.b, kAvx512FDqBwAndVl);
  const bool has_vnni = has_avx512 && has_all(extended.c, kAvx512Vnni);
  const bool has_avx_vnni = has_all(newer.a, kAvxVnni), has_bf16 = has_all(newer.a, kAvx512Bf16);
  return {{&kKernels_avx2, has_avx2},
          {&kKernels_avx2_vnni, has_avx2 && has_avx_vnni},
          {&kKernels_avx512, has_avx512},
          {&kKernels_avx512_vnni, has_vnni},
          {&kKernels_avx512_bf16, has_vnni && has_bf16},
          {&kKernels_amx, has_vnni && has_bf16 && may_use_tile_unit()}};
}

}  // namespace
}  // namespace modcache::native
