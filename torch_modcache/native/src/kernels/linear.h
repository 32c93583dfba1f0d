// A linear layer on weights as they lie.
//
// A general matrix library copies the weights into its own layout on every call, which for a few dozen rows takes as
// long as the product. This reads each weight once, and fetches the next while it computes.
#pragma once

#include "kernels/operands.h"
#include "kernels/tiles.h"

namespace modcache::native {
namespace {

template <class Number>
struct Linear {
  const Number *x, *weight, *bias;
  Number* y;
  Index rows, depth, features;

  void finish(Index row, Index first, Vector sums, Index count) const {
    store(y + row * features + first, bias ? sums + load(bias + first, count) : sums, count);
  }
  Index threads() const { return threads_for(rows * depth * features); }
};

// For the few rows of decoding, where memory sets the pace.
constexpr int kMostDotRows = 4, kDotFeatures = kRegisters / 8;

template <int Rows, class Number>
INLINE void dot_products(const Linear<Number>& op, const float* x, Index first, float (&out)[Rows][kLanes],
                         Index place) {
  const Index depth = op.depth;
  const Number* weights[kDotFeatures];
  for (int f = 0; f < kDotFeatures; ++f) weights[f] = op.weight + std::min(first + f, op.features - 1) * depth;
  Vector sums[kDotFeatures][Rows] = {};
  const auto add = [&](Index k, Index count) __attribute__((always_inline)) {
    UNROLLED for (int f = 0; f < kDotFeatures; ++f) {
      __builtin_prefetch(weights[f] + 2 * kDotFeatures * depth + k, 0, 2);
      const Vector weight = load(weights[f] + k, count);
      UNROLLED for (int r = 0; r < Rows; ++r) sums[f][r] += weight * load(x + r * depth + k, count);
    }
  };
  Index k = 0;
  for (; k + kLanes <= depth; k += kLanes) add(k, kLanes);
  if (k < depth) add(k, depth - k);
  UNROLLED for (int f = 0; f < kDotFeatures; ++f) {
    UNROLLED for (int r = 0; r < Rows; ++r) out[r][place + f] = sum_of(sums[f][r]);
  }
}

template <int Rows, class Number>
void by_dot_products(const Linear<Number>& op) {
  const Scratch<float> x(Rows * op.depth);
  convert(op.x, x.part(), Rows * op.depth);
  Tasks(pieces(op.features, kLanes), op.threads()).run([&](Index task) {
    const Index first = task * kLanes;
    float sums[Rows][kLanes];
    for (Index f = 0; f < kLanes; f += kDotFeatures) dot_products<Rows>(op, x.part(), first + f, sums, f);
    for (Index r = 0; r < Rows; ++r) op.finish(r, first, load(sums[r]), op.features - first);
  });
}

// The input becomes the panels, since it is the smaller operand, and the weights are the rows.
template <class Format, class Number>
void by_panels_of_input(const Linear<Number>& op) {
  using Wide = typename Format::Number;
  constexpr bool kWidens = !std::is_same_v<Wide, Number>;
  constexpr Index kColumnsInBlock = 64, kFeatures = 8 * kRows, kStretch = kLanes * kPerWord<Format>;
  const Index depth = op.depth, words = depth / kPerWord<Format>, panels = pieces(op.rows, kWidth),
              threads = op.threads();
  const Scratch<Word> transposed(panels * words * kWidth);
  const Scratch<Wide> widened_weights(kWidens ? kRows * depth : 0, threads);
  const Index stretches = pieces(depth, kStretch), groups = pieces(op.features, kFeatures);
  in_parallel(threads, [&] {
    for_own_share(panels * stretches, [&](Index task) {
      const Index panel = task / stretches, start = task % stretches * kStretch;
      const Index count = std::min(kStretch, depth - start);
      Word* const lines = transposed.part() + (panel * words + start / kPerWord<Format>)*kWidth;
      for (Index column = 0; column < std::min<Index>(kWidth, rounded_up(op.rows - panel * kWidth, kLanes)); ++column) {
        const void* from = op.x + std::min(panel * kWidth + column, op.rows - 1) * depth + start;
        Wide wide[kStretch];
        if constexpr (kWidens) convert(static_cast<const Number*>(from), wide, count), from = wide;
        for (Index k = 0; k < count / kPerWord<Format>; ++k)
          lines[k * kWidth + column] = word_at(static_cast<const Word*>(from) + k);
      }
    });
    wait_for_team();
    for_own_share(pieces(op.rows, kColumnsInBlock) * groups, [&](Index task) {
      const Index block = task / groups * kColumnsInBlock, group = task % groups * kFeatures;
      const Index columns = std::min(kColumnsInBlock, op.rows - block),
                  features = std::min(kFeatures, op.features - group);
      alignas(64) float sums[kFeatures][kColumnsInBlock];
      for (Index first = 0; first < features; first += kRows) {
        const Number* const weights = op.weight + (group + first) * depth;
        const Index height = std::min<Index>(kRows, features - first);
        Tile tile{{}, nullptr, words};
        tile.ahead_words = pieces(kRows * sizeof(Number) / sizeof(Wide), pieces(columns, kWidth));
        if constexpr (kWidens) convert(weights, widened_weights.part(this_thread()), height * depth);
        const Wide* const rows = kWidens ? widened_weights.part(this_thread()) : reinterpret_cast<const Wide*>(weights);
        for (Index r = 0; r < kRows; ++r) tile.rows[r] = rows + std::min(r, height - 1) * depth;
        for (Index column = 0; column < columns; column += kWidth) {
          tile.panel = transposed.part() + (block + column) * words;
          tile.ahead =
              reinterpret_cast<const Word*>(weights + kRows * depth) + column / kWidth * tile.ahead_words * words;
          multiply_columns<Format>(tile, columns - column, &sums[first][column], kColumnsInBlock);
        }
      }
      for (Index column = 0; column < columns; ++column) {
        for (Index first = 0; first < features; first += kLanes) {
          Vector turned;
          UNROLLED for (int lane = 0; lane < kLanes; ++lane) turned[lane] = sums[first + lane][column];
          op.finish(block + column, group + first, turned, features - first);
        }
      }
    });
  });
}

template <class Number>
void multiply_as_they_lie(const Linear<Number>& op) {
  if (op.rows <= kMostDotRows)
    return with_constant<kMostDotRows>(op.rows, [&](auto rows) { by_dot_products<rows>(op); });
  if constexpr (std::is_same_v<FastestFloat::Number, Number>) {
    if (op.depth % kPerWord<FastestFloat> == 0) return by_panels_of_input<FastestFloat>(op);
  }
  by_panels_of_input<Float32>(op);
}

void linear(const View& x, const View& weight, const View* bias, const View& y) {
  with_float_type(x.dtype, [&](auto* type) {
    using Number = std::remove_pointer_t<decltype(type)>;
    multiply_as_they_lie(Linear<Number>{x.as<Number>(), weight.as<Number>(), bias ? bias->as<Number>() : nullptr,
                                        y.as<Number>(), x.sizes[0], x.sizes[1], weight.sizes[0]});
  });
}

}  // namespace
}  // namespace modcache::native
