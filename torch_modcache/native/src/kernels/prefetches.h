// Memory that later work will need. A burst of requests would stall, so a few go out with each step of a product.
#pragma once

#include "isa/vectors.h"

namespace modcache::native {
namespace {

class Prefetches {
 public:
  // `add` shares each region out among so many calls of `step`.
  explicit Prefetches(Index steps) : steps_(steps) {}

  void add(const void* start, Index rows, Index bytes, Index stride) {
    if (start && rows > 0 && count_ < kMostRegions)
      regions_[count_++] = {static_cast<const char*>(start), rows, bytes, stride,
                            steps_ == 1 ? rows : pieces(rows, steps_)};
  }
  void add(const void* start, Index bytes) { add(start, pieces(bytes, 128), 128, 128); }

  INLINE void step() {
    for (Index n = 0; n < count_; ++n) {
      Region& region = regions_[n];
      const Index rows = std::min(region.rows, region.rows_in_step), bytes = region.bytes, stride = region.stride;
      const char* next = region.next;
      for (Index row = 0; row < rows; ++row, next += stride) {
        for (Index byte = 0; byte < bytes; byte += 64) __builtin_prefetch(next + byte, 0, 2);
      }
      region.next = next, region.rows -= rows;
    }
  }

 private:
  struct Region {
    const char* next;
    Index rows, bytes, stride, rows_in_step;
  };
  static constexpr Index kMostRegions = 4;  // the result, the residual and both factors

  Region regions_[kMostRegions];
  Index count_ = 0, steps_;
};

}  // namespace
}  // namespace modcache::native
