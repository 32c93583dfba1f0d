// Runs a plan.
#pragma once

#include "runner/stretch.h"

namespace modcache::detail {

class Program {
 public:
  Program(const Manifest& manifest, const Plan& plan, Tensors state, Routes& routes);

  Outputs run(const Tensors& inputs, const Sizes& sizes) const;
  std::vector<Subgraph> subgraphs() const;
  bool changes_state() const;

 private:
  struct Stage {
    const PlannedSubgraph* subgraph;
    const Graph* graph;
    std::vector<const Route*> routes;
    std::vector<std::size_t> dead;           // the values that nothing needs once it has run
    std::set<std::size_t> frozen;            // positions among the arguments
    std::shared_ptr<const Stretch> stretch;  // if one starts here
  };

  // How one try at a call goes.
  struct Attempt {
    std::set<DeviceState*> failed;
    bool on_eager_kernels = false;
    DeviceState* suspect = nullptr;  // the accelerator last used, which may report an error late
  };

  static const LoadedCode* program_at_home(const Stage& stage);
  static const Route& route_for(const Stage& stage, const Attempt& attempt);
  Tensors compute_somehow(const Tensors& inputs, const Sizes& sizes) const;
  Tensors compute(const Tensors& inputs, const Sizes& sizes, Attempt& attempt) const;
  void run_stage(const Stage& stage, const Sizes& sizes, Tensors& values, Attempt& attempt) const;
  void require_own_memory(const Tensors& inputs) const;

  const Plan& plan_;
  Tensors state_;
  std::vector<Stage> stages_;
  std::set<std::size_t> unchanging_;
  std::map<std::size_t, c10::Device> results_;  // and where the plain model has them
  // Whether the code refused the latest call that had an answer. By pointer, so that a program can be moved.
  std::unique_ptr<std::atomic<bool>> needed_eager_kernels_ = std::make_unique<std::atomic<bool>>(false);
};

}  // namespace modcache::detail
