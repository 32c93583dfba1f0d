// A convolution with its channels last, and what is fused into it. A linear layer is one with a window of one pixel.
#pragma once

#include "tensors.h"

// The parameters of each such kernel. operators.py says what they hold.
#define LAYER_PARAMETERS                                                                                             \
  AtenTensorHandle x, AtenTensorHandle weights, AtenTensorHandle *extra, AtenTensorHandle bias,                      \
      AtenTensorHandle *residual, Index features, Index window_height, Index window_width, Index down, Index across, \
      Index top, Index bottom, Index left, Index right, Index activation, std::int32_t gives_bf16,                   \
      AtenTensorHandle *result
#define LAYER_OF_PARAMETERS                                                                                     \
  Layer {                                                                                                       \
    Operand(&x), Operand(&weights), Operand(extra), Operand(&bias), Operand(residual), features, window_height, \
        window_width, down, across, top, bottom, left, right, activation                                        \
  }

namespace {

struct Layer {
  Operand x, weights, extra, bias, residual;
  Index features, window_height, window_width, down, across, top, bottom, left, right, activation;
  Index batch = x.sizes[0], height = x.sizes[1], width = x.sizes[2], channels = x.sizes[3];
  Index padded_height = top + height + bottom, padded_width = left + width + right;
  Index out_height = (padded_height - window_height) / down + 1, out_width = (padded_width - window_width) / across + 1;
  Index pixels = batch * out_height * out_width;
  Operand y{nullptr};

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

// `compute` returns false if it has found no memory.
template <class Compute>
AOTITorchError run_layer(Layer layer, bool gives_bf16, AtenTensorHandle* result, const Compute& compute) {
  for (const Operand* operand : {&layer.x, &layer.weights, &layer.extra, &layer.bias, &layer.residual}) {
    if (!operand->is_contiguous) return AOTI_TORCH_FAILURE;
  }
  if (!allocate({layer.batch, layer.out_height, layer.out_width, layer.features}, float_dtype(gives_bf16), result))
    return AOTI_TORCH_FAILURE;
  layer.y = Operand(result);
  if (!layer.pixels || compute(layer)) return AOTI_TORCH_SUCCESS;
  aoti_torch_delete_tensor_object(*result);
  return AOTI_TORCH_FAILURE;
}

}  // namespace
