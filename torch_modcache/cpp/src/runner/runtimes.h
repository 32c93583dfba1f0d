// Loads one piece of packed code with the runtime that it is for.
#pragma once

#include "modcache/model.h"
#include "reader/manifest.h"
#include "runner/values.h"

namespace modcache::detail {

struct LoadedCode {
  Function function;
  std::string backend, loaded_from;
  std::vector<Expression> conditions;
  std::optional<Preparation> preparation = std::nullopt;
};

// Nothing if C++ has no runtime for it. Throws UnfitCodeError before any native code is loaded.
std::optional<LoadedCode> load_code(const Code& code, const Graph& graph, const Options& options);

}  // namespace modcache::detail
