// Checks a call against what was packed, and says how it differs.
#pragma once

#include "modcache/model.h"
#include "reader/manifest.h"
#include "runner/values.h"

namespace modcache::detail {

struct Match {
  std::size_t plan;
  Tensors inputs;  // laid out as the plan has them
  Sizes sizes;
};

// Both throw InputMismatchError.
Match match_call(const Manifest& manifest, const Arguments& arguments);
Match match_call(const Manifest& manifest, const Tensors& positional);

std::string signature_of(const Plan& plan);

}  // namespace modcache::detail
