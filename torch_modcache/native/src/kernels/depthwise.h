// A convolution in which each channel has a window of its own. The weights are [height, width, channel], in float32.
// There are at least as many channels as lanes.
#pragma once

#include "kernels/layer.h"

namespace modcache::native {
namespace {

constexpr int kPixels = 7;  // of one row, which are computed together

Index columns_read(const Layer& l) { return (rounded_up(l.out_width, kPixels) - 1) * l.across + l.window_width; }

// Adds one row of the pixels' windows to their sums, for one vector of channels.
template <int Width, int Across, class Number>
INLINE void add_row(Vector (&sums)[kPixels], const Number* const* columns, const float* weights, const Layer& l,
                    Index channel) {
  if constexpr (Width > 0) {  // then each input is read once, and not once for each window that it is in
    Vector taps[Width];
    UNROLLED for (int tap = 0; tap < Width; ++tap) taps[tap] = load(weights + tap * l.channels);
    UNROLLED for (int column = 0; column < (kPixels - 1) * Across + Width; ++column) {
      Vector x = load(columns[column] + channel);
      keep_in_register(x);  // or the compiler reads it again for each product
      UNROLLED for (int tap = 0; tap < Width; ++tap) {
        const int pixel = (column - tap) / Across;
        if (column >= tap && (column - tap) % Across == 0 && pixel < kPixels) sums[pixel] += x * taps[tap];
      }
    }
  } else {
    for (Index tap = 0; tap < l.window_width; ++tap) {
      const Vector weight = load(weights + tap * l.channels);
      UNROLLED for (int pixel = 0; pixel < kPixels; ++pixel) sums[pixel] +=
          load(columns[pixel * l.across + tap] + channel) * weight;
    }
  }
}

// `read` has the address of each input pixel under the windows of a whole line, row by row.
template <int Width, int Across, class Number>
void compute_pixels(const Layer& layer, const Number* const* read, Index first, Index count) {
  const Index channels = layer.channels, height = layer.window_height, width = layer.window_width,
              columns = columns_read(layer);
  const float *const weights = layer.weights.as<float>(), *const bias = layer.bias.as<float>();
  const bool only_clamps = Clamp::is(layer.activation) && !layer.residual.data && count == kPixels;
  const Clamp clamp(layer.activation);
  const Operand y = layer.y.from(first * channels);
  for (Index next = 0; next < channels; next += kLanes) {
    const Index channel = std::min(next, channels - kLanes);
    Vector sums[kPixels];
    UNROLLED for (int pixel = 0; pixel < kPixels; ++pixel) sums[pixel] = load(bias + channel);
    for (Index row = 0; row < height; ++row) {
      add_row<Width, Across>(sums, read + row * columns, weights + row * width * channels + channel, layer, channel);
    }
    if (only_clamps) {
      if (clamp.is_from_below) UNROLLED for (Vector& sum : sums) sum = Clamp::from_below(sum);
      if (clamp.is_from_above) UNROLLED for (Vector& sum : sums) sum = Clamp::from_above(sum);
      y.with_numbers([&](auto* to) __attribute__((always_inline)) {
        UNROLLED for (int pixel = 0; pixel < kPixels; ++pixel) store(to + pixel * channels + channel, sums[pixel]);
      });
      continue;
    }
    Vector done[kPixels];  // which a loop can index, unlike registers
    UNROLLED for (int pixel = 0; pixel < kPixels; ++pixel) done[pixel] = sums[pixel];
    layer.with_writer([&](auto write) __attribute__((always_inline)) {
      for (Index pixel = 0; pixel < count; ++pixel) write((first + pixel) * channels + channel, done[pixel], kLanes);
    });
  }
}

template <class Number>
auto computer_for(const Layer& l) {
  if (l.window_width == 3 && l.across <= 2)
    return l.across == 1 ? compute_pixels<3, 1, Number> : compute_pixels<3, 2, Number>;
  if (l.window_width == 5 && l.across <= 2)
    return l.across == 1 ? compute_pixels<5, 1, Number> : compute_pixels<5, 2, Number>;
  return l.window_width == 7 && l.across == 1 ? compute_pixels<7, 1, Number> : compute_pixels<0, 1, Number>;
}

template <class Number>
void convolve_depthwise(const Layer& l, const Number* x) {
  const Index threads = threads_for(l.pixels * l.channels * l.window_height * l.window_width),
              columns = columns_read(l);
  const Scratch<Number> padding(l.channels);
  const Scratch<const Number*> addresses(l.window_height * columns, threads);
  const Tasks tasks(l.batch * l.out_height, threads);
  std::memset(padding.part(), 0, l.channels * sizeof(Number));
  const auto compute = computer_for<Number>(l);
  tasks.run([&](Index line) {
    const Number **const read = addresses.part(this_thread()), *const zeros = padding.part();
    const Index image = line / l.out_height, top = line % l.out_height * l.down - l.top;
    const Index left = std::min(l.left, columns), channels = l.channels;
    for (Index n = 0, row = top; n < l.window_height; ++n, ++row) {
      const Index width = row >= 0 && row < l.height ? std::min(l.width, columns - left) : 0;
      const Number** const inside = std::fill_n(read + n * columns, left, zeros);
      const Index before = (image * l.height + row) * l.width * channels;
      for (Index column = 0; column < width; ++column) inside[column] = x + before + column * channels;
      std::fill_n(inside + width, columns - left - width, zeros);
    }
    for (Index start = 0; start < l.out_width; start += kPixels)
      compute(l, read + start * l.across, line * l.out_width + start, std::min<Index>(kPixels, l.out_width - start));
  });
}

}  // namespace
}  // namespace modcache::native
