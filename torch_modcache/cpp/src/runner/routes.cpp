#include "runner/routes.h"

#include <algorithm>

#include "runner/interpreter.h"
#include "runner/preparation.h"

namespace modcache::detail {

void DeviceState::rest() {
  rests_until_ = Clock::now() + std::chrono::seconds(5);
  const std::lock_guard lock(mutex_);
  copies_.clear();
  prepared_.clear();
}

at::Tensor DeviceState::copy_of_weight(const at::Tensor& weight) {
  const std::lock_guard lock(mutex_);
  at::Tensor& copy = copies_[weight.unsafeGetTensorImpl()];
  if (!copy.defined()) copy = moved_to(weight, device);
  return copy;
}

Tensors DeviceState::prepared(const Preparation& preparation, const Tensors& weights) {
  std::vector<const void*> identities;
  for (const at::Tensor& weight : weights) identities.push_back(weight.unsafeGetTensorImpl());
  const std::lock_guard lock(mutex_);
  Tensors& known = prepared_[{identities, preparation.identity}];
  if (known.empty() && !preparation.graph.outputs.empty()) known = prepare_weights(preparation, weights, device);
  return known;
}

const LoadedCode& Route::code_for(const Sizes& sizes, const std::set<std::size_t>& frozen) const {
  for (const LoadedCode& candidate : code) {
    const auto is_frozen = [&](std::size_t position) { return frozen.count(position); };
    const auto& preparation = candidate.preparation;
    if (preparation && !std::all_of(preparation->reads.begin(), preparation->reads.end(), is_frozen)) continue;
    if (all_hold(candidate.conditions, sizes)) return candidate;
  }
  return graph;
}

std::vector<const Route*> Routes::of(const PlannedSubgraph& subgraph) {
  const bool is_chosen = !options_.devices.empty() && !subgraph.is_eager;
  std::vector<c10::Device> devices;
  for (const std::string& name : is_chosen ? options_.devices : subgraph.devices) {
    if (const auto device = present_device(name)) devices.push_back(*device);
  }
  if (devices.empty() && is_chosen) throw NoDeviceError("this machine has none of the devices in Options::devices");
  if (devices.empty()) devices.push_back(home_device(subgraph.home));

  std::vector<const Route*> routes;
  for (const c10::Device& device : devices) {
    try {
      routes.push_back(&on_device(subgraph, device));
    } catch (const DamagedFileError&) {
      throw;
    } catch (const std::exception&) {
      if (routes.empty() && &device == &devices.back()) throw;
    }
  }
  return routes;
}

const Route& Routes::on_device(const PlannedSubgraph& subgraph, c10::Device device) {
  const std::pair key(subgraph.graph, device.str());
  if (routes_.count(key)) return routes_.at(key);
  const Graph& graph = manifest_.graphs.at(subgraph.graph);
  Route route{&devices_.try_emplace(device.str(), device).first->second,
              {},
              {interpreter_for(graph, subgraph.home, device), "eager", "memory", {}}};
  device.is_cpu() ? add_programs(route, subgraph) : add_code(route, subgraph);
  return routes_.emplace(key, std::move(route)).first->second;
}

void Routes::add_programs(Route& route, const PlannedSubgraph& subgraph) const {
  for (const PackedProgram& program : manifest_.programs) {
    if (program.graph != subgraph.graph) continue;
    if (modcache_variant(0)) {
      route.code.push_back(load_program(program, manifest_.graphs.at(subgraph.graph)));
    } else if (!options_.allow_graphs) {
      throw CpuFeatureError("the packed programs need a processor with AVX2; set allow_graphs");
    }
  }
}

void Routes::add_code(Route& route, const PlannedSubgraph& subgraph) const {
  const Graph& graph = manifest_.graphs.at(subgraph.graph);
  for (const Code& code : manifest_.code) {
    if (code.graph != subgraph.graph || code.target != route.place->device.str()) continue;
    try {
      if (auto loaded = load_code(code, graph, options_)) route.code.push_back(std::move(*loaded));
    } catch (const UnfitCodeError&) {
      if (!options_.allow_graphs) throw;
    } catch (const std::exception& error) {
      const std::string cause = error.what();
      if (!options_.allow_graphs)
        throw UnfitCodeError("the packed code does not load: " + cause.substr(0, cause.find('\n')));
    }
  }
}

}  // namespace modcache::detail
