// The inner loop of every product: a few rows of single numbers, times a panel whose lines are vectors of words.
//
// Each architecture supplies the formats Float32, Int8, FastestFloat and perhaps Bfloat16, and `sum_tile`, which adds a
// whole tile's products to sums that start at zero. Int8's rows are unsigned, up to its kLargest, and its panels
// signed. It takes its kOffset from each number of a row, and its sums are integers, in the bits of a Vector.
#pragma once

#include "isa/vectors.h"

namespace modcache::native {
namespace {

// A tile of kRows x kWidth sums fills the vector registers, but for those that hold its operands.
constexpr int kWidth = kLanes == 16 ? 64 : 16, kVectors = kWidth / kLanes, kRows = 6;

// For kernels/grouped_bytes.h each architecture also supplies GroupProducts<Bits>. Its `multiply` takes one group of
// signed bytes times kAtOnce vectors of features, to whose weights kOffset has been added, and adds `start`. With
// kNeedsSizes, the bytes are followed by their sizes.
constexpr int kWordsInGroup = 8;

struct OnVectors {
  struct ThreadSetup {};
  static constexpr Index kHeight = kRows, kWordStep = 1;
};

// A row is `runs` stretches of `depth` words.
struct Tile {
  const void* rows[kRows];
  const void* panel;
  Index depth, runs = 1, run_bytes = 0;
  const void* ahead = panel;  // what a later tile will read
  Index ahead_words = 0;      // how much of that to fetch for each line
};

}  // namespace
}  // namespace modcache::native
