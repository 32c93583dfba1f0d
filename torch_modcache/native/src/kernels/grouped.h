// A convolution in groups, in float32. The weights are [height, width, channel in the group, feature].
#pragma once

#include "kernels/layer.h"

namespace modcache::native {
namespace {

class GroupedConvolution {
 public:
  explicit GroupedConvolution(const Layer& layer) : l_(layer) {}

  void run() const {
    std::fill_n(zeros_.part(), l_.channels, 0.f);
    const Tasks tasks(pieces(l_.pixels, kPixelsAtOnce), threads_);
    tasks.run([&](Index task) {
      const Index first = task * kPixelsAtOnce, count = std::min<Index>(kPixelsAtOnce, l_.pixels - first);
      const float** const read = addresses_.part(this_thread());
      find_taps(first, count, read);
      // Small groups share a vector, in which each lane looks up the channels of its own.
      const bool shares_vectors = features_ < kLanes && kLanes % features_ == 0 && channels_ <= features_;
      const Index step = shares_vectors ? kLanes : features_;
      for (Index start = 0; start < l_.features; start += step) {
        const Index stop = std::min(start + step, l_.features), channel = start / features_ * channels_;
        for (Index feature = start; feature < stop; feature += kLanes) {
          const Index lanes = std::min<Index>(kLanes, stop - feature);
          Vector sums[kPixelsAtOnce];
          shares_vectors ? multiply<true>(read, channel, feature, lanes, sums)
                         : multiply<false>(read, channel, feature, lanes, sums);
          const Vector bias = load(l_.bias.as<float>() + feature, lanes);
          l_.with_writer([&](auto write) __attribute__((always_inline)) {
            for (Index n = 0; n < count; ++n) write((first + n) * l_.features + feature, sums[n] + bias, lanes);
          });
        }
      }
    });
  }

 private:
  static constexpr int kPixelsAtOnce = 8;

  // As [tap, pixel].
  void find_taps(Index first, Index count, const float** read) const {
    std::fill_n(read, taps_ * kPixelsAtOnce, zeros_.part());
    Pixel pixel(first, l_.out_height, l_.out_width);
    for (Index n = 0; n < count; ++n, pixel.advance()) {
      for (Index down = 0; down < l_.window_height; ++down) {
        for (Index across = 0; across < l_.window_width; ++across) {
          const Index row = pixel.row * l_.down - l_.top + down * l_.row_spacing;
          const Index column = pixel.column * l_.across - l_.left + across * l_.column_spacing;
          if (row < 0 || row >= l_.height || column < 0 || column >= l_.width) continue;
          read[(down * l_.window_width + across) * kPixelsAtOnce + n] =
              l_.x.as<float>() + ((pixel.image * l_.height + row) * l_.width + column) * l_.channels;
        }
      }
    }
  }

  template <bool SharesVectors>
  __attribute__((noinline)) void multiply(const float* const* read, Index channel, Index feature, Index lanes,
                                          Vector* out) const {
    const float* weights = l_.weights.as<float>() + feature;
    const Index stride = l_.features, channels = channels_, readable = l_.channels - channel;
    const Integers places = first_channels_;
    Vector sums[kPixelsAtOnce] = {};
    for (Index tap = 0; tap < taps_; ++tap, read += kPixelsAtOnce) {
      [[maybe_unused]] Vector x[kPixelsAtOnce];
      if constexpr (SharesVectors)
        UNROLLED for (int n = 0; n < kPixelsAtOnce; ++n) x[n] = load(read[n] + channel, readable);
      for (Index own = 0; own < channels; ++own, weights += stride) {
        const Vector weight = load(weights, lanes);
        UNROLLED for (int n = 0; n < kPixelsAtOnce; ++n) {
          sums[n] +=
              weight * (SharesVectors ? looked_up(x[n], places + std::int32_t(own)) : all_of(read[n][channel + own]));
        }
      }
    }
    UNROLLED for (int n = 0; n < kPixelsAtOnce; ++n) out[n] = sums[n];
  }

  Integers first_channel_of_each_lane() const {
    Integers places;
    for (int lane = 0; lane < kLanes; ++lane) places[lane] = lane / features_ * channels_;
    return places;
  }

  const Layer& l_;
  const Index channels_ = l_.weights.sizes[2], features_ = l_.features / (l_.channels / channels_);  // of one group
  const Index taps_ = l_.window_height * l_.window_width,
              threads_ = threads_for(l_.pixels * taps_ * channels_ * l_.features);
  const Integers first_channels_ = first_channel_of_each_lane();
  const Scratch<float> zeros_{l_.channels};
  const Scratch<const float*> addresses_{taps_ * kPixelsAtOnce, threads_};
};

}  // namespace
}  // namespace modcache::native
