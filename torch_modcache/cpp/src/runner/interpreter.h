// Runs a graph one operator at a time, through libtorch's dispatcher.
#pragma once

#include "runner/values.h"

namespace modcache::detail {

// What the graph makes on `home`, it makes on `device` instead. The graph must outlive the function.
// Each tensor that a node returns is added to `made`, if that is given.
Function interpreter_for(const Graph& graph, const std::string& home, c10::Device device, Tensors* made = nullptr);

}  // namespace modcache::detail
