#include "runner/stretch.h"

#include <algorithm>

namespace modcache::detail {
namespace {

// From positions among the arguments, of which the first may carry the sizes.
std::vector<std::size_t> values_at(const PlannedSubgraph& subgraph, const std::vector<std::size_t>& positions) {
  const std::size_t first = !subgraph.symbols.empty();
  std::vector<std::size_t> values;
  for (const std::size_t position : positions) {
    if (position >= first) values.push_back(subgraph.reads[position - first]);
  }
  return values;
}

std::vector<std::size_t> values_read_by(const Stretch::Part& part) {
  const auto& preparation = part.code->preparation;
  return preparation ? values_at(*part.subgraph, preparation->keeps) : part.subgraph->reads;
}

std::size_t prepared_count(const Stretch::Part& part) {
  return part.code->preparation ? part.code->preparation->graph.outputs.size() : 0;
}

void use_names_of_plan(std::vector<Expression>& expressions, const Stretch::Part& part) {
  const std::vector<std::string>& own = part.graph->symbols;
  for (Expression& expression : expressions) {
    const auto found = std::find(own.begin(), own.end(), expression.name);
    if (expression.is_symbol() && found != own.end()) expression.name = part.subgraph->symbols[found - own.begin()];
    use_names_of_plan(expression.operands, part);
  }
}

}  // namespace

Stretch::Stretch(std::vector<Part> parts, const std::set<std::size_t>& needed_later, DeviceState& cpu)
    : parts_(std::move(parts)), cpu_(cpu) {
  std::set<std::size_t> known;
  std::set<std::string> symbols;
  for (const Part& part : parts_) {
    const PlannedSubgraph& subgraph = *part.subgraph;
    for (const std::size_t value : values_read_by(part)) {
      if (known.insert(value).second) given_.push_back(value);
    }
    known.insert(subgraph.writes.begin(), subgraph.writes.end());
    symbols.insert(subgraph.symbols.begin(), subgraph.symbols.end());
    for (std::size_t n = 0; n < subgraph.writes.size(); ++n) {
      if (!needed_later.count(subgraph.writes[n])) continue;
      TensorSpec& spec = results_.emplace_back(Result{subgraph.writes[n], part.graph->output_specs[n]}).spec;
      use_names_of_plan(spec.shape, part);
      use_names_of_plan(spec.strides, part);
    }
  }
  symbols_.assign(symbols.begin(), symbols.end());
  sequence_ = joined();
}

// The sequence is given the plan's values first, and then the prepared weights.
ProgramSequence Stretch::joined() const {
  std::map<std::size_t, std::int64_t> numbers;
  for (std::size_t n = 0; n < given_.size(); ++n) numbers[given_[n]] = n;
  std::size_t given_count = given_.size();
  for (const Part& part : parts_) given_count += prepared_count(part);
  std::int64_t next_prepared = given_.size(), next_written = given_count;
  std::vector<ProgramSequence::Stage> stages;
  for (const Part& part : parts_) {
    ProgramSequence::Stage& stage = stages.emplace_back(ProgramSequence::Stage{part.code->program, {}, {}});
    for (const std::size_t value : values_read_by(part)) stage.reads.push_back(numbers.at(value));
    for (std::size_t n = 0; n < prepared_count(part); ++n) stage.reads.push_back(next_prepared++);
    for (const std::string& symbol : part.subgraph->symbols)
      stage.symbols.push_back(std::find(symbols_.begin(), symbols_.end(), symbol) - symbols_.begin());
    for (const std::size_t value : part.subgraph->writes) numbers[value] = next_written++;
  }
  std::vector<std::int64_t> results;
  for (const Result& result : results_) results.push_back(numbers.at(result.value));
  return ProgramSequence(std::move(stages), given_count, symbols_.size(), results);
}

void Stretch::run(Tensors& values, const Sizes& sizes) const {
  const Tensors& prepared = prepared_weights(values);
  Tensors given;
  given.reserve(given_.size() + prepared.size());
  for (const std::size_t value : given_) given.push_back(moved_to(values[value], c10::kCPU));
  given.insert(given.end(), prepared.begin(), prepared.end());
  std::vector<std::int64_t> numbers;
  for (const std::string& symbol : symbols_) numbers.push_back(sizes.at(symbol));
  const Tensors made = sequence_->run(std::move(given), numbers);
  for (std::size_t n = 0; n < made.size(); ++n) values[results_[n].value] = conform(made[n], results_[n].spec, sizes);
}

const Tensors& Stretch::prepared_weights(const Tensors& values) const {
  const std::lock_guard lock(mutex_);
  if (prepared_) return *prepared_;
  Tensors all;
  for (const Part& part : parts_) {
    const auto& preparation = part.code->preparation;
    if (!preparation) continue;
    const Tensors own = cpu_.prepared(*preparation, picked(values, values_at(*part.subgraph, preparation->reads)));
    all.insert(all.end(), own.begin(), own.end());
  }
  return prepared_.emplace(std::move(all));
}

}  // namespace modcache::detail
