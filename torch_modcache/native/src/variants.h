// The kernels are built once for each set of instructions. This finds those that the processor can run.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/table.h"

namespace modcache::native {

struct Variant {
  const Kernels* kernels;
  bool can_run;
};

// The best last.
std::vector<const Kernels*> runnable_variants();
void use_variant(std::string_view name);
const Kernels& kernels_in_use();

}  // namespace modcache::native
