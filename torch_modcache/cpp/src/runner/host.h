// Whether a GPU's packed code, of which a part runs on the host, can run on this machine.
#pragma once

#include "reader/manifest.h"

namespace modcache::detail {

// Throws CpuFeatureError or TorchVersionError if it cannot.
void require_fit(const Code& code);

}  // namespace modcache::detail
