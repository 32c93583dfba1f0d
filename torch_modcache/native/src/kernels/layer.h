// A convolution with its channels last, and what is fused into it. A linear layer is one with a window of one pixel.
#pragma once

#include "kernels/functions.h"
#include "kernels/operands.h"

namespace modcache::native {
namespace {

// The activations that need no register of their own, so that a kernel can apply them to sums that it holds.
struct Clamp {
  explicit Clamp(Activation kind)
      : is_from_below(kind == Activation::kRelu || kind == Activation::kRelu6),
        is_from_above(kind == Activation::kRelu6) {}

  static bool is(Activation kind) { return kind == Activation::kNone || Clamp(kind).is_from_below; }
  static INLINE Vector from_below(Vector x) { return at_least(x, Vector{}); }
  static INLINE Vector from_above(Vector x) { return at_most(x, all_of(6)); }

  bool is_from_below, is_from_above;
};

// What becomes of sums.
struct Result {
  Operand bias, residual, y;
  Activation activation;

  // Calls the function with another, which takes a place in the result, sums with their bias in them, and a count.
  // All that this one needs is a constant or a copy, so that the loops around it keep it in registers.
  template <class Function>
  INLINE void with_writer(const Function& function) const {
    const void* const added = residual.data;
    const bool adds_bf16 = residual.is_bf16, gives_bf16 = y.is_bf16;
    void* const out = y.data;
    with_activation(
        activation, [&](auto activate) __attribute__((always_inline)) {
          function([=](Index at, Vector sum, Index count) __attribute__((always_inline)) {
            if (added)
              sum += adds_bf16 ? load(static_cast<const Bf16*>(added) + at, count)
                               : load(static_cast<const float*>(added) + at, count);
            sum = activate(sum);
            gives_bf16 ? store(static_cast<Bf16*>(out) + at, sum, count)
                       : store(static_cast<float*>(out) + at, sum, count);
          });
        });
  }
};

// Goes through the pixels of a convolution's result, in their order in memory.
struct Pixel {
  Pixel(Index number, Index height, Index width)
      : image(number / width / height),
        row(number / width % height),
        column(number % width),
        height_(height),
        width_(width) {}

  void advance() {
    if (++column < width_) return;
    column = 0;
    if (++row == height_) row = 0, ++image;
  }

  Index image, row, column;

 private:
  Index height_, width_;
};

struct Layer : Window, Result {
  explicit Layer(const LayerCall& call)
      : Window(call.window),
        Result{Operand(call.bias), Operand(call.residual), Operand(call.y), call.activation},
        x(call.x),
        weights(call.weights),
        extra(call.extra),
        stored_words(call.stored_words),
        channels(channels_of(*call.x)),
        features(channels_of(*call.y)),
        is_in_cache(call.is_in_cache) {}

  Operand x, weights, extra;
  Index stored_words, channels, features;
  bool is_in_cache;
  Index batch = x.sizes[0], height = x.sizes[1], width = x.sizes[2];
  Index padded_height = top + height + bottom, padded_width = left + width + right;
  Index out_height = y.sizes[1], out_width = y.sizes[2];
  Index pixels = batch * out_height * out_width;
};

}  // namespace
}  // namespace modcache::native
