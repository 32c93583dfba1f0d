#include "runner/runtimes.h"

#include <torch/csrc/inductor/aoti_runner/model_container_runner.h>

#include <thread>

#include "reader/bytes.h"
#include "runner/host.h"
#include "runner/library_file.h"

#if __has_include(<torch/csrc/jit/frontend/resolver.h>)
#include <torch/csrc/jit/api/compilation_unit.h>
#include <torch/csrc/jit/frontend/resolver.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#define MODCACHE_HAS_TORCHSCRIPT
#endif

namespace modcache::detail {
namespace {

// A library that calls operators through the dispatcher wants their list in a named file beside it.
constexpr std::string_view kNoDispatchedOperators = "null\n";
// Code of other revisions can give wrong results, or be called differently. backends/inductor/backend.py has the same.
constexpr std::string_view kRevision = "2";

Function load_inductor(const std::string& path, const std::string& device, std::size_t output_count) {
  const auto& create = torch::inductor::getAOTIModelRunnerRegistry().at(device.substr(0, device.find(':')));
  const std::size_t calls_at_once = std::max(2u, std::thread::hardware_concurrency());
  const std::shared_ptr runner = create(path, calls_at_once, device, "", false);
  return [runner, output_count](Tensors arguments) {
    Tensors outputs = runner->run(arguments);
    if (outputs.size() > output_count && !outputs[output_count].item<bool>()) {
      throw Error("an index is out of range, or an integer is divided by zero");
    }
    outputs.resize(output_count);
    return outputs;
  };
}

#ifdef MODCACHE_HAS_TORCHSCRIPT
struct OperatorResolver : torch::jit::NativeResolver {
  std::shared_ptr<torch::jit::SugaredValue> resolveValue(const std::string& name, torch::jit::GraphFunction& function,
                                                         const torch::jit::SourceRange& place) override {
    if (name == "aten" || name == "prims") return std::make_shared<torch::jit::BuiltinModule>(name);
    return NativeResolver::resolveValue(name, function, place);
  }
};

Function load_torchscript(std::string_view source) {
  const auto unit = std::make_shared<torch::jit::CompilationUnit>();
  unit->define(std::nullopt, std::string(source), std::make_shared<OperatorResolver>(), nullptr);
  return [unit](Tensors arguments) {
    // The optimizer merges equal tensors and keeps constant ones, so a caller's output could change later.
    const torch::jit::GraphOptimizerEnabledGuard unoptimized(false);
    return unit->get_function("run")({std::move(arguments)}).toTensorVector();
  };
}
#endif

}  // namespace

std::optional<LoadedCode> load_code(const Code& code, const Graph& graph, const Options& options) {
#ifdef MODCACHE_HAS_TORCHSCRIPT
  if (code.backend == "torchscript") return {{load_torchscript(code.bytes), code.backend, "memory", code.conditions}};
#endif
  const bool is_inductor = code.backend == "inductor" || code.backend == "inductor-avx2";
  if (!is_inductor || code.revision != kRevision || !starts_with(code.bytes, kNoDispatchedOperators))
    return std::nullopt;
  require_fit(code);
  const LibraryFile file = library_file(code.bytes.substr(kNoDispatchedOperators.size()), options.allow_temporary_file);
  return {{load_inductor(file.path, code.target, graph.outputs.size()), code.backend, file.kind, code.conditions,
           code.preparation}};
}

}  // namespace modcache::detail
