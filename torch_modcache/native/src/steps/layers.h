// What the steps for layers, products and images share.
#pragma once

#include "steps/steps.h"

namespace modcache::native {

// images.cpp
constexpr Index kLargestWindow = 1 << 16;
Window read_window(Line& line);
Window read_dilated_window(Line& line);
inline Dtype dtype_for_kernels(Dtype dtype) { return dtype == Dtype::kBfloat16 ? dtype : Dtype::kFloat32; }
// From [row, channel], [batch, channel, width] or [batch, channel, height, width], to what a kernel takes, and back.
Tensor as_image(const Frame& frame, const Tensor& given);
Tensor as_float_image(const Frame& frame, const Tensor& given);
Tensor from_image(const Frame& frame, const Tensor& image, int rank);
// Of the image that has a pixel for each place of the window.
Dims shape_after(const Dims& image, const Window& window, Index features);

// layers.cpp
struct LayerOperands {
  const Tensor *x, *weights, *extra, *bias, *residual;
};

struct LayerSettings {
  LayerKind kind;
  Index features;
  Window window;
  Activation activation;
  Dtype dtype;
  bool is_in_cache = false;
};

// All of a layer's words but its input.
struct LayerWords {
  static LayerWords read(Line& line, LayerKind kind);
  LayerOperands operands(const Frame& frame, const Tensor& x) const;

  Slot weights, extra, bias, residual;
  LayerSettings settings;
};

LayerKind read_layer_kind(Line& line);
// Checks the weights, and runs the kernel. The images and the bias are as it takes them, and have their planned shapes.
void compute_layer(const Frame& frame, const LayerOperands& given, const LayerSettings& settings, const View& y);
// With no tensor, zeros.
Tensor for_whole_panels(const Frame& frame, const Tensor* by_feature, Index features);
Tensor panels_of(const Frame& frame, Slot result, Tensor weights, const Tensor* factors);

}  // namespace modcache::native
