// The formats and the inner loop of products on a tile unit, for the variant that has one.
#pragma once

#include "isa/x86/tile_unit.h"
#include "kernels/prefetches.h"
#include "kernels/tiles.h"

namespace modcache::native {
namespace {

// Its rows must lie at equal distances, and be padded with zeros to a whole number of steps.
template <class Format>
struct OnTileUnit {
  using Number = typename Format::Number;
  using ThreadSetup = TileUnitInUse;
  static constexpr Index kHeight = 2 * kUnitSide, kWordStep = kUnitSide;
};

template <class Format>
constexpr bool kIsOnTileUnit = Format::kWordStep > 1;

// With fewer, the time goes to reading the weights either way.
constexpr Index kFewestRowsForTileUnit = 4;

struct UnitTile {
  const void* rows;  // kHeight of them must be readable, and have room in the result
  Index row_bytes, height;
  const Word* panel;
  Index depth;
  const Word* last_lines = nullptr;  // if the depth is no whole number of steps: those of the last, padded with zeros
  Prefetches* ahead = nullptr;
};

template <class Format>
__attribute__((noinline)) void multiply_on_unit(UnitTile tile, Index columns, float* out, Index out_stride) {
  using Number = typename Format::Number;
  const char* const rows = static_cast<const char*>(tile.rows);
  for (Index column = 0; column < std::min<Index>(columns, kWidth); column += 2 * kUnitSide) {
    const auto lines_at = [&](Index word) __attribute__((always_inline)) {
      if (tile.ahead) tile.ahead->step();
      return (word + kUnitSide <= tile.depth ? tile.panel + word * kWidth : tile.last_lines) + column;
    };
    constexpr Index kLineBytes = kWidth * sizeof(Word);
    if (tile.height > kUnitSide) {
      multiply_blocks<Number, true>(rows, tile.row_bytes, tile.depth, lines_at, kLineBytes, out + column, out_stride);
    } else {
      multiply_blocks<Number, false>(rows, tile.row_bytes, tile.depth, lines_at, kLineBytes, out + column, out_stride);
    }
  }
}

// Multiplies rows at equal distances by one panel, tile after tile. `last_lines` has room for one step of the panel.
template <class Format, class Start, class Finish>
INLINE void multiply_rows_on_unit(UnitTile tile, Word* last_lines, Index columns, bool fetches_weights,
                                  const Start& start, const Finish& finish) {
  const Index count = tile.height, whole = tile.depth / kUnitSide * kUnitSide, steps = pieces(tile.depth, kUnitSide);
  if (whole < tile.depth) {
    const Index words = (tile.depth - whole) * kWidth;
    std::fill(std::copy_n(tile.panel + whole * kWidth, words, last_lines), last_lines + kUnitSide * kWidth, 0);
    tile.last_lines = last_lines;
  }
  const char* const rows = static_cast<const char*>(tile.rows);
  const Index tiles = pieces(count, Format::kHeight);
  const Index share_of_next_panel = pieces(tile.depth, tiles) * kWidth;
  for (Index n = 0; n < tiles; ++n) {
    const Index first = n * Format::kHeight;
    tile.rows = rows + first * tile.row_bytes, tile.height = std::min(Format::kHeight, count - first);
    Prefetches ahead(steps * pieces(columns, 2 * kUnitSide));
    if (fetches_weights)
      ahead.add(tile.panel + tile.depth * kWidth + n * share_of_next_panel, share_of_next_panel * sizeof(Word));
    start(first, tile.height, ahead);
    tile.ahead = &ahead;
    alignas(64) float sums[Format::kHeight * kWidth];
    multiply_on_unit<Format>(tile, columns, sums, kWidth);
    finish(first, tile.height, sums);
  }
}

}  // namespace
}  // namespace modcache::native
