// Works out what code needs of its frozen weights, and keeps that out of core dumps.
#pragma once

#include "reader/manifest.h"
#include "runner/values.h"

namespace modcache::detail {

Tensors prepare_weights(const Preparation& preparation, const Tensors& weights, c10::Device device);

}  // namespace modcache::detail
