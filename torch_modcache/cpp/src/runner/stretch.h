// Neighbouring subgraphs whose programs run in one native call. On the CPU that is mostly the whole plan.
#pragma once

#include "runner/routes.h"

namespace modcache::detail {

class Stretch {
 public:
  struct Part {
    const PlannedSubgraph* subgraph;
    const Graph* graph;
    const LoadedCode* code;  // a program
  };

  // `needed_later` has the plan's values that must outlive the call.
  Stretch(std::vector<Part> parts, const std::set<std::size_t>& needed_later, DeviceState& cpu);

  std::size_t length() const { return parts_.size(); }
  // Reads and writes the plan's values.
  void run(Tensors& values, const Sizes& sizes) const;

 private:
  struct Result {
    std::size_t value;
    TensorSpec spec;  // with the plan's names for its symbols
  };

  ProgramSequence joined() const;
  const Tensors& prepared_weights(const Tensors& values) const;

  std::vector<Part> parts_;
  DeviceState& cpu_;
  std::vector<std::size_t> given_;
  std::vector<Result> results_;
  std::vector<std::string> symbols_;
  std::optional<ProgramSequence> sequence_;
  mutable std::mutex mutex_;
  mutable std::optional<Tensors> prepared_;  // those of every part, in order
};

}  // namespace modcache::detail
