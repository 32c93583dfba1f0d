// The blocks of a float32 product on the tile unit, which multiplies only bfloat16.
//
// Each number is the exact sum of three bfloat16 parts. Of the nine products of two numbers' parts, the three smallest
// come to less than float32's own rounding, and are left out. The unit makes zero of subnormal numbers, so all are
// scaled up first. A sum that is then not finite must be computed on vectors.
#pragma once

#include "isa/x86/tile_unit.h"
#include "kernels/factors.h"

namespace modcache::native {
namespace {

class UnitProducts {
  static constexpr Index kSide = 2 * kUnitSide;  // of the sums that the unit holds

 public:
  using ThreadSetup = TileUnitInUse;
  static constexpr Index kHeight = kSide, kBand = kSide, kDepthStep = 2 * kUnitSide;
  static constexpr Index kDeepest = 384, kNumbersInRightBlock = 384 * 384;
  static constexpr float kScale = 0x1p24f;  // of each factor

  static Index words_for(Index outer, Index depth) { return pieces(outer, kUnitSide) * strip_words(depth); }

  static void pack_right(const Block& block, float* packed, float* spare) {
    pack(block, false, reinterpret_cast<Word*>(packed), spare);
  }

  // With a band of the left factor.
  UnitProducts(const Matrices&, const Block& band, float* memory, float* spare)
      : left_(reinterpret_cast<Word*>(memory)), depth_(band.depth.count) {
    pack(band, true, left_, spare);
  }

  static Index steps_in_tile(Index depth) { return kWidth / kSide * pieces(depth, kDepthStep); }

  void multiply(Span, const float* right, Span columns, float* sums, Prefetches& ahead) const {
    for (Index column = 0; column < columns.count; column += kSide)
      multiply_strips(left_, reinterpret_cast<const Word*>(right) + words_for(columns.start + column, depth_), depth_,
                      sums + column, ahead);
  }

 private:
  // A *strip* is 16 rows or columns of a block. For each step along the depth, it has a square of words for each part.
  enum Part { kHigh, kMiddle, kLow, kParts };
  static constexpr Index kSquareWords = kUnitSide * kUnitSide, kStepWords = kParts * kSquareWords;

  static Index strip_words(Index depth) { return pieces(depth, kDepthStep) * kStepWords; }

  struct Parts {
    explicit INLINE Parts(Vector x) {
      x *= kScale;
      high = ((Words)x + 0x8000) & 0xffff0000;  // to the nearest, so that what is left out has no bias
      const Vector rest = x - (Vector)high;
      middle = (Words)rest & 0xffff0000, low = (Words)(rest - (Vector)middle);
    }

    Words high, middle, low;
  };

  // A word holds two numbers that are 16 apart along the depth, which is right as long as both factors agree.
  static INLINE void store_parts(Vector early, Vector late, Word* to) {
    const Parts a(early), b(late);
    *reinterpret_cast<Words*>(to + kHigh * kSquareWords) = a.high >> 16 | b.high;
    *reinterpret_cast<Words*>(to + kMiddle * kSquareWords) = a.middle >> 16 | b.middle;
    *reinterpret_cast<Words*>(to + kLow * kSquareWords) = a.low >> 16 | (b.low & 0xffff0000);
  }

  struct Source {
    const float* const* lines;
    Index at, count;
  };

  __attribute__((noinline)) static void store_step(const Source& early, const Source& late, bool turns, Word* to) {
    if (!turns && late.count > 0) {
      const Source one = early, other = late;
      for (Index n = 0; n < kLanes; ++n)
        store_parts(load(one.lines[n] + one.at, one.count), load(other.lines[n] + other.at, other.count),
                    to + n * kUnitSide);
      return;
    }
    Vector halves[2][kLanes];
    for (Index half = 0; half < 2; ++half) {
      const Source& from = half ? late : early;
      Vector square[kLanes];
      load_square(from.lines, from.at, from.count, square);
      if (turns) transpose(square);
      UNROLLED for (int n = 0; n < kLanes; ++n) halves[half][n] = square[n];
    }
    for (Index n = 0; n < kLanes; ++n) store_parts(halves[0][n], halves[1][n], to + n * kUnitSide);
  }

  // Strips come in pairs, filled up with zeros.
  static void pack(const Block& block, bool is_left, Word* packed, float* spare) {
    const Index depth = block.depth.count, count = block.outer.count, outer = rounded_up(count, kSide);
    const bool turns = is_left != block.factor.has_lines_along_depth;
    const auto target = [=](Index first, Index k) {
      return packed + words_for(first, depth) + k / kDepthStep * kStepWords;
    };
    const float *early[kLanes], *late[kLanes];
    if (block.factor.has_lines_along_depth) {
      for (Index first = 0; first < outer; first += kUnitSide) {
        block.find(first, early, spare);
        for (Index k = 0; k < depth; k += kDepthStep)
          store_step({early, k, depth - k}, {early, k + kLanes, depth - k - kLanes}, turns, target(first, k));
      }
      return;
    }
    for (Index k = 0; k < depth; k += kDepthStep) {
      block.find(k, early, spare), block.find(k + kLanes, late, spare + kLanes * kLongestStretch);
      for (Index first = 0; first < outer; first += kUnitSide)
        store_step({early, first, count - first}, {late, first, count - first}, turns, target(first, k));
    }
  }

  // Two strips of each factor. From one product of parts to the next, only one factor is loaded anew.
  __attribute__((noinline)) static void multiply_strips(const Word* rows, const Word* lines, Index depth, float* out,
                                                        Prefetches& ahead) {
    constexpr Index kLineBytes = kUnitSide * sizeof(Word), kOutBytes = kWidth * sizeof(float);
    const Index strip = strip_words(depth);
    const auto with_rows = [&](Part part) __attribute__((always_inline)) {
      load_block<4>(rows + part * kSquareWords, kLineBytes);
      add_products<Bf16, 0, 4, 6>(), add_products<Bf16, 1, 4, 7>();
      load_block<5>(rows + strip + part * kSquareWords, kLineBytes);
      add_products<Bf16, 2, 5, 6>(), add_products<Bf16, 3, 5, 7>();
    };
    const auto with_lines = [&](Part part) __attribute__((always_inline)) {
      load_block<6>(lines + part * kSquareWords, kLineBytes);
      add_products<Bf16, 0, 4, 6>(), add_products<Bf16, 2, 5, 6>();
      load_block<7>(lines + strip + part * kSquareWords, kLineBytes);
      add_products<Bf16, 1, 4, 7>(), add_products<Bf16, 3, 5, 7>();
    };
    clear_block<0>(), clear_block<1>(), clear_block<2>(), clear_block<3>();
    for (Index k = 0; k < depth; k += kDepthStep, rows += kStepWords, lines += kStepWords) {
      load_block<6>(lines, kLineBytes), load_block<7>(lines + strip, kLineBytes);
      with_rows(kLow), with_rows(kMiddle), with_rows(kHigh);
      ahead.step();
      with_lines(kLow), with_lines(kMiddle), with_rows(kMiddle);
    }
    store_block<0>(out, kOutBytes), store_block<1>(out + kUnitSide, kOutBytes);
    store_block<2>(out + kUnitSide * kWidth, kOutBytes),
        store_block<3>(out + kUnitSide * kWidth + kUnitSide, kOutBytes);
  }

  Word* const left_;
  const Index depth_;
};

}  // namespace
}  // namespace modcache::native
