// Loads one piece of packed code with the runtime that it is for.
#pragma once

#include "modcache/model.h"
#include "runner/native.h"

namespace modcache::detail {

struct LoadedCode {
  Function function;
  std::string backend, loaded_from;
  std::vector<Expression> conditions;
  std::optional<Preparation> preparation = std::nullopt;
  std::shared_ptr<const NativeProgram> program = nullptr;  // if that is what the function runs
};

// Throws DamagedFileError unless it is valid, and fits the graph.
LoadedCode load_program(const PackedProgram& packed, const Graph& graph);
// For an accelerator. Nothing if C++ has no runtime for it. Throws UnfitCodeError before any machine code is loaded.
std::optional<LoadedCode> load_code(const Code& code, const Graph& graph, const Options& options);

}  // namespace modcache::detail
