// Weights with fewer bits than the product has. They are widened as they are used, and the input stays a float.
#pragma once

#include "kernels/convolution.h"

namespace modcache::native {
namespace {

// With 16 bits they are bfloat16. With 8, `extra` has a scale for each feature.
template <int Bits>
struct NarrowPanels {
  using Format = FastestFloat;
  static constexpr bool kHasScales = Bits == 8, kIsExpanded = true;
  static constexpr int kInWord = 32 / Bits;

  static Index run_words(const Layer& layer) { return layer.stored_words * kInWord / kPerWord<Format>; }
  static Index lines(const Layer& layer) { return layer.window_height * layer.stored_words; }

  static INLINE Vector number(Words words, int position) {
    if constexpr (Bits == 16) return (Vector)(position ? words & 0xffff0000 : words << 16);
    return to_floats((Integers)(words << (32 - Bits * (position + 1))) >> (32 - Bits));
  }

  static const void* panel(const Layer& layer, Index panel, Word* expanded) {
    const Index count = lines(layer);
    const Word* from = layer.weights.as<Word>() + panel * count * kWidth;
    for (Index line = 0; line < count; ++line, from += kWidth) {
      Word* const to = expanded + line * (kInWord / kPerWord<Format>)*kWidth;
      for (Index column = 0; column < kWidth; column += kLanes) {
        __builtin_prefetch(from + 32 * kWidth + column, 0, 2);
        const Words words = words_at(from + column);
        UNROLLED for (int n = 0; n < kInWord; n += kPerWord<Format>) {
          Vector made = number(words, n);
          if constexpr (kPerWord<Format> == 2)
            made = (Vector)(widened(to_bf16(made)) | widened(to_bf16(number(words, n + 1))) << 16);
          store(reinterpret_cast<float*>(to + n / kPerWord<Format> * kWidth + column), made);
        }
      }
    }
    return expanded;
  }

  // For the few rows of decoding, the weights go straight from memory into the sums.
  static constexpr int kMostRows = 3;

  template <int Rows>
  static void multiply_panel(const Layer& layer, const float* x, Index panel, float* out) {
    const Index count = lines(layer);
    const Word* from = layer.weights.as<Word>() + panel * count * kWidth;
    Vector totals[Rows][kVectors] = {};
    for (Index line = 0; line < count; ++line, from += kWidth) {
      UNROLLED for (int word = 0; word < kWidth; word += 16) __builtin_prefetch(from + 1024 + word, 0, 2);
      UNROLLED for (int n = 0; n < kInWord; ++n) {
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          const Vector weight = number(words_at(from + v * kLanes), n);
          UNROLLED for (int r = 0; r < Rows; ++r) totals[r][v] += x[(r * count + line) * kInWord + n] * weight;
        }
      }
    }
    UNROLLED for (int r = 0; r < Rows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) store(out + r * kWidth + v * kLanes, totals[r][v]);
    }
  }

  static void multiply_few_rows(const Layer& l) {
    const Index depth = lines(l) * kInWord;
    const Scratch<float> x(l.pixels * depth);
    for (Index r = 0; r < l.pixels; ++r) {
      l.x.with_numbers([&](auto numbers) { convert(numbers + r * l.channels, x.part() + r * depth, l.channels); });
      stage_zeros(x.part() + r * depth + l.channels, depth - l.channels, {});
    }
    parallel_for(threads_for(depth * l.features), pieces(l.features, kWidth), [&](Index panel) {
      const Index feature = panel * kWidth;
      alignas(64) float sums[kMostRows * kWidth];
      with_constant<kMostRows>(l.pixels, [&](auto rows) { multiply_panel<rows>(l, x.part(), panel, sums); });
      l.with_writer([&](auto write) {
        for (Index f = feature; f < std::min(feature + kWidth, l.features); f += kLanes) {
          const Vector scale = kHasScales ? load(l.extra.as<float>() + f) : all_of(1),
                       bias = load(l.bias.as<float>() + f);
          for (Index r = 0; r < l.pixels; ++r)
            write(r * l.features + f, load(sums + r * kWidth + f - feature) * scale + bias, l.features - f);
        }
      });
    });
  }
};

template <int Bits>
void convolve_narrow(const Layer& layer) {
  if (layer.is_linear() && layer.pixels <= NarrowPanels<Bits>::kMostRows)
    return NarrowPanels<Bits>::multiply_few_rows(layer);
  Convolution<NarrowPanels<Bits>>(layer).run();
}

}  // namespace
}  // namespace modcache::native
