#include "reader/graph.h"

#include <cstdlib>

#include "reader/fields.h"

namespace modcache::detail {
namespace {

// As Python prints one: "2j" or "(1-2j)".
std::complex<double> parse_complex(const std::string& text) {
  char* rest = nullptr;
  const double first = std::strtod(text.c_str() + starts_with(text, "("), &rest);
  return *rest == 'j' ? std::complex(0.0, first) : std::complex(first, std::strtod(rest, nullptr));
}

}  // namespace

std::vector<Expression> parse_expressions(const Json& list) {
  return each(list, "sizes", [](const Json& size) { return Expression::parse(size); });
}

std::vector<std::string> parse_names(const Json& list) {
  return each(list, "names", [](const Json& name) { return as_text(name, "name"); });
}

std::size_t parse_value(const Json& number, std::size_t value_count) {
  require(value_count > 0, "number of a value");
  return as_integer(number, "number of a value", 0, value_count - 1);
}

std::vector<std::size_t> parse_values(const Json& list, std::size_t value_count) {
  return each(list, "values", [&](const Json& number) { return parse_value(number, value_count); });
}

TensorSpec TensorSpec::parse(const Json& data) {
  as_list(data, "a tensor's properties", 4, 4);
  TensorSpec spec{as_text(data[0], "dtype"), as_text(data[1], "device"), parse_expressions(data[2]),
                  parse_expressions(data[3])};
  require(spec.shape.size() == spec.strides.size(), "layout of a tensor");
  return spec;
}

Argument Argument::parse(const Json& data, std::size_t value_count, int depth) {
  require(depth < kDeepestNesting, "argument");
  Argument argument;
  const auto of_kind = [&](Kind kind) -> Argument& { return argument.kind = kind, argument; };
  if (data.is_array()) {
    of_kind(Kind::kList).items =
        each(data, "items", [&](const Json& item) { return parse(item, value_count, depth + 1); });
  } else if (data.is_string()) {
    of_kind(Kind::kText).text = data.get<std::string>();
  } else if (data.is_number() || data.is_boolean()) {
    of_kind(Kind::kNumber).number = Expression::parse(data);
  } else if (data.contains("value")) {
    of_kind(Kind::kValue).value = parse_value(data["value"], value_count);
  } else if (data.contains("size")) {
    of_kind(Kind::kNumber).number = Expression::parse(data["size"]);
  } else if (data.contains("float")) {
    of_kind(Kind::kNumber).number.number = std::strtod(as_text(data["float"], "number").c_str(), nullptr);
  } else if (data.contains("complex")) {
    of_kind(Kind::kComplex).complex = parse_complex(as_text(data["complex"], "number"));
  } else if (data.contains("device")) {
    of_kind(Kind::kDevice).text = as_text(data["device"], "device");
  } else if (!data.is_null()) {
    of_kind(Kind::kTorchName).text = as_text(field(data, "torch"), "argument");
  }
  return argument;
}

Node Node::parse(const Json& data, std::size_t value_count) {
  as_list(data, "a node's parts", 3, 3);
  require(data[1].is_array() && data[2].is_object(), "node");
  Node node{as_text(data[0], "operator"), Argument::parse(data[1], value_count).items, {}};
  for (const auto& keyword : data[2].items())
    node.kwargs[keyword.key()] = Argument::parse(keyword.value(), value_count);
  return node;
}

Graph Graph::parse(const Json& data) {
  Graph graph;
  graph.symbols = parse_names(field(data, "symbols"));
  graph.empty_carrier = field(data, "empty_carrier") == true;
  graph.inputs = each(field(data, "inputs"), "inputs", TensorSpec::parse);
  graph.output_specs = each(field(data, "output_specs"), "outputs", TensorSpec::parse);
  for (const Json& node : as_list(field(data, "nodes"), "nodes"))
    graph.nodes.push_back(Node::parse(node, graph.inputs.size() + graph.nodes.size()));
  graph.outputs = parse_values(field(data, "outputs"), graph.inputs.size() + graph.nodes.size());
  require(graph.outputs.size() == graph.output_specs.size(), "graph");
  return graph;
}

}  // namespace modcache::detail
