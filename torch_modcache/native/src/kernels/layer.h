// A convolution with its channels last, and what is fused into it. A linear layer is one with a window of one pixel.
#pragma once

#include "kernels/functions.h"
#include "kernels/operands.h"

namespace modcache::native {
namespace {

struct Layer : Window {
  explicit Layer(const LayerCall& call)
      : Window(call.window),
        x(call.x),
        weights(call.weights),
        extra(call.extra),
        bias(call.bias),
        residual(call.residual),
        y(call.y),
        stored_words(call.stored_words),
        activation(call.activation) {}

  Operand x, weights, extra, bias, residual, y;
  Index stored_words;
  Activation activation;
  Index batch = x.sizes[0], height = x.sizes[1], width = x.sizes[2], channels = x.sizes[3];
  Index padded_height = top + height + bottom, padded_width = left + width + right;
  Index out_height = y.sizes[1], out_width = y.sizes[2], features = y.sizes[3];
  Index pixels = batch * out_height * out_width;

  bool is_padded() const { return top || bottom || left || right; }
  bool is_pointwise() const { return window_height == 1 && window_width == 1 && !is_padded(); }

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

}  // namespace
}  // namespace modcache::native
