#include "variants.h"

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "errors.h"

namespace modcache::native {

// setup.py has each one's compiler flags. One that was not built is null.
extern const Kernels kKernels_avx2 __attribute__((weak));
extern const Kernels kKernels_avx2_vnni __attribute__((weak));
extern const Kernels kKernels_avx512 __attribute__((weak));
extern const Kernels kKernels_avx512_vnni __attribute__((weak));
extern const Kernels kKernels_avx512_bf16 __attribute__((weak));
extern const Kernels kKernels_amx __attribute__((weak));

namespace {

std::atomic<const Kernels*> chosen;

struct Registers {
  unsigned a = 0, b = 0, c = 0, d = 0;
};

Registers cpuid(unsigned leaf, unsigned subleaf) {
  Registers registers;
  __get_cpuid_count(leaf, subleaf, &registers.a, &registers.b, &registers.c, &registers.d);
  return registers;
}

// Linux keeps the unit's registers only for a process that has asked for them.
bool may_use_tile_unit() {
  constexpr unsigned kBf16TilesAndInt8 = 1u << 22 | 1u << 24 | 1u << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return (cpuid(7, 0).d & kBf16TilesAndInt8) == kBf16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace

std::vector<const Kernels*> runnable_variants() {
  // Older compilers have no names for these three.
  const bool has_f16c = cpuid(1, 0).c >> 29 & 1;
  const bool has_avx_vnni = cpuid(7, 1).a >> 4 & 1, has_bf16 = cpuid(7, 1).a >> 5 & 1;
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c;
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  std::vector<const Kernels*> variants;
  const auto add = [&](const Kernels* variant, bool can_run) {
    if (variant && can_run) variants.push_back(variant);
  };
  add(&kKernels_avx2, has_avx2);
  add(&kKernels_avx2_vnni, has_avx2 && has_avx_vnni);
  add(&kKernels_avx512, has_avx512);
  add(&kKernels_avx512_vnni, has_vnni);
  add(&kKernels_avx512_bf16, has_vnni && has_bf16);
  add(&kKernels_amx, has_vnni && has_bf16 && may_use_tile_unit());
  return variants;
}

void use_variant(std::string_view name) {
  for (const Kernels* variant : runnable_variants()) {
    if (variant->name == name) return chosen.store(variant);
  }
  refuse("this processor cannot run that variant of the kernels");
}

const Kernels& kernels_in_use() {
  if (!chosen) {
    const std::vector<const Kernels*> variants = runnable_variants();
    require(!variants.empty(), "the kernels need a processor with AVX2");
    chosen = variants.back();
  }
  return *chosen;
}

}  // namespace modcache::native
