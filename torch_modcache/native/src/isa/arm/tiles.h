// A tile on Arm. A product can take one lane of a register, so rows are read four words at a time.
#pragma once

#include "isa/tile.h"

namespace modcache::native {
namespace {

// Each word of the line has four signed bytes, and so has one lane of the row.
template <int Lane>
INLINE Integers add_signed_bytes(Integers sum, Words row, Words line) {
#ifdef HAS_DOT
  asm(OPTIONAL "sdot %0.4s, %1.16b, %2.4b[%c3]" : "+w"(sum) : "w"(line), "w"(row), "i"(Lane));
  return sum;
#else
  // Two products fit 16 bits, since no weight is -128.
  const int8x16_t weights = (int8x16_t)line, repeated = (int8x16_t)vdupq_laneq_u32((uint32x4_t)row, Lane);
  const int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8(repeated)), high = vmull_high_s8(weights, repeated);
  return (Integers)vpadalq_s16((int32x4_t)sum, vpaddq_s16(low, high));
#endif
}

// A format with *squares* multiplies two rows by two columns in one instruction, over two words of each.
struct Float32 : OnVectors {
  using Number = float;
  static constexpr bool kHasSquares = false;
  static constexpr Word kFlipped = 0;  // the bits of a row's words that are inverted first

  template <int Lane>
  static INLINE Vector add(Vector sum, Words row, Words line) {
    return (Vector)vfmaq_laneq_f32((float32x4_t)sum, (float32x4_t)line, (float32x4_t)row, Lane);
  }
};

#ifdef HAS_BF16
struct Bfloat16 : OnVectors {
  using Number = Bf16;
  static constexpr bool kHasSquares = true;
  static constexpr Word kFlipped = 0;

  template <int Lane>
  static INLINE Vector add(Vector sum, Words row, Words line) {
    asm(OPTIONAL "bfdot %0.4s, %1.8h, %2.2h[%c3]" : "+w"(sum) : "w"(line), "w"(row), "i"(Lane));
    return sum;
  }
  static INLINE Vector add_square(Vector sums, Words rows, Words columns) {
    asm(OPTIONAL "bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(rows), "w"(columns));
    return sums;
  }
};
using FastestFloat = Bfloat16;
#else
using FastestFloat = Float32;
#endif

struct Int8 : OnVectors {
  using Number = std::uint8_t;
  static constexpr float kLargest = 255;
#ifdef HAS_I8MM
  static constexpr bool kHasSquares = true;
  static constexpr float kOffset = 0;
  static constexpr Word kFlipped = 0;

  template <int Lane>
  static INLINE Vector add(Vector sum, Words row, Words line) {
    asm(OPTIONAL "sudot %0.4s, %1.16b, %2.4b[%c3]" : "+w"(sum) : "w"(line), "w"(row), "i"(Lane));
    return sum;
  }
  static INLINE Vector add_square(Vector sums, Words rows, Words columns) {
    asm(OPTIONAL "usmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
    return sums;
  }
#else
  // Both operands must be signed here.
  static constexpr bool kHasSquares = false;
  static constexpr float kOffset = 128;
  static constexpr Word kFlipped = 0x80808080;

  template <int Lane>
  static INLINE Vector add(Vector sum, Words row, Words line) {
    return (Vector)add_signed_bytes<Lane>((Integers)sum, row, line);
  }
#endif
};

// Calls `step` with so many words of each row as a constant, their offset in bytes, and their first line of the panel.
template <int Most, class Step>
INLINE void for_each_step(const Tile& tile, const Step& step) {
  const Word *line = static_cast<const Word*>(tile.panel), *ahead = static_cast<const Word*>(tile.ahead);
  const Index ahead_words = tile.ahead_words;
  for (Index run = 0; run < tile.runs; ++run) {
    const Index last = run * tile.run_bytes + tile.depth * sizeof(Word);
    Index k = run * tile.run_bytes;
    for (; k + Most * Index(sizeof(Word)) <= last; k += Most * sizeof(Word), line += Most * kWidth) {
      UNROLLED for (int word = 0; word < Most; ++word, ahead += ahead_words) __builtin_prefetch(ahead, 0, 2);
      step(std::integral_constant<int, Most>(), k, line);
    }
    for (; k < last; k += sizeof(Word), line += kWidth) step(std::integral_constant<int, 1>(), k, line);
  }
}

template <class Format, int Lanes, int Rows, int Vectors>
INLINE void add_lines(Vector (&sums)[Rows][Vectors], const Words (&rows)[Rows], const Word* lines) {
  if constexpr (Lanes > 1) add_lines<Format, Lanes - 1>(sums, rows, lines);
  UNROLLED for (int v = 0; v < Vectors; ++v) {
    const Words line = words_at(lines + (Lanes - 1) * kWidth + v * kLanes);
    UNROLLED for (int r = 0; r < Rows; ++r) sums[r][v] = Format::template add<Lanes - 1>(sums[r][v], rows[r], line);
  }
}

template <class Format, int Rows, int Vectors>
INLINE void sum_by_lanes(const Tile& tile, Vector (&sums)[Rows][Vectors]) {
  for_each_step<kLanes>(
      tile, [&](auto words, Index k, const Word* lines) __attribute__((always_inline)) {
        Words rows[Rows];
        UNROLLED for (int r = 0; r < Rows; ++r) {
          const char* const first = static_cast<const char*>(tile.rows[r]) + k;
          rows[r] = (words == kLanes ? words_at(first) : Words{word_at(first)}) ^ Format::kFlipped;
        }
        add_lines<Format, words>(sums, rows, lines);
      });
}

// Two lines are interleaved as they are read, so all variants share one layout of panels.
template <class Format, int Rows, int Vectors>
INLINE void sum_by_squares(const Tile& tile, Vector (&sums)[Rows][Vectors]) {
  constexpr int kPairs = (Rows + 1) / 2;
  Vector squares[kPairs][2 * Vectors] = {};
  for_each_step<2>(
      tile, [&](auto words, Index k, const Word* lines) __attribute__((always_inline)) {
        const auto of_row = [&](int r) __attribute__((always_inline)) {
          const std::uint8_t* const first = static_cast<const std::uint8_t*>(tile.rows[std::min(r, Rows - 1)]) + k;
          return words == 2 ? vld1_u8(first) : vcreate_u8(word_at(first));
        };
        Words pairs[kPairs];
        UNROLLED for (int p = 0; p < kPairs; ++p) pairs[p] = (Words)vcombine_u8(of_row(2 * p), of_row(2 * p + 1));
        UNROLLED for (int v = 0; v < Vectors; ++v) {
          const uint32x4_t first = (uint32x4_t)words_at(lines + v * kLanes);
          const uint32x4_t second = (uint32x4_t)(words == 2 ? words_at(lines + kWidth + v * kLanes) : Words{});
          const Words left = (Words)vzip1q_u32(first, second), right = (Words)vzip2q_u32(first, second);
          UNROLLED for (int p = 0; p < kPairs; ++p) {
            squares[p][2 * v] = Format::add_square(squares[p][2 * v], pairs[p], left);
            squares[p][2 * v + 1] = Format::add_square(squares[p][2 * v + 1], pairs[p], right);
          }
        }
      });
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      const Vector left = squares[r / 2][2 * v], right = squares[r / 2][2 * v + 1];
      sums[r][v] = r % 2 ? picked<OddRuns<2>>(left, right) : picked<EvenRuns<2>>(left, right);
    }
  }
}

template <class Format, int Rows, int Vectors>
INLINE void sum_tile(const Tile& tile, Vector (&sums)[Rows][Vectors]) {
  if constexpr (Format::kHasSquares && Rows > 1) {
    sum_by_squares<Format>(tile, sums);
  } else {
    sum_by_lanes<Format>(tile, sums);
  }
}

}  // namespace
}  // namespace modcache::native
