// Products, tile by tile. isa/tile.h says what a variant supplies for them.
#pragma once

#include "kernels/prefetches.h"

#ifdef __aarch64__
#include "isa/arm/tiles.h"
#else
#include "isa/x86/tiles.h"
#endif

namespace modcache::native {
namespace {

template <class Format>
constexpr Index kPerWord = sizeof(Word) / sizeof(typename Format::Number);

// `finish` gets the sums while they are still in registers.
template <class Format, int Rows, int Vectors, class Finish>
__attribute__((noinline)) void multiply(const Tile& tile, const Finish& finish) {
  Vector sums[Rows][Vectors] = {};
  sum_tile<Format>(tile, sums);
  finish(sums);
}

struct StoreSums {
  float* out;
  Index stride;

  template <int Rows, int Vectors>
  INLINE void operator()(Vector (&sums)[Rows][Vectors]) const {
    const auto [to, row_stride] = *this;
    UNROLLED for (int r = 0; r < Rows; ++r) {
      UNROLLED for (int v = 0; v < Vectors; ++v) store(to + r * row_stride + v * kLanes, sums[r][v]);
    }
  }
};

// All kRows rows must be readable, and have room in `out`.
template <class Format>
INLINE void multiply_columns(const Tile& tile, Index columns, float* out, Index out_stride = kWidth) {
  with_constant<kVectors>(pieces(columns, kLanes), [&](auto vectors) {
    multiply<Format, kRows, vectors>(tile, StoreSums{out, out_stride});
  });
}

// For up to kRows rows. `out` has room for all kRows.
template <class Format>
INLINE void multiply_tile(const Tile& tile, Index height, Index columns, float* out) {
  if (columns <= kWidth - kLanes) return multiply_columns<Format>(tile, columns, out);
  with_constant<kRows>(height, [&](auto rows) { multiply<Format, rows, kVectors>(tile, StoreSums{out, kWidth}); });
}

// Divides `count` rows into tiles of nearly equal heights, for one panel. `compute` gets each, with its first row and
// its height. Together the tiles fetch the panel that follows in memory.
template <class Compute>
INLINE void for_each_tile(Tile tile, const void* const* rows, Index count, const Compute& compute) {
  const Index tiles = pieces(count, kRows), shorter = count / tiles, longer_tiles = count % tiles;
  const Word* const panel = static_cast<const Word*>(tile.panel);
  tile.ahead_words = pieces(kWidth, tiles);
  for (Index n = 0, first = 0; n < tiles; ++n) {
    const Index height = shorter + (n < longer_tiles);
    UNROLLED for (Index r = 0; r < kRows; ++r) tile.rows[r] = rows[first + std::min(r, height - 1)];
    tile.ahead = panel + (tiles == 1 ? 32 * kWidth : tile.depth * tile.runs * (kWidth + n * tile.ahead_words));
    compute(tile, first, height);
    first += height;
  }
}

}  // namespace
}  // namespace modcache::native
