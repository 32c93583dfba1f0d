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

// Of a value that is one of a cache's tensors, or the new rows of one.
struct CachePlace {
  static constexpr std::int32_t kNoCache = -1;

  std::int32_t cache = kNoCache, tensor = 0;
};

struct Sequence {
  // interface.h says what the arguments are.
  Sequence(const std::vector<const Program*>& programs, Index given_count, Index size_count, Index result_count,
           const std::vector<Index>& wiring);

  void add_cache(const Index* inputs, const Index* rows, Index count);

  Index given_count, value_count;
  std::vector<Stage> stages;
  std::vector<Index> results;
  std::vector<bool> is_result;           // by value
  std::vector<CachePlace> cache_places;  // likewise
  std::vector<Index> cache_sizes;        // in tensors
};

}  // namespace modcache::native
