// The two factors of a float32 product, as lines of neighbouring numbers. The *depth* is what the product sums over.
#pragma once

#include "kernels/layer.h"
#include "kernels/tiles.h"

namespace modcache::native {
namespace {

struct Span {
  Index start, count;

  Index stop() const { return start + count; }
  Span part(Index offset, Index most) const { return {start + offset, std::min(most, count - offset)}; }
};

// One of so many nearly equal parts, which are whole steps.
Span part_of(Span whole, Index number, Index parts, Index step) {
  const Index steps = pieces(whole.count, step), start = steps * number / parts * step;
  return whole.part(start, steps * (number + 1) / parts * step - start);
}

constexpr Index kLongestStretch = 1024;
alignas(64) constexpr float kZeros[kLongestStretch] = {};

class Factor {
 public:
  // The address of a stretch of each line. One that is not in one piece is put together in a part of `spare`.
  virtual void find(Index matrix, Span lines, Span stretch, const float** found, float* spare) const = 0;

  const bool has_lines_along_depth;

 protected:
  explicit Factor(bool along_depth) : has_lines_along_depth(along_depth) {}
  ~Factor() = default;
};

struct Block {
  const Factor& factor;
  Index matrix;
  Span outer, depth;  // `outer` has the left factor's rows, or the right one's columns

  Span lines() const { return factor.has_lines_along_depth ? outer : depth; }
  Span stretch() const { return factor.has_lines_along_depth ? depth : outer; }

  // Of kLanes lines. Those beyond the block are zeros.
  void find(Index first_line, const float** found, float* spare) const {
    const Span some = lines().part(first_line, kLanes);
    factor.find(matrix, some, stretch(), found, spare);
    std::fill(found + std::max<Index>(some.count, 0), found + kLanes, kZeros);
  }
};

class Matrices final : public Factor {
 public:
  // One of the last two strides is 1.
  Matrices(const float* numbers, Index matrix_stride, Index outer_stride, Index depth_stride)
      : Factor(depth_stride == 1),
        line_stride(depth_stride == 1 ? outer_stride : depth_stride),
        numbers_(numbers),
        matrix_stride_(matrix_stride) {}

  void find(Index matrix, Span lines, Span stretch, const float** found, float*) const override {
    for (Index n = 0; n < lines.count; ++n) found[n] = address(matrix, lines.start + n, stretch.start);
  }

  const float* start_of(const Block& block) const {
    return address(block.matrix, block.lines().start, block.stretch().start);
  }

  void fetch_later(Prefetches& ahead, const Block& block, Index first_line, Index count) const {
    const Span some = block.lines().part(first_line, count);
    if (some.count > 0)
      ahead.add(address(block.matrix, some.start, block.stretch().start), some.count,
                block.stretch().count * sizeof(float), line_stride * sizeof(float));
  }

  const Index line_stride;

 private:
  const float* address(Index matrix, Index line, Index at) const {
    return numbers_ + matrix * matrix_stride_ + line * line_stride + at;
  }

  const float* numbers_;
  Index matrix_stride_;
};

// Each line is the window of one pixel of a convolution's result, tap after tap. The depth goes along the pixels.
class Windows final : public Factor {
 public:
  Windows(const View& x, const Window& window, const View& result)
      : Factor(false), x_(x), window_(window), out_height_(result.sizes[1]), out_width_(result.sizes[2]) {}

  void find(Index, Span lines, Span stretch, const float** found, float* spare) const override {
    const Window& w = window_;
    const Index height = x_.sizes[1], width = x_.sizes[2], channels = x_.sizes[3];
    const Index first_tap = stretch.start / channels, first_channel = stretch.start % channels;
    const Index first_row = first_tap / w.window_width, first_column = first_tap % w.window_width;
    Pixel pixel(lines.start, out_height_, out_width_);
    for (Index n = 0; n < lines.count; ++n, pixel.advance(), spare += stretch.count) {
      const Index top = pixel.row * w.down - w.top, left = pixel.column * w.across - w.left;
      const bool has_whole_rows = w.column_spacing == 1 && left >= 0 && left + w.window_width <= width;
      found[n] = spare;
      for (Index done = 0, down = first_row, across = first_column, channel = first_channel; done < stretch.count;) {
        const Index row = top + down * w.row_spacing, column = left + across * w.column_spacing;
        const Index taps = has_whole_rows ? w.window_width - across : 1;
        const Index count = std::min(taps * channels - channel, stretch.count - done);
        const bool is_inside = row >= 0 && row < height && column >= 0 && column < width;
        const float* const from =
            is_inside ? x_.as<float>() + ((pixel.image * height + row) * width + column) * channels + channel : kZeros;
        count == stretch.count ? void(found[n] = from) : convert(from, spare + done, count);
        done += count, channel = 0;
        if ((across += taps) == w.window_width) across = 0, ++down;
      }
    }
  }

 private:
  const View& x_;
  const Window& window_;
  Index out_height_, out_width_;
};

// kLanes numbers from each of kLanes lines, of which only `count` exist.
INLINE void load_square(const float* const* lines, Index at, Index count, Vector (&square)[kLanes]) {
  if (count >= kLanes) {
    UNROLLED for (int line = 0; line < kLanes; ++line) square[line] = load(lines[line] + at);
    return;
  }
  Vector partial[kLanes] = {};
  for (int line = 0; line < kLanes && count > 0; ++line) partial[line] = load(lines[line] + at, count);
  UNROLLED for (int line = 0; line < kLanes; ++line) square[line] = partial[line];
}

}  // namespace
}  // namespace modcache::native
