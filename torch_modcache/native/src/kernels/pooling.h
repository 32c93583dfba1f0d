// The largest value in each window of an image whose channels are last.
#pragma once

#include "kernels/operands.h"

namespace modcache::native {
namespace {

template <class Number>
void pool_line(const View& x, const Window& window, Index image, Index out_row, Index out_width, Number* to) {
  const Index height = x.sizes[1], width = x.sizes[2], channels = x.sizes[3], top = out_row * window.down - window.top;
  const Index first_row = std::max<Index>(top, 0), stop_row = std::min(top + window.window_height, height);
  for (Index left = -window.left, n = 0; n < out_width; ++n, left += window.across, to += channels) {
    const Index first_column = std::max<Index>(left, 0), stop_column = std::min(left + window.window_width, width);
    for (Index channel = 0; channel < channels; channel += kLanes) {
      Vector largest = all_of(-kInfinity);
      for (Index row = first_row; row < stop_row; ++row) {
        const Number* const line = x.as<Number>() + (image * height + row) * width * channels + channel;
        for (Index column = first_column; column < stop_column; ++column)
          largest = larger_or_nan(largest, load(line + column * channels, channels - channel));
      }
      store(to + channel, largest, channels - channel);
    }
  }
}

void max_pool(const View& x, const Window& window, const View& y) {
  const Index lines = y.sizes[0] * y.sizes[1], work = y.count() * window.window_height * window.window_width;
  parallel_for(threads_for(work), lines, [&](Index line) {
    Operand(&y).with_numbers([&](auto* to) {
      pool_line(x, window, line / y.sizes[1], line % y.sizes[1], y.sizes[2], to + line * y.sizes[2] * y.sizes[3]);
    });
  });
}

}  // namespace
}  // namespace modcache::native
