// Brings a layer's input into the format that its products take.
#pragma once

#include <cmath>

#include "kernels/tiles.h"

namespace modcache::native {
namespace {

struct Range {
  float low = 0, high = 0;  // NaN if any value is not finite

  void include(const Range& other) {
    low = std::min(low, other.low);
    high = other.high > high || other.high != other.high ? other.high : high;
  }
};

template <class Number>
Range range_of(const Number* numbers, Index count) {
  Vector low[2] = {}, high[2] = {}, spoilt[2] = {};  // two of each, so that no step waits for the one before it
  const auto include = [&](int n, Vector x) __attribute__((always_inline)) {
    low[n] = at_most(low[n], x), high[n] = at_least(high[n], x), spoilt[n] += x * 0.f;
  };
  Index at = 0;
  for (; at + 2 * kLanes <= count; at += 2 * kLanes)
    include(0, load(numbers + at)), include(1, load(numbers + at + kLanes));
  for (; at < count; at += kLanes) include(0, load(numbers + at, count - at));
  const Vector highest = at_least(high[0], high[1]);
  return {-largest_of(-at_most(low[0], low[1])), largest_of(highest) + sum_of(spoilt[0] + spoilt[1])};
}

// A value is `step * (byte - zero)`. Zero is exact, since padding and ReLU make many of them.
struct Steps {
  float step = 1, zero = 0;

  Steps() = default;
  explicit Steps(const Range& range) : step((range.high - range.low) / (Int8::kLargest - 1) + 1e-30f) {
    zero = step == step ? std::ceil(-range.low / step) : 0;
  }
};

template <class From, class To>
INLINE void stage(const From* from, To* to, Index count, const Steps& steps) {
  if constexpr (std::is_same_v<From, To>) {
    std::memcpy(to, from, count * sizeof(To));
  } else if constexpr (std::is_same_v<To, std::uint8_t>) {
    const float factor = 1 / steps.step, shift = steps.zero + 0.5f;
    Index n = 0;
    for (; n + kLanes <= count; n += kLanes) store(to + n, load(from + n) * factor + shift);
    if (n < count) store(to + n, load(from + n, count - n) * factor + shift, count - n);
  } else {
    convert(from, to, count);
  }
}

template <class To>
INLINE void stage_zeros(To* to, Index count, const Steps& steps) {
  if (count) std::memset(to, static_cast<int>(steps.zero), count * sizeof(To));
}

}  // namespace
}  // namespace modcache::native
