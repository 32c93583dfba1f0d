#include "runner/runtimes.h"

#include <torch/csrc/inductor/aoti_runner/model_container_runner.h>

#include <thread>

#include "reader/bytes.h"
#include "runner/host.h"
#include "runner/interpreter.h"
#include "runner/library_file.h"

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

}  // namespace

LoadedCode load_program(const PackedProgram& packed, const Graph& graph) {
  const auto program = std::make_shared<const NativeProgram>(packed.text, packed.operators);
  const std::size_t carriers = !graph.symbols.empty();
  const auto& preparation = packed.preparation;
  const std::size_t inputs =
      preparation ? preparation->keeps.size() - carriers + preparation->graph.outputs.size() : graph.inputs.size();
  const ModcacheCounts& counts = program->counts();
  if (std::size_t(counts.symbols) != graph.symbols.size() || std::size_t(counts.inputs) != inputs ||
      std::size_t(counts.results) != graph.outputs.size()) {
    throw DamagedFileError("the file has a malformed program (it does not fit its graph)");
  }
  // The interpreter throws if this libtorch lacks one of the operators.
  if (preparation) interpreter_for(preparation->graph, "cpu", c10::kCPU);
  const auto run = [sequence = ProgramSequence(program), carriers, &graph](Tensors arguments) {
    const c10::IntArrayRef sizes = carriers ? arguments[0].sizes().slice(graph.empty_carrier) : c10::IntArrayRef();
    return sequence.run({arguments.begin() + carriers, arguments.end()}, sizes);
  };
  return {run, "native", "memory", {}, preparation, program};
}

std::optional<LoadedCode> load_code(const Code& code, const Graph& graph, const Options& options) {
  if (code.backend != "inductor" || code.revision != kRevision || !starts_with(code.bytes, kNoDispatchedOperators))
    return std::nullopt;
  require_fit(code);
  const LibraryFile file = library_file(code.bytes.substr(kNoDispatchedOperators.size()), options.allow_temporary_file);
  return {{load_inductor(file.path, code.target, graph.outputs.size()), code.backend, file.kind, code.conditions,
           code.preparation}};
}

}  // namespace modcache::detail
