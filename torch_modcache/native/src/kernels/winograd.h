// A 3 x 3 convolution in float32 by Winograd's method, which makes 4 x 4 outputs of 36 products in place of 144.
//
// `extra` has the transformed weights, as [panel, 36, channel, width]. The channels are a multiple of the lanes.
// After them comes a number, which is not zero if the weights need the direct way.
//
// The transforms mix a whole square, so each output is rounded at the size of the square's largest. An output that is
// much smaller, such as the zero over a hole in a mask, is therefore computed again the direct way.
#pragma once

#include "kernels/convolution.h"

namespace modcache::native {
namespace {

constexpr Index kSide = 6, kOutSide = 4, kPoints = kSide * kSide, kMostSquares = 8 * kRows;
constexpr Index kOutputs = kOutSide * kOutSide, kTaps = 9;
// Rounding is up to 7e-6 of the largest output, and so stays under about 1e-4 of the smallest that is kept.
constexpr float kMostTimesSmaller = 16;

// Both interpolate at 0, 1, -1, 2, -2 and infinity, as the weights' transform in packing.h does.
INLINE void transform_input(Vector* d, Index stride) {
  const Vector d0 = d[0], d1 = d[stride], d2 = d[2 * stride], d3 = d[3 * stride], d4 = d[4 * stride],
               d5 = d[5 * stride];
  const Vector even_at_1 = d4 - 4.f * d2, odd_at_1 = d3 - 4.f * d1, even_at_2 = d4 - d2, odd_at_2 = d3 - d1;
  d[0] = 4.f * d0 - 5.f * d2 + d4;
  d[stride] = even_at_1 + odd_at_1, d[2 * stride] = even_at_1 - odd_at_1;
  d[3 * stride] = even_at_2 + 2.f * odd_at_2, d[4 * stride] = even_at_2 - 2.f * odd_at_2;
  d[5 * stride] = 4.f * d1 - 5.f * d3 + d5;
}

INLINE void transform_output(Vector* m, Index stride) {
  const Vector even_at_1 = m[stride] + m[2 * stride], odd_at_1 = m[stride] - m[2 * stride];
  const Vector even_at_2 = m[3 * stride] + m[4 * stride], odd_at_2 = m[3 * stride] - m[4 * stride];
  m[0] += even_at_1 + even_at_2;
  m[stride] = odd_at_1 + 2.f * odd_at_2;
  m[2 * stride] = even_at_1 + 4.f * even_at_2;
  m[3 * stride] = odd_at_1 + 8.f * odd_at_2 + m[5 * stride];
}

class Winograd {
 public:
  explicit Winograd(const Layer& layer) : l_(layer) {}

  void run() const {
    std::fill_n(zeros_.part(), l_.channels, 0.f);
    const Index blocks = pieces(squares_, most_), panels = pieces(l_.features, kWidth);
    const Tasks tasks(blocks * panels, threads_);
    in_parallel(threads_, [&] {
      Index known = -1;
      tasks.share_out([&](Index task) {
        const Index block = task / panels, start = squares_ * block / blocks,
                    count = squares_ * (block + 1) / blocks - start;
        for (Index n = 0; block != known && n < count; ++n) read_square(square(start + n), n);
        known = block;
        multiply_points(task % panels, count);
        for (Index n = 0; n < count; ++n) write_square(square(start + n), n, task % panels * kWidth);
      });
    });
  }

 private:
  struct Square {
    Index image, row, column;  // of its first output
  };

  Square square(Index number) const {
    return {number / squares_across_ / squares_down_, number / squares_across_ % squares_down_ * kOutSide,
            number % squares_across_ * kOutSide};
  }

  // Counted from the square's first input. It is null in the padding.
  const float* pixel(const Square& at, Index down, Index across) const {
    const Index row = at.row - l_.top + down, column = at.column - l_.left + across;
    const bool is_inside = row >= 0 && row < l_.height && column >= 0 && column < l_.width;
    return is_inside ? l_.x.as<float>() + ((at.image * l_.height + row) * l_.width + column) * l_.channels : nullptr;
  }

  Index place_in_result(const Square& at, Index down, Index across) const {
    return ((at.image * l_.out_height + at.row + down) * l_.out_width + at.column + across) * l_.features;
  }

  void read_square(const Square& at, Index place) const {
    const float* pixels[kPoints];
    for (Index n = 0; n < kPoints; ++n) pixels[n] = pixel(at, n / kSide, n % kSide);
    float* const to = inputs_.part(this_thread()) + place * row_stride_;
    const Index channels = l_.channels, stride = input_stride_;
    for (Index channel = 0; channel < channels; channel += kLanes) {
      Vector d[kPoints];
      for (Index row = 0; row < kPoints; row += kSide) {
        UNROLLED for (Index n = row; n < row + kSide; ++n) d[n] = pixels[n] ? load(pixels[n] + channel) : Vector{};
        transform_input(d + row, 1);
      }
      for (Index column = 0; column < kSide; ++column) {
        transform_input(d + column, kSide);
        UNROLLED for (Index n = 0; n < kSide; ++n)
            store(to + (n * kSide + column) * stride + channel, d[n * kSide + column]);
      }
    }
  }

  void multiply_points(Index panel, Index count) const {
    const Index columns = std::min<Index>(kWidth, l_.features - panel * kWidth), tiles = pieces(count, kRows);
    for (Index point = 0; point < kPoints; ++point) {
      const float* const weights = l_.extra.as<float>() + (panel * kPoints + point) * l_.channels * kWidth;
      const float* const rows = inputs_.part(this_thread()) + point * input_stride_;
      Tile tile{{}, weights, l_.channels};
      tile.ahead_words = pieces(kWidth, tiles);
      for (Index n = 0; n < tiles; ++n) {
        for (Index r = 0; r < kRows; ++r) tile.rows[r] = rows + std::min(n * kRows + r, count - 1) * row_stride_;
        tile.ahead = weights + l_.channels * (kWidth + n * tile.ahead_words);
        float* const out = products_.part(this_thread()) + n * kRows * kProductStride + point * kWidth;
        multiply_columns<Float32>(tile, columns, out, kProductStride);
      }
    }
  }

  void write_square(const Square& at, Index place, Index feature) const {
    const Layer& l = l_;
    const Index features = l.features, line = l.out_width * features;
    const Index rows = std::min(kOutSide, l.out_height - at.row), columns = std::min(kOutSide, l.out_width - at.column);
    const Index first = place_in_result(at, 0, 0);
    const float* const from = products_.part(this_thread()) + place * kProductStride;
    Vector sizes[kOutputs] = {};
    for (Index f = feature; f < std::min(feature + kWidth, l.features); f += kLanes) {
      Vector m[kPoints];
      for (Index row = 0; row < kPoints; row += kSide) {
        UNROLLED for (Index n = row; n < row + kSide; ++n) m[n] = load(from + n * kWidth + f - feature);
        transform_output(m + row, 1);
      }
      for (Index column = 0; column < kOutSide; ++column) transform_output(m + column, kSide);
      UNROLLED for (Index n = 0; n < kOutputs; ++n) sizes[n] += size_of(m[n / kOutSide * kSide + n % kOutSide]);
      const Vector bias = load(l.bias.as<float>() + f);
      l.with_writer([&](auto write) __attribute__((always_inline)) {
        for (Index row = 0; row < rows; ++row) {
          for (Index column = 0; column < columns; ++column)
            write(first + row * line + column * features + f, m[row * kSide + column] + bias, features - f);
        }
      });
    }
    float totals[kOutputs], largest = 0, spoilt = 0;  // NaN if a result is not finite, which spreads over the square
    UNROLLED for (Index n = 0; n < kOutputs; ++n) {
      totals[n] = sum_of(sizes[n]);
      largest = std::max(largest, totals[n]), spoilt += totals[n] * 0.f;
    }
    Index doubtful[kOutputs], count = 0;
    for (Index n = 0; n < kOutputs; ++n) {
      const bool is_sound = totals[n] * kMostTimesSmaller >= largest + spoilt;
      if (!is_sound && n / kOutSide < rows && n % kOutSide < columns) doubtful[count++] = n;
    }
    for (Index n = 0; n < count; n += kRows)
      write_directly(at, doubtful + n, std::min<Index>(kRows, count - n), feature);
  }

  // `outputs` has up to kRows positions in the square.
  __attribute__((noinline)) void write_directly(const Square& at, const Index* outputs, Index count,
                                                Index feature) const {
    const Layer& l = l_;
    const Index columns = std::min<Index>(kWidth, l.features - feature);
    float sums[kRows * kWidth] = {}, of_tap[kRows * kWidth] = {};
    for (Index tap = 0; tap < kTaps; ++tap) {
      Tile tile{{}, l.weights.as<float>() + (feature * kTaps + tap * kWidth) * l.channels, l.channels};
      for (Index r = 0; r < kRows; ++r) {
        const Index output = outputs[std::min(r, count - 1)];
        const float* const read = pixel(at, output / kOutSide + tap / 3, output % kOutSide + tap % 3);
        tile.rows[r] = read ? read : zeros_.part();
      }
      multiply_columns<Float32>(tile, columns, of_tap);
      for (Index n = 0; n < count * kWidth; n += kLanes) store(sums + n, load(sums + n) + load(of_tap + n));
    }
    l.with_writer([&](auto write) __attribute__((always_inline)) {
      for (Index r = 0; r < count; ++r) {
        const Index first = place_in_result(at, outputs[r] / kOutSide, outputs[r] % kOutSide) + feature;
        for (Index f = 0; f < columns; f += kLanes)
          write(first + f, load(sums + r * kWidth + f) + load(l.bias.as<float>() + feature + f), columns - f);
      }
    });
  }

  // Each stride is an odd number of cache lines, so that what is read together does not compete for one cache set.
  static constexpr Index kProductStride = kPoints * kWidth + 16;
  const Layer& l_;
  const Index squares_down_ = pieces(l_.out_height, kOutSide), squares_across_ = pieces(l_.out_width, kOutSide);
  const Index squares_ = l_.batch * squares_down_ * squares_across_;
  const Index threads_ = threads_for(l_.pixels * l_.channels * l_.features);
  // Large weights come from memory for each block, so blocks are larger there.
  const Index most_ = l_.channels * l_.features > 128 * 128 ? kMostSquares : kMostSquares / 2;
  const Index row_stride_ = (pieces(l_.channels, 16) | 1) * 16, input_stride_ = most_ * row_stride_ + 16;
  const Scratch<float> inputs_{kPoints * input_stride_, threads_}, products_{most_ * kProductStride, threads_};
  const Scratch<float> zeros_{l_.channels};
};

}  // namespace
}  // namespace modcache::native
