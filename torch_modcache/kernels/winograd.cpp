// A 3 x 3 convolution in float32 by Winograd's method, which makes 4 x 4 outputs of 36 products in place of 144.
//
// `extra` has the transformed weights, as [panel, 36, channel, width]. The channels are a multiple of the lanes.
#include "convolution.h"

namespace {

constexpr Index kSide = 6, kOutSide = 4, kPoints = kSide * kSide, kMostSquares = 8 * kRows;

// Both interpolate at 0, 1, -1, 2, -2 and infinity, as the weights' transform in layers.py does.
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

  // False also if a result is not finite, since the transforms spread that over a whole square.
  bool run() const {
    if (!(inputs_ && products_)) return false;
    const Index blocks = pieces(squares_, most_), panels = pieces(l_.features, kWidth);
    const Tasks tasks(blocks * panels, threads_);
    if (!tasks) return false;
    float spoilt = 0;
#pragma omp parallel num_threads(threads_) reduction(+ : spoilt)
    {
      Index known = -1;
      tasks.share_out([&](Index task) {
        const Index block = task / panels, start = squares_ * block / blocks,
                    count = squares_ * (block + 1) / blocks - start;
        for (Index n = 0; block != known && n < count; ++n) read_square(square(start + n), n);
        known = block;
        multiply_points(task % panels, count);
        for (Index n = 0; n < count; ++n) spoilt += write_square(square(start + n), n, task % panels * kWidth);
      });
    }
    return spoilt == 0;
  }

 private:
  struct Square {
    Index image, row, column;  // of its first output
  };

  Square square(Index number) const {
    return {number / squares_across_ / squares_down_, number / squares_across_ % squares_down_ * kOutSide,
            number % squares_across_ * kOutSide};
  }

  void read_square(const Square& at, Index place) const {
    const float* pixels[kPoints];
    for (Index n = 0; n < kPoints; ++n) {
      const Index row = at.row - l_.top + n / kSide, column = at.column - l_.left + n % kSide;
      const bool is_inside = row >= 0 && row < l_.height && column >= 0 && column < l_.width;
      pixels[n] =
          is_inside ? l_.x.as<float>() + ((at.image * l_.height + row) * l_.width + column) * l_.channels : nullptr;
    }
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

  // Returns zero, or NaN if a result is not finite.
  float write_square(const Square& at, Index place, Index feature) const {
    const Layer& l = l_;
    const Index features = l.features, line = l.out_width * features;
    const Index rows = std::min(kOutSide, l.out_height - at.row), columns = std::min(kOutSide, l.out_width - at.column);
    const Index first = ((at.image * l.out_height + at.row) * l.out_width + at.column) * l.features;
    const float* const from = products_.part(this_thread()) + place * kProductStride;
    Vector spoilt = {};
    for (Index f = feature; f < std::min(feature + kWidth, l.features); f += kLanes) {
      Vector m[kPoints];
      for (Index row = 0; row < kPoints; row += kSide) {
        UNROLLED for (Index n = row; n < row + kSide; ++n) m[n] = load(from + n * kWidth + f - feature);
        transform_output(m + row, 1);
      }
      for (Index column = 0; column < kOutSide; ++column) transform_output(m + column, kSide);
      const Vector bias = load(l.bias.as<float>() + f);
      l.with_writer([&](auto write) __attribute__((always_inline)) {
        for (Index row = 0; row < rows; ++row) {
          for (Index column = 0; column < columns; ++column) {
            spoilt += m[row * kSide + column] * 0.f;
            write(first + row * line + column * features + f, m[row * kSide + column] + bias, features - f);
          }
        }
      });
    }
    return sum_of(spoilt);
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
};

}  // namespace

extern "C" AOTITorchError KERNEL(LAYER_PARAMETERS) {
  return run_layer(LAYER_OF_PARAMETERS, gives_bf16, result, [](const Layer& layer) {
    return (!layer.x.is_bf16 && Winograd(layer).run()) || Convolution<Panels<Float32>>(layer).run();
  });
}
