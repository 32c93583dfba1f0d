// Rearranges weights into panels. Their layout is this variant's own, so it is never stored.
#pragma once

#include "kernels/operands.h"
#include "kernels/tiles.h"

namespace modcache::native {
namespace {

// What is beyond the rows and columns becomes zero.
INLINE void load_transposed(const float* from, Index row_bytes, Index rows, Index columns, Vector (&block)[kLanes]) {
  const auto start_of = [&](Index row) {
    return reinterpret_cast<const float*>(reinterpret_cast<const char*>(from) + row * row_bytes);
  };
  if (rows >= kLanes && columns >= kLanes) {
    UNROLLED for (int row = 0; row < kLanes; ++row) block[row] = load(start_of(row));
  } else {
    Vector partial[kLanes] = {};
    for (Index row = 0; row < std::min<Index>(rows, kLanes); ++row) partial[row] = load(start_of(row), columns);
    UNROLLED for (int row = 0; row < kLanes; ++row) block[row] = partial[row];
  }
  transpose(block);
}

void transpose_words(const void* source, Index from_stride, void* target, Index to_stride, Index rows, Index columns) {
  const float* const from = static_cast<const float*>(source);
  float* const to = static_cast<float*>(target);
  for (Index column = 0; column < columns; column += kLanes) {
    for (Index row = 0; row < rows; row += kLanes) {
      Vector block[kLanes];
      load_transposed(from + row * from_stride + column, from_stride * sizeof(Word), rows - row, columns - column,
                      block);
      for (Index n = 0; n < std::min<Index>(kLanes, columns - column); ++n)
        store(to + (column + n) * to_stride + row, block[n], rows - row);
    }
  }
}

// One vector's worth of features. Their words may be pairs or bytes, which only a factor would spoil.
void pack_features(const View& weights, const float* factors, Index first, float* to) {
  const Index count = weights.sizes[0] - first, taps = weights.sizes[1], words = weights.sizes[2];
  const Index lines = taps * words;
  const float* const from = weights.as<float>() + (count > 0 ? first * weights.strides[0] : 0);
  const Vector factor = factors ? load(factors + first) : Vector{};
  const auto put = [&](Index line, Vector x) { store(to + line * kWidth, factors ? x * factor : x); };
  if (count <= 0) {
    for (Index line = 0; line < lines; ++line) store(to + line * kWidth, Vector{});
  } else {
    const Index interleaved = taps > 1 && weights.strides[1] == 1 ? taps : 1;
    for (Index start = 0, tap = 0, word = 0; start < lines; start += kLanes) {
      // The next features' rows are too short for the processor to see them coming.
      for (Index row = kLanes; row < std::min<Index>(2 * kLanes, count); ++row)
        __builtin_prefetch(from + row * weights.strides[0] + start, 0, 2);
      Vector block[kLanes];
      load_transposed(from + start, weights.strides[0] * sizeof(Word), count, lines - start, block);
      for (Index n = 0; n < std::min<Index>(kLanes, lines - start); ++n) {
        put(tap * words + word, block[n]);
        if (++tap == interleaved) tap = 0, ++word;
      }
    }
  }
}

// One line of every panel, where the features lie side by side already.
void pack_line(const View& weights, const float* factors, Index line, const View& panels) {
  const Index features = weights.sizes[0], words = weights.sizes[2];
  const float* const from = weights.as<float>() + line / words * weights.strides[1] + line % words * weights.strides[2];
  for (Index first = 0; first < panels.sizes[0]; first += kLanes) {
    const Vector x = first < features ? load(from + first, features - first) : Vector{};
    float* const to = panels.as<float>() + (first / kWidth * panels.sizes[1] + line) * kWidth + first % kWidth;
    store(to, factors ? x * load(factors + first) : x);
  }
}

// Of int4's scales.
void pack_halves(const View& weights, Index first, std::uint16_t* to) {
  for (Index line = 0; line < weights.sizes[1] * weights.sizes[2]; ++line) {
    const Index at = line / weights.sizes[2] * weights.strides[1] + line % weights.sizes[2] * weights.strides[2];
    for (Index feature = first; feature < first + kLanes; ++feature) {
      const bool exists = feature < weights.sizes[0];
      to[line * kWidth + feature - first] = exists ? weights.as<std::uint16_t>()[at + feature * weights.strides[0]] : 0;
    }
  }
}

// To [panel, line, feature in the panel].
void make_panels(const View& weights, const float* factors, const View& panels) {
  const Index threads = threads_for(panels.count() * 2);
  if (weights.strides[0] == 1 && bytes_of(weights.dtype) == 4)
    return parallel_for(threads, panels.sizes[1], [&](Index line) { pack_line(weights, factors, line, panels); });
  parallel_for(threads, panels.sizes[0] / kLanes, [&](Index task) {
    const Index first = task * kLanes, start = first / kWidth * kWidth * panels.sizes[1] + first % kWidth;
    bytes_of(weights.dtype) == 4 ? pack_features(weights, factors, first, panels.as<float>() + start)
                                 : pack_halves(weights, first, panels.as<std::uint16_t>() + start);
  });
}

// Interpolates at 0, 1, -1, 2, -2 and infinity.
INLINE void transform_weights(Vector* g, Index stride) {
  const Vector first = g[0], middle = g[stride], last = g[2 * stride];
  const Vector even_at_1 = first + last, even_at_2 = first + 4.f * last;
  g[0] = first * 0.25f;
  g[stride] = (even_at_1 + middle) * (-1.f / 6), g[2 * stride] = (even_at_1 - middle) * (-1.f / 6);
  g[3 * stride] = (even_at_2 + 2.f * middle) * (1.f / 24), g[4 * stride] = (even_at_2 - 2.f * middle) * (1.f / 24);
  g[5 * stride] = last;
}

// Returns whether many of some feature's weights are zeros or round numbers, as no learned ones are. Such a filter
// counts exactly, or must not see some of its window, and Winograd's rounding would undo either.
bool transform_features(const float* from, Index channels, float* to) {
  constexpr float kRounder = 0x1.8p23f;
  Integers round_ones = {}, any_set = {};
  for (Index channel = 0; channel < channels; ++channel) {
    Vector points[kWinogradPoints];
    UNROLLED for (int tap = 0; tap < 9; ++tap) {
      const Vector weight = points[tap / 3 * 6 + tap % 3] = load(from + (tap * channels + channel) * kWidth);
      const Vector steps = weight * 16.f;
      round_ones -= steps + kRounder - kRounder == steps, any_set |= weight != 0;
    }
    UNROLLED for (int column = 0; column < 3; ++column) transform_weights(points + column, 6);
    UNROLLED for (int row = 0; row < 6; ++row) transform_weights(points + row * 6, 1);
    UNROLLED for (int point = 0; point < kWinogradPoints; ++point)
        store(to + (point * channels + channel) * kWidth, points[point]);
  }
  return sum_of(to_floats((to_floats(round_ones) > 9.f / 4 * channels) & any_set)) != 0;
}

// From [panel, 3, 3, channel, feature] to [panel, 6, 6, channel, feature].
void make_winograd_panels(const View& panels, const View& transformed) {
  const Index channels = panels.sizes[1] / 9;
  bool has_designed_filter = false;
  parallel_for(threads_for(transformed.count()), panels.sizes[0] / kLanes, [&](Index task) {
    const Index panel = task * kLanes / kWidth * kWidth * channels, column = task * kLanes % kWidth;
    if (transform_features(panels.as<float>() + panel * 9 + column, channels,
                           transformed.as<float>() + panel * kWinogradPoints + column))
      __atomic_store_n(&has_designed_filter, true, __ATOMIC_RELAXED);
  });
  std::fill_n(transformed.as<float>() + transformed.count() - kWinogradTrailer, kWinogradTrailer, has_designed_filter);
}

}  // namespace
}  // namespace modcache::native
