#include "runner/interpreter.h"

#include "runner/native.h"
#include "runner/operators.h"

namespace modcache::detail {
namespace {

using NodeFunction = std::function<c10::IValue(const Scope&)>;

c10::IValue item_of(const Node& node, const Scope& scope) {
  const c10::IValue& whole = scope.values.at(node.args.at(0).value);
  const std::int64_t position = node.args.at(1).number.integer({});
  return whole.isTuple() ? whole.toTupleRef().elements().at(position) : whole.toListRef().at(position);
}

// Undefined if it is None, or left out.
at::Tensor operand_of(const Node& node, std::size_t position, const Scope& scope) {
  const bool is_given = position < node.args.size() && node.args[position].kind == Argument::Kind::kValue;
  return is_given ? scope.values[node.args[position].value].toTensor() : at::Tensor();
}

// Our own operators are not registered with the dispatcher, where they would clash with Python's in one process.
NodeFunction function_of(const Node& node, const std::string& home, c10::Device device) {
  if (node.name == "getitem") return [&node](const Scope& scope) { return item_of(node, scope); };
  if (node.name == "modcache.panels.default")
    return [&node](const Scope& scope) { return panels(operand_of(node, 0, scope), operand_of(node, 1, scope)); };
  if (node.name == "modcache.winograd_panels.default")
    return [&node](const Scope& scope) { return winograd_panels(operand_of(node, 0, scope)); };
  return OperatorCall(node, home, device);
}

void note_uses(const Argument& argument, std::size_t position, std::map<std::size_t, std::size_t>& last_use) {
  if (argument.kind == Argument::Kind::kValue) last_use[argument.value] = position;
  for (const Argument& item : argument.items) note_uses(item, position, last_use);
}

class Interpreter {
 public:
  Interpreter(const Graph& graph, const std::string& home, c10::Device device, Tensors* made)
      : graph_(graph), made_(made), dead_after_(graph.nodes.size()) {
    std::map<std::size_t, std::size_t> last_use;
    for (const Node& node : graph.nodes) {
      for (const Argument& argument : node.args) note_uses(argument, functions_.size(), last_use);
      for (const auto& keyword : node.kwargs) note_uses(keyword.second, functions_.size(), last_use);
      functions_.push_back(function_of(node, home, device));
    }
    for (const std::size_t value : graph.outputs) last_use.erase(value);
    for (const auto& [value, position] : last_use) dead_after_[position].push_back(value);
  }

  Tensors operator()(Tensors arguments) const {
    Scope scope{{arguments.begin() + !graph_.symbols.empty(), arguments.end()}, {}};
    for (std::size_t dim = 0; dim < graph_.symbols.size(); ++dim)
      scope.sizes[graph_.symbols[dim]] = arguments[0].size(dim + graph_.empty_carrier);
    for (std::size_t position = 0; position < functions_.size(); ++position) {
      scope.values.push_back(functions_[position](scope));
      if (made_) append_tensors(scope.values.back(), *made_);
      for (const std::size_t value : dead_after_[position]) scope.values[value] = {};
    }
    Tensors outputs;
    for (const std::size_t value : graph_.outputs) outputs.push_back(scope.values[value].toTensor());
    return outputs;
  }

 private:
  const Graph& graph_;
  Tensors* made_;
  std::vector<NodeFunction> functions_;
  std::vector<std::vector<std::size_t>> dead_after_;
};

}  // namespace

Function interpreter_for(const Graph& graph, const std::string& home, c10::Device device, Tensors* made) {
  return Interpreter(graph, home, device, made);
}

}  // namespace modcache::detail
