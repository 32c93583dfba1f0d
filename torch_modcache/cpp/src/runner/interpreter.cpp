#include "runner/interpreter.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "modcache/errors.h"

namespace modcache::detail {
namespace {

std::optional<c10::OperatorHandle> find_operator(std::string name) {
  if (name == "getitem") return std::nullopt;
  // An eager kernel may return other strides than were traced. In a pure graph a copy serves as well as a view.
  if (name == "aten.view.default" || name == "aten._unsafe_view.default") name = "aten.reshape.default";
  const std::size_t first = name.find('.'), last = name.rfind('.');
  const std::string overload = name.substr(last + 1);
  const auto found = c10::Dispatcher::singleton().findSchema(
      {name.substr(0, first) + "::" + name.substr(first + 1, last - first - 1), overload == "default" ? "" : overload});
  if (!found) throw Error("the model needs the operator " + name + "; link the library that registers it");
  return found;
}

c10::IValue torch_constant(const std::string& name) {
  static const std::map<std::string, c10::IValue> others = {{"strided", c10::kStrided},
                                                            {"contiguous_format", c10::MemoryFormat::Contiguous},
                                                            {"preserve_format", c10::MemoryFormat::Preserve},
                                                            {"channels_last", c10::MemoryFormat::ChannelsLast},
                                                            {"channels_last_3d", c10::MemoryFormat::ChannelsLast3d}};
  return others.count(name) ? others.at(name) : dtype_named(name);
}

void note_uses(const Argument& argument, std::size_t position, std::map<std::size_t, std::size_t>& last_use) {
  if (argument.kind == Argument::Kind::kValue) last_use[argument.value] = position;
  for (const Argument& item : argument.items) note_uses(item, position, last_use);
}

class Interpreter {
 public:
  Interpreter(const Graph& graph, std::string home, c10::Device device)
      : graph_(graph), home_(std::move(home)), device_(device), dead_after_(graph.nodes.size()) {
    std::map<std::size_t, std::size_t> last_use;
    for (const Node& node : graph.nodes) {
      for (const Argument& argument : node.args) note_uses(argument, operators_.size(), last_use);
      for (const auto& keyword : node.kwargs) note_uses(keyword.second, operators_.size(), last_use);
      operators_.push_back(find_operator(node.name));
    }
    for (const std::size_t value : graph.outputs) last_use.erase(value);
    for (const auto& [value, position] : last_use) dead_after_[position].push_back(value);
  }

  Tensors operator()(Tensors arguments) const {
    Frame frame{{arguments.begin() + !graph_.symbols.empty(), arguments.end()}, {}};
    for (std::size_t dim = 0; dim < graph_.symbols.size(); ++dim)
      frame.sizes[graph_.symbols[dim]] = arguments[0].size(dim + graph_.empty_carrier);
    for (std::size_t position = 0; position < operators_.size(); ++position) {
      const Node& node = graph_.nodes[position];
      frame.values.push_back(operators_[position] ? call(*operators_[position], node, frame) : item_of(node, frame));
      for (const std::size_t value : dead_after_[position]) frame.values[value] = {};
    }
    Tensors outputs;
    for (const std::size_t value : graph_.outputs) outputs.push_back(frame.values[value].toTensor());
    return outputs;
  }

 private:
  struct Frame {
    std::vector<c10::IValue> values;
    Sizes sizes;
  };

  static c10::IValue item_of(const Node& node, const Frame& frame) {
    const c10::IValue& whole = frame.values.at(node.args.at(0).value);
    const std::int64_t position = node.args.at(1).number.integer({});
    return whole.isTuple() ? whole.toTupleRef().elements().at(position) : whole.toListRef().at(position);
  }

  c10::IValue call(const c10::OperatorHandle& handle, const Node& node, const Frame& frame) const {
    torch::jit::Stack stack;
    for (const c10::Argument& declared : handle.schema().arguments()) {
      const auto keyword = node.kwargs.find(declared.name());
      const Argument* given = stack.size() < node.args.size() ? &node.args[stack.size()]
                              : keyword != node.kwargs.end()  ? &keyword->second
                                                              : nullptr;
      stack.push_back(given ? convert(*given, declared.type(), frame) : declared.default_value().value());
    }
    handle.callBoxed(stack);
    return stack.size() == 1 ? stack[0] : c10::ivalue::Tuple::create(std::move(stack));
  }

  c10::IValue convert(const Argument& given, c10::TypePtr type, const Frame& frame) const {
    if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    if (given.kind == Argument::Kind::kValue) return frame.values[given.value];
    if (given.kind == Argument::Kind::kTorchName) return torch_constant(given.text);
    if (given.kind == Argument::Kind::kDevice) {
      return given.text == home_ || given.text == home_.substr(0, home_.find(':')) ? device_ : c10::Device(given.text);
    }
    if (given.kind == Argument::Kind::kList) {
      c10::impl::GenericList list(type->containedType(0));
      for (const Argument& item : given.items) list.push_back(convert(item, type->containedType(0), frame));
      return list;
    }
    const c10::IValue literal = literal_of(given, frame.sizes);
    if (type->kind() == c10::TensorType::Kind) {  // as in `x + 1`, where the number does not affect the dtype
      return literal.isNone() ? at::Tensor() : at::native::wrapped_scalar_tensor(literal.toScalar());
    }
    return type->kind() == c10::FloatType::Kind && literal.isInt() ? literal.toScalar().toDouble() : literal;
  }

  const Graph& graph_;
  std::string home_;
  c10::Device device_;
  std::vector<std::optional<c10::OperatorHandle>> operators_;
  std::vector<std::vector<std::size_t>> dead_after_;
};

}  // namespace

Function interpreter_for(const Graph& graph, const std::string& home, c10::Device device) {
  return Interpreter(graph, home, device);
}

}  // namespace modcache::detail
