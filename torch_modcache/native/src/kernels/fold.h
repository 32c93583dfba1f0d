// The second half of a transposed convolution, or of the gradient of a convolution's input.
#pragma once

#include "kernels/operands.h"

namespace modcache::native {
namespace {

// One tap of one row or column of windows, which falls on a row or column of the result.
struct Overlap {
  Index window, tap;
};

// Returns how many there are. `place` counts the padding.
Index find_overlaps(Index place, Index taps, Index spacing, Index step, Index windows, Overlap* found) {
  Index count = 0;
  for (Index tap = 0; tap < taps && tap * spacing <= place; ++tap) {
    const Index start = place - tap * spacing;
    if (start % step == 0 && start / step < windows) found[count++] = {start / step, tap};
  }
  return count;
}

void fold(const View& x, const Window& w, const View& bias, const View& y) {
  const Index height = y.sizes[1], width = y.sizes[2], channels = y.sizes[3],
              threads = threads_for(x.count() + y.count());
  const Scratch<Overlap> rows(w.window_height, threads), columns(width * w.window_width);
  const Scratch<Index> column_counts(width);
  const Scratch<const float*> sources(w.window_height * w.window_width, threads);
  for (Index column = 0; column < width; ++column) {
    column_counts.part()[column] = find_overlaps(column + w.left, w.window_width, w.column_spacing, w.across,
                                                 x.sizes[2], columns.part() + column * w.window_width);
  }
  parallel_for(threads, y.sizes[0] * height, [&](Index line) {
    Overlap* const above = rows.part(this_thread());
    const float** const added = sources.part(this_thread());
    const Index row_count =
        find_overlaps(line % height + w.top, w.window_height, w.row_spacing, w.down, x.sizes[1], above);
    const float* const image = x.as<float>() + line / height * x.sizes[1] * x.sizes[2] * x.sizes[3];
    for (Index column = 0; column < width; ++column) {
      const Overlap* const beside = columns.part() + column * w.window_width;
      Index count = 0;
      for (Index r = 0; r < row_count; ++r) {
        for (Index c = 0; c < column_counts.part()[column]; ++c) {
          const Index pixel = above[r].window * x.sizes[2] + beside[c].window;
          added[count++] = image + pixel * x.sizes[3] + (above[r].tap * w.window_width + beside[c].tap) * channels;
        }
      }
      float* const to = y.as<float>() + (line * width + column) * channels;
      for (Index at = 0; at < channels; at += kLanes) {
        Vector sum = load(bias.as<float>() + at);
        for (Index n = 0; n < count; ++n) sum += load(added[n] + at, channels - at);
        store(to + at, sum, channels - at);
      }
    }
  });
}

}  // namespace
}  // namespace modcache::native
