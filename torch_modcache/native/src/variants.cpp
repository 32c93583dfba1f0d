#include "variants.h"

#include <atomic>

#include "errors.h"

#ifdef __aarch64__
#include "isa/arm/processor.h"
#else
#include "isa/x86/processor.h"
#endif

namespace modcache::native {
namespace {

std::atomic<const Kernels*> chosen;

}  // namespace

std::vector<const Kernels*> runnable_variants() {
  std::vector<const Kernels*> variants;
  for (const auto& [kernels, can_run] : known_variants()) {
    if (kernels && can_run) variants.push_back(kernels);
  }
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
