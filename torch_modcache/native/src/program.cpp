#include "program.h"

#include <algorithm>
#include <stdexcept>

#include "steps/steps.h"

namespace modcache::native {
namespace {

constexpr Index kProgramVersion = 1, kMostSymbols = 1 << 12, kMostValues = 1 << 20, kMostTextBytes = 1 << 27;

enum class Effect { kComputes, kViewsAll, kViewsPart };

struct StepKind {
  std::string_view name;
  Action (*read)(Line&);
  Effect effect = Effect::kComputes;
};

constexpr StepKind kStepKinds[] = {
    {"reshape", read_reshape, Effect::kViewsAll},
    {"flatten", read_flatten, Effect::kViewsAll},
    {"permute", read_permute, Effect::kViewsAll},
    {"unsqueeze", read_unsqueeze, Effect::kViewsAll},
    {"squeeze", read_squeeze, Effect::kViewsAll},
    {"expand", read_expand, Effect::kViewsPart},
    {"expand_as", read_expand_as, Effect::kViewsPart},
    {"slice", read_slice, Effect::kViewsPart},
    {"select", read_select, Effect::kViewsPart},
    {"in_order", read_in_order, Effect::kViewsAll},
    {"lay_out", read_lay_out, Effect::kViewsAll},
    {"copy", read_copy},
    {"cat", read_cat},
    {"pad", read_pad},
    {"embedding", read_embedding},
    {"arange", read_arange},
    {"fused", read_fused},
    {"panels", read_panels},
    {"winograd_panels", read_winograd_panels},
    {"layer", read_layer},
    {"chain", read_chain},
    {"product", read_product},
    {"grouped_product", read_grouped_product},
    {"fold", read_fold},
    {"weight_gradient", read_weight_gradient},
    {"sums", read_sums},
    {"moments", read_moments},
    {"max_pool", read_max_pool},
    {"attention", read_attention},
    {"attention_gradients", read_attention_gradients},
    {"recurrence", read_recurrence},
    {"recurrence_backward", read_recurrence_backward},
    {"unflatten_as", read_unflatten_as, Effect::kViewsAll},
};

class Reader {
 public:
  Reader(std::string_view text, Program& program) : rest_(text), program_(program) {}

  void read() {
    try {
      read_heading(next_line());
      Line line = next_line();
      for (; !line.skip("return"); line = next_line()) read_step(line);
      read_results(line);
      require(rest_.empty(), "something follows the return");
    } catch (const std::runtime_error& error) {
      refuse("line " + std::to_string(line_number_) + " of the program is not valid: " + error.what());
    }
    for (Slot slot = 0; slot < program_.value_count; ++slot) {
      if (last_use_[slot] != kKept) program_.steps[last_use_[slot]].dead.push_back(slot);
    }
  }

 private:
  static constexpr Index kKept = -1;

  Line next_line() {
    ++line_number_;
    const std::string_view text = rest_.substr(0, rest_.find('\n'));
    rest_.remove_prefix(std::min(text.size() + 1, rest_.size()));
    return Line(text, program_.value_count, program_.symbol_count);
  }

  void read_heading(Line line) {
    line.expect("program"), line.integer(kProgramVersion, kProgramVersion);
    line.expect("symbols"), program_.symbol_count = line.integer(0, kMostSymbols);
    line.expect("inputs"), program_.value_count = program_.input_count = line.integer(0, kMostValues);
    require(line.is_at_end(), "the line goes on");
    last_use_.assign(program_.value_count, kKept), viewed_.assign(program_.value_count, kNoSlot);
  }

  void read_step(Line& line) {
    line.read_results();
    require(static_cast<Index>(line.writes.size()) <= kMostValues - program_.value_count, "there are too many values");
    const std::string_view name = line.word();
    Step step;
    Slot viewed = kNoSlot;
    if (name == "torch") {
      step.operator_number = program_.operators.size();
      line.word();  // its name, for those who read the program
      program_.operators.push_back({line.values(), line.writes, std::nullopt});
    } else {
      const auto has_the_name = [&](const StepKind& kind) { return kind.name == name; };
      const StepKind* const kind = std::find_if(std::begin(kStepKinds), std::end(kStepKinds), has_the_name);
      require(kind != std::end(kStepKinds), "the step is unknown");
      step.action = kind->read(line), step.is_view = kind->effect != Effect::kComputes;
      if (kind->effect == Effect::kViewsAll) viewed = line.reads[0];
    }
    require(line.is_at_end(), "the line goes on");
    const Index position = program_.steps.size();
    program_.steps.push_back(std::move(step));
    program_.value_count += line.writes.size();
    last_use_.resize(program_.value_count, position), viewed_.resize(program_.value_count, viewed);
    for (const Slot slot : line.reads) last_use_[slot] = position;
  }

  void read_results(Line& line) {
    constexpr std::size_t kMostSources = 16;
    while (!line.is_at_end()) {
      Result result{line.value(), line.sizes(), line.sizes(), {}};
      for (Slot slot = result.slot; slot != kNoSlot && result.sources.size() < kMostSources; slot = viewed_[slot])
        result.sources.push_back(slot);
      last_use_[result.slot] = kKept;
      program_.results.push_back(std::move(result));
    }
  }

  std::string_view rest_;
  Program& program_;
  Index line_number_ = 0;
  std::vector<Index> last_use_;
  std::vector<Slot> viewed_;
};

}  // namespace

Program::Program(std::string_view text) {
  require(text.size() <= kMostTextBytes, "the program is too long");
  Reader(text, *this).read();
}

}  // namespace modcache::native
