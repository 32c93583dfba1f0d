#include "reader/manifest.h"

#include <algorithm>

#include "reader/fields.h"
#include "reader/safetensors.h"

namespace modcache::detail {
namespace {

class TreeReader {
 public:
  TreeReader(std::size_t tensor_count, const Json& numbers) : tensor_count_(tensor_count), numbers_(numbers) {}

  void visit(const std::string& path, const Json& tree, int depth = 0) {
    require(depth < kDeepestNesting && tree.is_object(), "structure of an argument or result");
    const auto member = [&](const std::string& name) { return path.empty() ? name : path + "." + name; };
    if (tree.contains("tensor")) {
      leaves.push_back({path, parse_value(tree["tensor"], tensor_count_), {}});
    } else if (tree.contains("value")) {
      leaves.push_back({path, std::nullopt, Argument::parse(tree["value"], 0)});
    } else if (tree.contains("number")) {
      Argument& value = leaves.emplace_back(Leaf{path, std::nullopt, {}}).value;
      value.kind = Argument::Kind::kNumber;
      value.number = Expression::parse(field(numbers_, std::to_string(parse_value(tree["number"], SIZE_MAX))));
    } else if (tree.contains("items")) {
      const auto names = parse_names(field(tree, "names"));
      for (std::size_t n = 0; n < as_list(tree["items"], "items").size(); ++n) {
        visit(n < names.size() ? member(names[n]) : path + "[" + std::to_string(n) + "]", tree["items"][n], depth + 1);
      }
    } else {
      // A mapping's attributes repeat its entries.
      for (const Json& pair : as_list(field(tree, tree.contains("entries") ? "entries" : "attributes"), "entries")) {
        const Json& key = as_list(pair, "a key and a value", 2, 2)[0];
        const bool is_name = key.is_string();
        visit(is_name ? member(key) : path + "[" + (key.is_primitive() ? key.dump() : "?") + "]", pair[1], depth + 1);
      }
    }
  }

  std::vector<Leaf> leaves;

 private:
  std::size_t tensor_count_;
  const Json& numbers_;
};

PlannedSubgraph parse_subgraph(const Json& data, std::size_t& value_count) {
  as_list(data, "a subgraph's parts", 8, 8);
  PlannedSubgraph subgraph{
      as_text(data[0], "step"), as_text(data[1], "step"),           as_text(data[2], "step"),
      parse_names(data[3]),     parse_values(data[4], value_count), parse_values(data[5], SIZE_MAX),
      parse_names(data[6]),     !as_text(data[7], "step").empty()};
  for (const std::size_t value : subgraph.writes) require(value == value_count++, "numbering of values");
  return subgraph;
}

Output parse_output(const Json& data, std::size_t value_count) {
  Output output{parse_value(as_list(data, "an output's parts", 2, 2)[0], value_count), std::nullopt};
  if (!data[1].is_null()) {
    const Json& view = as_list(data[1], "a view's parts", 3, 3);
    output.view = {parse_expressions(view[0]), parse_expressions(view[1]), Expression::parse(view[2])};
  }
  return output;
}

Plan parse_plan(const Json& entry) {
  const Json& data = field(entry, "plan");
  Plan plan;
  plan.autocast = as_text(field(entry, "autocast"), "autocast");
  plan.inputs = each(field(data, "inputs"), "inputs", TensorSpec::parse);
  plan.state = parse_names(field(entry, "state"));
  plan.conditions = parse_expressions(field(data, "conditions"));
  require(field(data, "examples").is_object(), "examples");
  for (const auto& size : data["examples"].items())
    plan.examples[size.key()] = as_integer(size.value(), "size", 0, INT64_MAX);
  plan.value_count = plan.inputs.size() + plan.state.size();
  plan.subgraphs = each(field(data, "steps"), "steps",
                        [&](const Json& subgraph) { return parse_subgraph(subgraph, plan.value_count); });
  for (const Json& update : as_list(field(data, "updates"), "updates")) {
    const auto values = parse_values(as_list(update, "an update's parts", 2, 2), plan.value_count);
    plan.updates.emplace_back(values[0], values[1]);
  }
  plan.outputs =
      each(field(data, "outputs"), "outputs", [&](const Json& one) { return parse_output(one, plan.value_count); });

  const Json no_numbers = Json::object();
  TreeReader arguments(plan.inputs.size(), no_numbers), result(plan.outputs.size(), field(data, "numbers"));
  for (const Json& pair : as_list(field(entry, "arguments"), "arguments")) {
    as_list(pair, "an argument's parts", 2, 2);
    const std::size_t known = arguments.leaves.size();
    arguments.visit(as_text(pair[0], "argument"), pair[1]);
    // An empty list or dict stays, since a call that leaves it out means something else.
    if (arguments.leaves.size() == known)
      arguments.leaves.push_back({pair[0], std::nullopt, Argument::parse(Json::array(), 0)});
  }
  result.visit("", field(entry, "result"));
  plan.arguments = std::move(arguments.leaves);
  plan.result = std::move(result.leaves);
  return plan;
}

Plan parse_step(const Json& entry) {
  Plan plan = parse_plan(entry);
  plan.stage = as_text(field(entry, "stage"), "stage");
  if (!entry["plan"].contains("appends")) return plan;
  plan.appends = each(entry["plan"]["appends"], "appends", [&](const Json& data) {
    const std::size_t input = parse_value(as_list(data, "an append's parts", 4, 4)[1], plan.inputs.size());
    return Append{parse_value(data[0], plan.outputs.size()), input,
                  parse_value(data[2], plan.inputs[input].shape.size()), Expression::parse(data[3])};
  });
  return plan;
}

Generation parse_generation(const Json& data, bool is_version_2) {
  return {each(as_list(field(data, "entries"), "plans", 1), "plans", parse_step),
          is_version_2 ? GenerationConfig::parse_version_2(data) : GenerationConfig::parse(data)};
}

std::optional<Preparation> parse_preparation(const Json& header) {
  if (field(header, "preparation").is_null()) return std::nullopt;
  const Json &data = header["preparation"], &graph = field(data, "graph");
  Preparation parsed{Graph::parse(graph), graph.dump(), parse_values(field(data, "reads"), SIZE_MAX),
                     parse_values(field(data, "keeps"), SIZE_MAX)};
  require(parsed.graph.symbols.empty() && parsed.reads.size() == parsed.graph.inputs.size(), "preparation of weights");
  return parsed;
}

std::string_view bytes_of(const Json& item, std::string_view member) {
  const std::size_t start = as_integer(field(item, "start"), "start of code", 0, member.size());
  const std::size_t stop = as_integer(field(item, "stop"), "end of code", start, member.size());
  return member.substr(start, stop - start);
}

PackedProgram parse_program(const Json& item, std::string_view member) {
  const Json data = parse_object(bytes_of(item, member), "program");
  return {as_text(field(item, "graph"), "program's graph"), as_text(field(data, "text"), "program"),
          each(field(data, "operators"), "operators", [](const Json& node) { return Node::parse(node, SIZE_MAX); }),
          parse_preparation(item)};
}

Code parse_code(const Json& item, std::string_view member) {
  const Json &header = field(item, "header"), &parts = field(header, "parts");
  return {as_text(field(parts, "graph"), "code's graph"),
          as_text(field(item, "target"), "code's device"),
          as_text(field(parts, "back end"), "back end"),
          as_text(field(parts, "torch version"), "version of torch"),
          parts.contains("revision of native code") ? as_text(parts["revision of native code"], "revision") : "",
          parts.contains("GPU") ? as_text(parts["GPU"], "model of GPU") : "",
          as_text(field(item, "platform"), "platform"),
          parse_names(field(item, "cpu")),
          parse_expressions(field(header, "conditions")),
          bytes_of(item, member),
          parse_preparation(header)};
}

Weight parse_weight(const Json& layout, const StoredTensor& stored) {
  Weight weight{TensorSpec::parse(layout), stored.offset};
  double last = 0;
  bool is_empty = false;
  for (std::size_t dim = 0; dim < weight.spec.shape.size(); ++dim) {
    const double size = as_integer(layout[2][dim], "size", 0, 1ULL << 48);
    last += (size - 1) * as_integer(layout[3][dim], "stride", 0, 1ULL << 48);
    is_empty |= size == 0;
  }
  require(weight.spec.dtype == stored.dtype && (is_empty || last < stored.elements), "layout of a weight");
  return weight;
}

void require_consistent(const Plan& plan, const Manifest& manifest) {
  for (const std::string& name : plan.state) require(manifest.weights.count(name), "list of weights");
  std::set<std::size_t> given;
  for (const Leaf& leaf : plan.arguments) {
    if (leaf.tensor) given.insert(*leaf.tensor);
  }
  require(given.size() == plan.inputs.size(), "list of arguments");
  for (const PlannedSubgraph& subgraph : plan.subgraphs) {
    require(manifest.graphs.count(subgraph.graph), "list of graphs");
    const Graph& graph = manifest.graphs.at(subgraph.graph);
    require(subgraph.reads.size() == graph.inputs.size() && subgraph.writes.size() == graph.outputs.size() &&
                subgraph.symbols.size() == graph.symbols.size(),
            "step");
    for (const std::string& symbol : subgraph.symbols) require(plan.examples.count(symbol), "list of symbols");
  }
}

// The size carrier, if there is one, is the first argument that a preparation keeps.
void require_consistent(const PackedProgram& program, const Manifest& manifest) {
  require(manifest.graphs.count(program.graph), "program's graph");
  if (!program.preparation) return;
  const Graph& graph = manifest.graphs.at(program.graph);
  const std::size_t first = !graph.symbols.empty();
  const auto &reads = program.preparation->reads, &keeps = program.preparation->keeps;
  const auto is_an_input = [&](std::size_t position) { return position - first < graph.inputs.size(); };
  require((!first || (!keeps.empty() && keeps[0] == 0)) &&
              std::all_of(keeps.begin() + first, keeps.end(), is_an_input) &&
              std::all_of(reads.begin(), reads.end(), is_an_input),
          "preparation of weights");
}

}  // namespace

Manifest Manifest::parse(std::string_view manifest, std::string_view graphs, std::string_view code,
                         std::string_view weights) {
  const Json data = parse_object(manifest, "manifest"), all_graphs = parse_object(graphs, "graphs");
  const Json& version = field(data, "version");
  if (version != 1 && version != 2 && version != 3 && version != 4) {
    throw UnsupportedFileError("the packed model has a newer format than this reader knows; upgrade it");
  }
  Manifest parsed;
  const auto stored = index_tensors(weights);
  require(field(data, "layouts").is_object(), "list of weights");
  for (const auto& layout : data["layouts"].items()) {
    require(stored.count(layout.key()), "list of weights");
    parsed.weights.emplace(layout.key(), parse_weight(layout.value(), stored.at(layout.key())));
  }
  for (const Json& parameter : as_list(field(data, "signature"), "parameters")) {
    if (const Json& given = field(parameter, "default"); given.contains("value")) {
      parsed.defaults[as_text(field(parameter, "name"), "parameter")] = Argument::parse(given["value"], 0);
    } else if (given.is_null() && !starts_with(as_text(field(parameter, "kind"), "parameter"), "VAR_")) {
      parsed.required.insert(as_text(field(parameter, "name"), "parameter"));
    }
  }
  for (const auto& graph : all_graphs.items()) parsed.graphs.emplace(graph.key(), Graph::parse(graph.value()));
  if (version == 4) {
    parsed.programs =
        each(field(data, "programs"), "programs", [&](const Json& item) { return parse_program(item, code); });
  }
  for (const PackedProgram& program : parsed.programs) require_consistent(program, parsed);
  parsed.code = each(field(data, "code"), "code", [&](const Json& item) { return parse_code(item, code); });
  if (data.contains("generation")) parsed.generation = parse_generation(data["generation"], version == 2);
  parsed.plans = each(as_list(field(data, "entries"), "plans", parsed.generation.plans.empty()), "plans", parse_plan);
  for (const Plan& plan : parsed.generation.plans) require_consistent(plan, parsed);
  for (const Plan& plan : parsed.plans) require_consistent(plan, parsed);
  return parsed;
}

}  // namespace modcache::detail
