#include "sequence.h"

namespace modcache::native {
namespace {

constexpr char kBadWiring[] = "the programs do not fit the values that they are joined by";

}  // namespace

Sequence::Sequence(const std::vector<const Program*>& programs, Index given, Index size_count, Index result_count,
                   const std::vector<Index>& wiring)
    : given_count(given), value_count(given) {
  std::size_t position = 0;
  const auto next_numbers = [&](Index count, Index least, Index limit) {
    std::vector<Index> numbers;
    while (count-- > 0) {
      require(position < wiring.size() && wiring[position] >= least && wiring[position] < limit, kBadWiring);
      numbers.push_back(wiring[position++]);
    }
    return numbers;
  };
  require(given >= 0 && given <= 1 << 24, kBadWiring);
  std::vector<Index> last_use(given, -1);
  for (const Program* program : programs) {
    const Index number = stages.size();
    std::vector<Index> reads = next_numbers(program->input_count, 0, value_count);
    stages.push_back({program, reads, next_numbers(program->symbol_count, 0, size_count), value_count, {}, {}});
    value_count += program->results.size();
    last_use.resize(value_count, number);
    for (const Index value : reads) last_use[value] = number;
  }
  results = next_numbers(result_count, given, value_count);
  require(position == wiring.size(), kBadWiring);

  is_result.resize(value_count), cache_places.resize(value_count);
  for (const Index value : results) is_result[value] = true;
  for (Index value = given; value < value_count; ++value) {
    if (!is_result[value]) stages[last_use[value]].dead.push_back(value);
  }
  for (Stage& stage : stages) {
    stage.will_leave.resize(stage.program->value_count);
    for (std::size_t n = 0; n < stage.program->results.size(); ++n) {
      if (!is_result[stage.first_write + n]) continue;
      for (const Slot slot : stage.program->results[n].sources) stage.will_leave[slot] = true;
    }
  }
}

void Sequence::add_cache(const Index* inputs, const Index* rows, Index count) {
  for (Index n = 0; n < count; ++n)
    require(inputs[n] >= -1 && inputs[n] < given_count && rows[n] >= given_count && rows[n] < value_count, kBadWiring);
  cache_sizes.push_back(count);
  for (std::int32_t n = 0, cache = cache_sizes.size() - 1; n < count; ++n) {
    cache_places[rows[n]] = {cache, n};
    if (inputs[n] >= 0) cache_places[inputs[n]] = {cache, n};
  }
}

}  // namespace modcache::native
