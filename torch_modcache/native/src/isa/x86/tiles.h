// A tile on x86-64. Each word of a row is repeated over a vector, straight from memory.
#pragma once

#include "isa/tile.h"

namespace modcache::native {
namespace {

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

struct Int8 : OnVectors {
  using Number = std::uint8_t;
  static constexpr float kOffset = 0;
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

template <class Format, int Rows, int Vectors>
INLINE void sum_tile(const Tile& tile, Vector (&sums)[Rows][Vectors]) {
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
}

}  // namespace
}  // namespace modcache::native
