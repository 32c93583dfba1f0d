// Programs that run one after another in one call, as the subgraphs of a plan do.
#pragma once

#include "program.h"

namespace modcache::native {

struct Stage {
  const Program* program;
  std::vector<Index> reads, symbols;
  Index first_write;
  std::vector<bool> will_leave;  // by the program's values
  std::vector<Index> dead;
};

struct Sequence {
  // interface.h says what the arguments are.
  Sequence(const std::vector<const Program*>& programs, Index given_count, Index size_count, Index result_count,
           const std::vector<Index>& wiring);

  Index given_count, value_count;
  std::vector<Stage> stages;
  std::vector<Index> results;
  std::vector<bool> is_result;  // by value
};

}  // namespace modcache::native
