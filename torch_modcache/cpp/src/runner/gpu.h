// Asks NVIDIA's driver for a GPU's model. That needs neither its headers nor a CUDA build of libtorch.
#pragma once

#include <string>

namespace modcache::detail {

// `packed_for` is as Python's `native_target` writes it. It throws UnfitCodeError for another model.
void require_same_gpu(const std::string& packed_for, int index);

}  // namespace modcache::detail
