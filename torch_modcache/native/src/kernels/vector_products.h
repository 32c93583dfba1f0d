// The blocks of a float32 product on vectors: the left one as rows, and the right one as panels.
#pragma once

#include "kernels/factors.h"

namespace modcache::native {
namespace {

// `place` takes a line and a position in it. The next position goes `stride` further on.
template <class Place>
INLINE void copy_turned(const Block& block, float* spare, const Place& place, Index stride) {
  const Index length = block.stretch().count;
  for (Index first = 0; first < block.lines().count; first += kLanes) {
    const float* lines[kLanes];
    block.find(first, lines, spare);
    for (Index at = 0; at < length; at += kLanes) {
      Vector square[kLanes];
      load_square(lines, at, length - at, square);
      transpose(square);
      float* const to = place(first, at);
      UNROLLED for (int n = 0; n < kLanes; ++n) store(to + n * stride, square[n]);
    }
  }
}

class VectorProducts {
 public:
  using ThreadSetup = OnVectors::ThreadSetup;
  static constexpr Index kHeight = kRows, kBand = 8 * kRows, kDepthStep = kLanes;
  static constexpr Index kDeepest = kLanes == 16 ? 384 : 256, kNumbersInRightBlock = kDeepest * kDeepest;
  static constexpr float kScale = 1;

  static Index words_for(Index outer, Index depth) { return outer * row_stride(depth); }

  __attribute__((noinline)) static void pack_right(const Block& block, float* panels, float* spare) {
    const Index depth = rounded_up(block.depth.count, kLanes), columns = block.outer.count;
    const auto place = [=](Index column, Index k) {
      return panels + (column / kWidth * depth + k) * kWidth + column % kWidth;
    };
    if (block.factor.has_lines_along_depth) return copy_turned(block, spare, place, kWidth);
    for (Index first = 0; first < block.depth.count; first += kLanes) {
      const float* lines[kLanes];
      block.find(first, lines, spare);
      for (Index at = 0; at < columns; at += kLanes) {
        float* const to = place(at, first);
        Vector square[kLanes];
        load_square(lines, at, columns - at, square);
        UNROLLED for (int n = 0; n < kLanes; ++n) store(to + n * kWidth, square[n]);
      }
    }
  }

  // With a band of the left factor.
  VectorProducts(const Matrices& left, const Block& band, float* memory, float* spare)
      : first_row_(left.start_of(band)), stride_(left.line_stride), depth_(band.depth.count) {
    if (left.has_lines_along_depth) return;
    const Index stride = row_stride(depth_);
    copy_turned(
        band, spare, [=](Index k, Index row) { return memory + row * stride + k; }, stride);
    first_row_ = memory, stride_ = stride;
  }

  static Index steps_in_tile(Index) { return 1; }

  // Up to kHeight rows of the band, times up to kWidth columns of the right block.
  INLINE void multiply(Span rows, const float* right, Span columns, float* sums, Prefetches& ahead) const {
    Tile tile{{}, right + columns.start * rounded_up(depth_, kLanes), depth_};
    for (Index r = 0; r < kRows; ++r) tile.rows[r] = first_row_ + (rows.start + std::min(r, rows.count - 1)) * stride_;
    ahead.step();
    multiply_columns<Float32>(tile, columns.count, sums);
  }

 private:
  static Index row_stride(Index depth) { return (pieces(depth, 16) | 1) * 16; }  // an odd number of cache lines

  const float* first_row_;
  Index stride_, depth_;
};

}  // namespace
}  // namespace modcache::native
