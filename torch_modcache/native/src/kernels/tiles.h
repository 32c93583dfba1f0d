// The inner loop of every product: a few rows of single numbers, times a panel whose lines are vectors of words.
#pragma once

#include "kernels/prefetches.h"

namespace modcache::native {
namespace {

// A tile of kRows x kWidth sums fills the vector registers, but for those that hold its operands.
constexpr int kWidth = kLanes == 16 ? 64 : 16, kVectors = kWidth / kLanes, kRows = 6;

struct OnVectors {
  struct ThreadSetup {};
  static constexpr Index kHeight = kRows, kWordStep = 1;
};

// A format says how to add the products of the numbers in two words to a sum.
struct Float32 : OnVectors {
  using Number = float;
  static INLINE Vector add(Vector sum, Words row, Words line) { return sum + (Vector)row * (Vector)line; }
};

#ifdef HAS_BF16
struct Bfloat16 : OnVectors {
  using Number = Bf16;
  static INLINE Vector add(Vector sum, Words row, Words line) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(row), "v"(line));
    return sum;
  }
};
using FastestFloat = Bfloat16;
#else
using FastestFloat = Float32;
#endif

// The rows are unsigned and the panels signed. The sums are integers, in the bits of a Vector.
struct Int8 : OnVectors {
  using Number = std::uint8_t;
#ifdef HAS_VNNI
  static constexpr float kLargest = 255;
  static INLINE Vector add(Vector sum, Words row, Words line) {
#ifdef __AVX512F__
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(row), "v"(line));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(row), "x"(line));
#endif
    return sum;
  }
#else
  static constexpr float kLargest = 127;  // or a sum of two products would saturate its 16 bits
  static INLINE Vector add(Vector sum, Words row, Words line) {
    Words products;
    asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(products)
        : "v"(row), "vm"(line), "vm"(Words{} + 0x10001));
    return sum;
  }
#endif
};

template <class Format>
constexpr Index kPerWord = sizeof(Word) / sizeof(typename Format::Number);

// A row is `runs` stretches of `depth` words.
struct Tile {
  const void* rows[kRows];
  const void* panel;
  Index depth, runs = 1, run_bytes = 0;
  const void* ahead = panel;  // what a later tile will read
  Index ahead_words = 0;      // how much of that to fetch for each line
};

// `finish` gets the sums while they are still in registers.
template <class Format, int Rows, int Vectors, class Finish>
__attribute__((noinline)) void multiply(const Tile& tile, const Finish& finish) {
  Vector sums[Rows][Vectors] = {};
  const Word *line = static_cast<const Word*>(tile.panel), *ahead = static_cast<const Word*>(tile.ahead);
  const char* rows[Rows];
  UNROLLED for (int r = 0; r < Rows; ++r) rows[r] = static_cast<const char*>(tile.rows[r]);
  const Index ahead_words = tile.ahead_words;
  const auto add_line = [&](Index k) __attribute__((always_inline)) {
    // With few rows, memory sets the pace, and every line must be asked for early.
    UNROLLED for (int word = 0; word < (Rows < kRows - 1 ? kWidth : 1); word += 16)
        __builtin_prefetch(ahead + word, 0, 2);
    Words lines[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) lines[v] = words_at(line + v * kLanes);
    UNROLLED for (int r = 0; r < Rows; ++r) {
      const Words row = Words{} + word_at(rows[r] + k);
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] = Format::add(sums[r][v], row, lines[v]);
    }
    line += kWidth, ahead += ahead_words;
  };
  for (Index run = 0; run < tile.runs; ++run) {
    const Index first = run * tile.run_bytes, last = first + tile.depth * sizeof(Word);
    // Unrolled, the formats that are written in assembly make GCC move their sums about, and lose a third of their
    // speed.
    if constexpr (std::is_same_v<Format, Float32>) {
      _Pragma("GCC unroll 2") for (Index k = first; k < last; k += sizeof(Word)) add_line(k);
    } else {
      _Pragma("GCC unroll 1") for (Index k = first; k < last; k += sizeof(Word)) add_line(k);
    }
  }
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
