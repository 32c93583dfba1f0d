#include "runner/program.h"

#include <ATen/ops/empty_strided.h>

#include <algorithm>

namespace modcache::detail {
namespace {

Sizes sizes_of_graph(const PlannedSubgraph& subgraph, const Graph& graph, const Sizes& sizes) {
  Sizes own;
  for (std::size_t n = 0; n < subgraph.symbols.size(); ++n) own[graph.symbols[n]] = sizes.at(subgraph.symbols[n]);
  return own;
}

at::Tensor size_carrier(const PlannedSubgraph& subgraph, const Graph& graph, const Sizes& sizes) {
  std::vector<std::int64_t> shape;
  if (graph.empty_carrier) shape.push_back(0);
  for (const std::string& symbol : subgraph.symbols) shape.push_back(sizes.at(symbol));
  return at::empty_strided(shape, std::vector<std::int64_t>(shape.size()), at::kByte);
}

}  // namespace

Program::Program(const Manifest& manifest, const Plan& plan, Tensors state, Routes& routes)
    : plan_(plan), state_(std::move(state)) {
  std::set<std::size_t> kept;
  for (const Output& output : plan.outputs) kept.insert(output.value);
  for (std::size_t n = 0; n < state_.size(); ++n) unchanging_.insert(plan.inputs.size() + n);
  for (const auto& [target, source] : plan.updates) {
    kept.insert({target, source});
    unchanging_.erase(target);
  }
  std::map<std::size_t, std::size_t> last_use;
  for (const PlannedSubgraph& subgraph : plan.subgraphs) {
    const Graph& graph = manifest.graphs.at(subgraph.graph);
    for (const std::size_t value : subgraph.reads) last_use[value] = stages_.size();
    for (std::size_t n = 0; n < subgraph.writes.size(); ++n) {
      if (kept.count(subgraph.writes[n]))
        results_.emplace(subgraph.writes[n], home_device(graph.output_specs[n].device));
    }
    std::set<std::size_t> frozen;
    for (std::size_t n = 0; n < subgraph.reads.size(); ++n) {
      if (unchanging_.count(subgraph.reads[n])) frozen.insert(n + !subgraph.symbols.empty());
    }
    stages_.push_back({&subgraph, &graph, routes.of(subgraph), {}, frozen, nullptr});
  }
  for (const auto& [value, position] : last_use) {
    if (!kept.count(value)) stages_[position].dead.push_back(value);
  }
  for (std::size_t start = 0; start < stages_.size();) {
    std::vector<Stretch::Part> parts;
    std::size_t stop = start;
    for (; stop < stages_.size() && program_at_home(stages_[stop]); ++stop)
      parts.push_back({stages_[stop].subgraph, stages_[stop].graph, program_at_home(stages_[stop])});
    if (stop > start) {
      std::set<std::size_t> needed_later = kept;
      for (const auto& [value, position] : last_use) {
        if (position >= stop) needed_later.insert(value);
      }
      stages_[start].stretch = std::make_shared<Stretch>(parts, needed_later, *stages_[start].routes[0]->place);
    }
    start = stop + 1;
  }
}

// Null unless it is the stage's first choice. The CPU never rests, and a program serves all sizes, so that holds.
const LoadedCode* Program::program_at_home(const Stage& stage) {
  const Route& route = *stage.routes[0];
  if (stage.subgraph->home != "cpu" || !route.place->device.is_cpu()) return nullptr;
  const LoadedCode& code = route.code_for({}, stage.frozen);
  return code.program ? &code : nullptr;
}

bool Program::changes_state() const { return unchanging_.size() < state_.size(); }

Outputs Program::run(const Tensors& inputs, const Sizes& sizes) const {
  require_own_memory(inputs);
  const Tensors values = compute_somehow(inputs, sizes);
  for (const auto& [target, source] : plan_.updates) values[target].copy_(values[source]);

  Outputs outputs;
  for (const Leaf& leaf : plan_.result) {
    if (!leaf.tensor) {
      outputs.values[leaf.path] = literal_of(leaf.value, sizes);
      continue;
    }
    const auto& [value, view] = plan_.outputs[*leaf.tensor];
    const at::Tensor& base = values[value];
    outputs.names.push_back(leaf.path);
    outputs.push_back(view ? base.as_strided(integers(view->shape, sizes), integers(view->strides, sizes),
                                             base.storage_offset() + view->offset.integer(sizes))
                           : base);
    // A view leads to all of its base, which may be a weight or something made of one.
    const bool is_state = value >= plan_.inputs.size() && value < plan_.inputs.size() + state_.size();
    const bool hides_more = value >= plan_.inputs.size() && base.storage().nbytes() > base.nbytes();
    const auto is_whole = [&](const Output& other) { return other.value == value && !other.view; };
    const bool is_a_part =
        value >= plan_.inputs.size() && std::none_of(plan_.outputs.begin(), plan_.outputs.end(), is_whole);
    if (is_state || hides_more || is_a_part) outputs.back() = outputs.back().clone();
  }
  return outputs;
}

void Program::require_own_memory(const Tensors& inputs) const {
  for (const auto& update : plan_.updates) {
    const auto shares = [&](const at::Tensor& other) { return other.is_alias_of(inputs[update.first]); };
    if (update.first < inputs.size() && std::count_if(inputs.begin(), inputs.end(), shares) > 1) {
      throw InputMismatchError("the model changes an input that shares memory with another");
    }
  }
}

// Subgraphs change no tensor, so a call can start again. A device is blamed only once another has managed the call.
Tensors Program::compute_somehow(const Tensors& inputs, const Sizes& sizes) const {
  for (Attempt attempt;;) {
    try {
      Tensors values = compute(inputs, sizes, attempt);
      for (DeviceState* device : attempt.failed) device->rest();
      *needed_eager_kernels_ = attempt.on_eager_kernels;
      return values;
    } catch (const std::exception&) {
      if (attempt.suspect && attempt.failed.insert(attempt.suspect).second) continue;
      if (std::exchange(attempt.on_eager_kernels, true)) throw;  // the error that the plain model would give
    }
  }
}

Tensors Program::compute(const Tensors& inputs, const Sizes& sizes, Attempt& attempt) const {
  attempt.suspect = nullptr;
  Tensors values = inputs;
  values.insert(values.end(), state_.begin(), state_.end());
  values.resize(plan_.value_count);
  for (auto stage = stages_.begin(); stage != stages_.end();) {
    const Stretch* const stretch = attempt.on_eager_kernels ? nullptr : stage->stretch.get();
    stretch ? stretch->run(values, sizes) : run_stage(*stage, sizes, values, attempt);
    for (const auto stop = stage + (stretch ? stretch->length() : 1); stage != stop; ++stage) {
      for (const std::size_t value : stage->dead) values[value].reset();
    }
  }
  std::set<const c10::StorageImpl*> taken;
  for (const auto& [value, home] : results_) {
    values[value] = moved_to(values[value], home);
    // A compiler may return one tensor for two equal results, and a change to one would then show in the other.
    if (!taken.insert(values[value].storage().unsafeGetStorageImpl()).second) values[value] = values[value].clone();
  }
  return values;
}

const Route& Program::route_for(const Stage& stage, const Attempt& attempt) {
  for (const Route* route : stage.routes) {
    if (!route->place->is_resting() && !attempt.failed.count(route->place)) return *route;
  }
  return *stage.routes.back();  // with nothing better left, its error is the one to show
}

void Program::run_stage(const Stage& stage, const Sizes& sizes, Tensors& values, Attempt& attempt) const {
  const PlannedSubgraph& subgraph = *stage.subgraph;
  const Route& route = route_for(stage, attempt);
  DeviceState& place = *route.place;
  if (!place.device.is_cpu()) attempt.suspect = &place;

  Tensors arguments;
  if (!subgraph.symbols.empty()) arguments.push_back(size_carrier(subgraph, *stage.graph, sizes));
  for (std::size_t n = 0; n < subgraph.reads.size(); ++n) {
    const at::Tensor& tensor = values[subgraph.reads[n]];
    // CPU scalars mix freely with an accelerator's tensors, and stay where they are.
    const c10::Device wanted = stage.graph->inputs[n].device == subgraph.home ? place.device : c10::kCPU;
    const bool keeps_a_copy =
        tensor.device() != wanted && wanted == place.device && unchanging_.count(subgraph.reads[n]);
    arguments.push_back(keeps_a_copy ? place.copy_of_weight(tensor) : moved_to(tensor, wanted));
  }
  const Sizes own = sizes_of_graph(subgraph, *stage.graph, sizes);
  const LoadedCode& code = attempt.on_eager_kernels ? route.graph : route.code_for(own, stage.frozen);
  if (code.preparation) {
    const Tensors prepared = place.prepared(*code.preparation, picked(arguments, code.preparation->reads));
    arguments = picked(arguments, code.preparation->keeps);
    arguments.insert(arguments.end(), prepared.begin(), prepared.end());
  }
  const Tensors results = code.function(std::move(arguments));
  for (std::size_t n = 0; n < subgraph.writes.size(); ++n) {
    values[subgraph.writes[n]] = conform(results.at(n), stage.graph->output_specs[n], own);
  }
}

std::vector<Subgraph> Program::subgraphs() const {
  std::vector<Subgraph> subgraphs;
  for (const Stage& stage : stages_) {
    const Route& route = route_for(stage, {});
    const Sizes sizes = sizes_of_graph(*stage.subgraph, *stage.graph, plan_.examples);
    const LoadedCode& code = *needed_eager_kernels_ ? route.graph : route.code_for(sizes, stage.frozen);
    subgraphs.push_back({stage.subgraph->name, route.place->device.str(), code.backend, code.loaded_from});
  }
  return subgraphs;
}

}  // namespace modcache::detail
