// Brings a layer's input into the format that its products take.
#pragma once

#include "kernels/operands.h"
#include "kernels/tiles.h"

namespace modcache::native {
namespace {

template <class Numbers>
INLINE Numbers larger(Numbers one, Numbers other) {
  return one > other ? one : other;
}

// Of the floats that have passed through each lane. As a signed integer, the largest is the highest float, and as an
// unsigned one it is the lowest, if any is negative. A float that is not finite wins either way.
struct Extremes {
  Integers high = {};
  Words low = {};

  INLINE void include(const Extremes& other) { high = larger(high, other.high), low = larger(low, other.low); }
};

template <class Number>
INLINE Extremes extremes_of(const Number* numbers, Index count) {
  Extremes found;
  Index at = 0;
  if constexpr (std::is_same_v<Number, Bf16>) {
    using Signed = Lanes<std::int16_t, 2 * kLanes>::Type;
    using Unsigned = Lanes<std::uint16_t, 2 * kLanes>::Type;
    Signed high = {};
    Unsigned low = {};
    for (; at + 2 * kLanes <= count; at += 2 * kLanes)
      high = larger(high, (Signed)words_at(numbers + at)), low = larger(low, (Unsigned)words_at(numbers + at));
    found = {(Integers)((Words)high << 16), (Words)low << 16};
    found.include({(Integers)((Words)high & 0xffff0000), (Words)low & 0xffff0000});
  }
  for (; at < count; at += kLanes) {
    const Vector x = load(numbers + at, count - at);
    found.include({(Integers)x, (Words)x});
  }
  return found;
}

// A value is `step * (byte - zero)`. Zero is exact, since padding and ReLU make many of them.
struct __attribute__((packed)) Steps {
  float step = 1, zero = 0, bytes_for_one = 1;  // the step is NaN if any value is not finite
};

// For up to kLanes ranges at once, since the lanes of one take as long to combine. `extremes` takes a range's number.
template <class Function>
INLINE void find_steps(Index count, const Function& extremes, Steps* found) {
  Vector highs[kLanes], lows[kLanes];
  for (Index n = 0; n < kLanes; ++n) {
    const Extremes own = n < count ? extremes(n) : Extremes();
    highs[n] = (Vector)own.high, lows[n] = (Vector)own.low;
  }
  const Vector high = each_combined(highs, [](Vector a, Vector b) { return (Vector)larger((Integers)a, (Integers)b); });
  const Integers bits =
      (Integers)each_combined(lows, [](Vector a, Vector b) { return (Vector)larger((Words)a, (Words)b); });
  const Vector low = (Vector)(bits & bits >> 31), width = high - low;
  const Vector step = width / (Int8::kLargest - 1) + 1e-30f + width * 0.f, exact = step == step ? -low / step : 0.f;
  const Vector below = to_floats(__builtin_convertvector(exact, Integers)), zero = below < exact ? below + 1.f : below;
  const Vector factor = 1.f / step;
  for (Index n = 0; n < std::min<Index>(count, kLanes); ++n) found[n] = {step[n], zero[n], factor[n]};
}

template <class From, class To>
INLINE void stage(const From* from, To* to, Index count, const Steps& steps) {
  if constexpr (std::is_same_v<From, To>) {
    std::memcpy(to, from, count * sizeof(To));
  } else if constexpr (std::is_same_v<To, std::uint8_t>) {
    const float factor = steps.bytes_for_one, shift = steps.zero + 0.5f;
    Index n = 0;
    for (; n + 4 * kLanes <= count; n += 4 * kLanes) {
      Vector four[4];
      UNROLLED for (int v = 0; v < 4; ++v) four[v] = load(from + n + v * kLanes) * factor + shift;
      store(to + n, four);
    }
    for (; n < count; n += kLanes) store(to + n, load(from + n, count - n) * factor + shift, count - n);
  } else {
    convert(from, to, count);
  }
}

template <class To>
INLINE void stage_zeros(To* to, Index count, const Steps& steps) {
  if (count) std::memset(to, static_cast<int>(steps.zero), count * sizeof(To));
}

// One pixel of an image of bytes. Its trailer starts with its steps.
struct BytePixel {
  const Operand& image;
  Index number, channels = image.sizes[3] - kPixelTrailer;

  std::uint8_t* bytes() const { return image.as<std::uint8_t>() + number * image.sizes[3]; }
  Steps steps() const { return *reinterpret_cast<const Steps*>(bytes() + channels); }

  void write(const Bf16* numbers, const Steps& steps) const {
    stage(numbers, bytes(), channels, steps);
    std::memset(bytes() + channels, 0, kPixelTrailer);
    std::memcpy(bytes() + channels, &steps, sizeof steps);
  }

  static INLINE Vector values(const std::uint8_t* bytes, const std::uint8_t* trailer) {
    const Steps& steps = *reinterpret_cast<const Steps*>(trailer);
    return (to_floats((Integers)widened(bytes)) - steps.zero) * steps.step;
  }
};

}  // namespace
}  // namespace modcache::native
