// What a packed model holds, as plain data whose cross-references have all been checked.
#pragma once

#include <set>

#include "reader/generation_config.h"
#include "reader/graph.h"

namespace modcache::detail {

struct PlannedSubgraph {
  std::string name, graph, home;
  std::vector<std::string> devices;
  std::vector<std::size_t> reads, writes;
  std::vector<std::string> symbols;  // the plan's name for each of the graph's
  bool is_eager = false;
};

struct View {
  std::vector<Expression> shape, strides;
  Expression offset;
};

struct Output {
  std::size_t value;
  std::optional<View> view;
};

// An output that holds only the rows which go at the end of an input.
struct Append {
  std::size_t output, input, dim;
  Expression length;  // of the two together, less any first rows that are dropped
};

// One end of an argument's or a result's tree.
struct Leaf {
  std::string path;
  std::optional<std::size_t> tensor;
  Argument value;  // if it is no tensor
};

// Values are numbered: the inputs, the state, then what the subgraphs write.
struct Plan {
  std::vector<Leaf> arguments, result;
  std::string autocast;
  std::vector<TensorSpec> inputs;
  std::vector<std::string> state;
  std::vector<Expression> conditions;
  Sizes examples;
  std::vector<PlannedSubgraph> subgraphs;
  std::vector<std::pair<std::size_t, std::size_t>> updates;  // target and source
  std::vector<Output> outputs;
  std::vector<Append> appends;
  std::string stage;  // only for a plan of generation
  std::size_t value_count = 0;
};

// Code for frozen weights is called with the arguments that it keeps, and then with this graph's outputs.
struct Preparation {
  Graph graph;
  std::string identity;  // the same for equal graphs
  std::vector<std::size_t> reads, keeps;
};

struct PackedProgram {
  std::string graph, text;
  std::vector<Node> operators;  // those of its `torch` steps. A value in one is a position among that step's operands.
  std::optional<Preparation> preparation;
};

// For another device than the CPU. What earlier versions hold for the CPU is never run.
struct Code {
  std::string graph, target, backend, torch_version, revision, gpu, platform;
  std::vector<std::string> cpu_flags;
  std::vector<Expression> conditions;
  std::string_view bytes;
  std::optional<Preparation> preparation;
};

struct Weight {
  TensorSpec spec;
  std::size_t offset;  // in the member
};

struct Generation {
  std::vector<Plan> plans;
  GenerationConfig config;
};

struct Manifest {
  // The result refers to `code`.
  static Manifest parse(std::string_view manifest, std::string_view graphs, std::string_view code,
                        std::string_view weights);

  std::map<std::string, Argument> defaults;
  std::set<std::string> required;  // the parameters that have no default
  std::vector<Plan> plans;
  Generation generation;
  std::map<std::string, Graph> graphs;
  std::vector<PackedProgram> programs;
  std::vector<Code> code;
  std::map<std::string, Weight> weights;
};

}  // namespace modcache::detail
