// A subgraph as plain data.
#pragma once

#include <complex>
#include <optional>

#include "reader/expression.h"

namespace modcache::detail {

struct TensorSpec {
  static TensorSpec parse(const nlohmann::json& data);

  std::string dtype, device;
  std::vector<Expression> shape, strides;
};

struct Argument {
  enum class Kind { kNone, kNumber, kComplex, kText, kDevice, kTorchName, kValue, kList };

  // It may refer to the values below `value_count`.
  static Argument parse(const nlohmann::json& data, std::size_t value_count, int depth = 0);

  Kind kind = Kind::kNone;
  Expression number;
  std::complex<double> complex;
  std::string text;
  std::size_t value = 0;
  std::vector<Argument> items;
};

struct Node {
  static Node parse(const nlohmann::json& data, std::size_t value_count);

  std::string name;  // such as "aten.addmm.default"
  std::vector<Argument> args;
  std::map<std::string, Argument> kwargs;
};

struct Graph {
  static Graph parse(const nlohmann::json& data);

  std::vector<std::string> symbols;
  std::vector<TensorSpec> inputs, output_specs;
  std::vector<Node> nodes;
  std::vector<std::size_t> outputs;
  bool empty_carrier = false;  // the shape that carries the symbols' values starts with an extra 0
};

std::vector<Expression> parse_expressions(const nlohmann::json& list);
std::vector<std::string> parse_names(const nlohmann::json& list);
std::size_t parse_value(const nlohmann::json& number, std::size_t value_count);
std::vector<std::size_t> parse_values(const nlohmann::json& list, std::size_t value_count);

}  // namespace modcache::detail
