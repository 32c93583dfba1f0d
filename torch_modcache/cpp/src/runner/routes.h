// The ways in which each subgraph can run on this machine.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>

#include "runner/runtimes.h"

namespace modcache::detail {

class DeviceState {
 public:
  explicit DeviceState(c10::Device device) : device(device) {}

  bool is_resting() const { return Clock::now() < rests_until_.load(); }
  // After a fault: calls avoid it for a while, and what it held is not trusted again.
  void rest();
  at::Tensor copy_of_weight(const at::Tensor& weight);
  // Worked out on first use.
  Tensors prepared(const Preparation& preparation, const Tensors& weights);

  const c10::Device device;

 private:
  using Clock = std::chrono::steady_clock;

  std::atomic<Clock::time_point> rests_until_{};
  std::mutex mutex_;
  std::map<const c10::TensorImpl*, at::Tensor> copies_;
  std::map<std::pair<std::vector<const void*>, std::string_view>, Tensors> prepared_;
};

// One graph on one device.
struct Route {
  // Code may assume things of the sizes, and that some arguments are `frozen`. Where none serves, the graph does.
  const LoadedCode& code_for(const Sizes& sizes, const std::set<std::size_t>& frozen) const;

  DeviceState* place;
  std::vector<LoadedCode> code;
  LoadedCode graph;
};

class Routes {
 public:
  Routes(const Manifest& manifest, Options options) : manifest_(manifest), options_(std::move(options)) {}

  // In order of preference, and never empty. Equal subgraphs share theirs.
  std::vector<const Route*> of(const PlannedSubgraph& subgraph);

 private:
  const Route& on_device(const PlannedSubgraph& subgraph, c10::Device device);
  void add_programs(Route& route, const PlannedSubgraph& subgraph) const;
  void add_code(Route& route, const PlannedSubgraph& subgraph) const;

  const Manifest& manifest_;
  Options options_;
  std::map<std::string, DeviceState> devices_;
  std::map<std::pair<std::string, std::string>, Route> routes_;
};

}  // namespace modcache::detail
