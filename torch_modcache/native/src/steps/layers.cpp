// Linear layers and convolutions, and the packing of their weights.
#include "steps/layers.h"

#include <algorithm>

namespace modcache::native {
namespace {

constexpr Index kMostFeatures = 1 << 30;
constexpr char kWeightsDoNotFit[] = "the weights do not fit the layer";

Activation read_activation(Line& line) {
  return Activation(line.choice({"none", "relu", "relu6", "gelu", "gelu_by_tanh", "silu", "hardswish", "rough_gelu"}));
}

void require_weights(const View* tensor, Index element_bytes, Index features, Index for_each, Index trailer = 0) {
  Index count;
  require(tensor && bytes_of(tensor->dtype) == element_bytes && tensor->is_contiguous() &&
              !__builtin_mul_overflow(features, for_each, &count) && tensor->count() - trailer == count,
          kWeightsDoNotFit);
}

// Also sets the call's `stored_words`.
void require_fitting_weights(LayerCall& call) {
  constexpr Index kWeightsInWord[] = {1, 2, 4, 4, 8, 1, 1, 1};  // by kind
  const Window& window = call.window;
  const Index channels = channels_of(*call.x), features = channels_of(*call.y),
              padded = rounded_up(features, kFeaturesInPanel);
  call.stored_words = pieces(window.window_width * channels, kWeightsInWord[static_cast<int>(call.kind)]);
  if (call.kind == LayerKind::kDepthwise) {
    require(channels == features && channels >= kFewestDepthwiseChannels && !window.is_dilated(), kWeightsDoNotFit);
    return require_weights(call.weights, 4, channels, window.window_height * window.window_width);
  }
  if (call.kind == LayerKind::kGrouped) {
    const Index in_group = call.weights->rank == 4 ? call.weights->sizes[2] : 0;
    require(in_group && channels % in_group == 0 && features % (channels / in_group) == 0, kWeightsDoNotFit);
    return require_weights(call.weights, 4, features, window.window_height * window.window_width * in_group);
  }
  require_weights(call.weights, 4, padded, window.window_height * call.stored_words);
  if (call.kind == LayerKind::kInt8) require_weights(call.extra, 4, padded, 2);
  if (call.kind == LayerKind::kInt8Weights) require_weights(call.extra, 4, padded, 1);
  if (call.kind == LayerKind::kInt4) {
    require(window.is_linear() && channels % kInt4Group == 0, kWeightsDoNotFit);
    require_weights(call.extra, 2, padded, channels / kInt4Group);
  }
  if (call.kind == LayerKind::kWinograd) {
    const bool skips_pixels = window.down != 1 || window.across != 1 || window.is_dilated();
    require(window.window_height == 3 && window.window_width == 3 && !skips_pixels, kWeightsDoNotFit);
    require(channels % kWinogradChannelStep == 0, kWeightsDoNotFit);
    require_weights(call.extra, 4, padded, kWinogradPoints * channels, kWinogradTrailer);
  }
}

void require_whole_lines_of_bytes(LayerKind kind, Index channels) {
  require(kind == LayerKind::kInt8 && channels > 0 && channels % kPixelTrailer == 0, "the layer cannot work on bytes");
}

Tensor as_operand(const Frame& frame, const Tensor& given, LayerKind kind) {
  if (given.dtype != Dtype::kUint8) return (kind == LayerKind::kGrouped ? as_float_image : as_image)(frame, given);
  Tensor image = contiguous(frame, permuted(given, {0, 2, 3, 1}));
  require_whole_lines_of_bytes(kind, channels_of(image));
  return image;
}

Tensor run_layer(const Frame& frame, Slot result, const LayerOperands& given, const LayerSettings& settings) {
  const Tensor x = as_operand(frame, *given.x, settings.kind),
               bias = for_whole_panels(frame, given.bias, settings.features);
  require(x.dtype != Dtype::kUint8 || settings.window.is_pointwise(), "only a pointwise layer takes bytes");
  const bool gives_bytes = settings.dtype == Dtype::kUint8;
  if (gives_bytes) require_whole_lines_of_bytes(settings.kind, settings.features);
  const Dtype dtype = gives_bytes ? settings.dtype : dtype_for_kernels(settings.dtype);
  const Dims shape = shape_after(x.shape(), settings.window, settings.features + gives_bytes * kPixelTrailer);
  const Tensor y = frame.new_contiguous(dtype == settings.dtype ? result : kNoSlot, dtype, shape);
  const Tensor residual = given.residual ? as_operand(frame, *given.residual, settings.kind) : Tensor();
  require(!given.residual ||
              (std::equal(y.sizes, y.sizes + 3, residual.sizes) && channels_of(residual) == settings.features),
          "the residual has another shape than the result");
  compute_layer(frame, {&x, given.weights, given.extra, &bias, given.residual ? &residual : nullptr}, settings, y);
  const Tensor made = from_image(frame, y, given.x->rank);
  return gives_bytes ? made : converted(frame, made, settings.dtype, result);
}

}  // namespace

Tensor for_whole_panels(const Frame& frame, const Tensor* by_feature, Index features) {
  const Index padded = rounded_up(features, kFeaturesInPanel);
  Tensor given;
  if (by_feature) {
    require(by_feature->rank == 1 && by_feature->sizes[0] == features, "there is not one number for each feature");
    given = contiguous(frame, converted(frame, *by_feature, Dtype::kFloat32));
    if (features == padded) return given;
  }
  Tensor made = frame.new_contiguous(kNoSlot, Dtype::kFloat32, {padded});
  std::fill_n(made.as<float>(), padded, 0.f);
  if (by_feature) std::copy_n(given.as<float>(), features, made.as<float>());
  return made;
}

void compute_layer(const Frame& frame, const LayerOperands& given, const LayerSettings& settings, const View& y) {
  LayerCall call{settings.kind,   given.x, given.weights,       given.extra,         given.bias, given.residual, &y,
                 settings.window, 0,       settings.activation, settings.is_in_cache};
  require_fitting_weights(call);
  if (y.count()) frame.kernels->layer(call);
}

Tensor panels_of(const Frame& frame, Slot result, Tensor weights, const Tensor* factors) {
  require(weights.rank == 3 && weights.count(), "panels are made of [feature, tap, word]");
  const Index features = weights.sizes[0], taps = weights.sizes[1], words = weights.sizes[2];
  const bool has_words = bytes_of(weights.dtype) == 4;
  require((has_words || bytes_of(weights.dtype) == 2) && (!factors || weights.dtype == Dtype::kFloat32),
          "panels cannot be made of this dtype");
  const bool has_taps_last = has_strides(weights, {weights.strides[0], 1, taps});
  const bool has_words_last = has_strides(weights, {weights.strides[0], words, 1});
  if (!(has_taps_last || has_words_last || weights.strides[0] == 1)) weights = contiguous(frame, weights);
  const Tensor padded_factors = factors ? for_whole_panels(frame, factors, features) : Tensor();
  Tensor made = frame.new_contiguous(result, weights.dtype, {rounded_up(features, kFeaturesInPanel), taps * words});
  frame.kernels->panels(weights, padded_factors.as<float>(), made);
  return made;
}

// Each feature is multiplied by its factor, if there are any.
Action read_panels(Line& line) {
  const Slot result = line.result(), weights = line.value(), factors = line.optional_value();
  return
      [=](Frame& frame) { frame.values[result] = panels_of(frame, result, frame[weights], frame.optional(factors)); };
}

Action read_winograd_panels(Line& line) {
  const Slot result = line.result(), given = line.value();
  return [=](Frame& frame) {
    const Tensor& panels = frame[given];
    require(panels.dtype == Dtype::kFloat32 && panels.rank == 2 && panels.count() && panels.is_contiguous() &&
                panels.sizes[0] % kFeaturesInPanel == 0 && panels.sizes[1] % 9 == 0,
            kWeightsDoNotFit);
    const Index count = panels.count() / 9 * kWinogradPoints + kWinogradTrailer;
    frame.kernels->winograd_panels(panels, frame.values[result] = frame.new_contiguous(result, panels.dtype, {count}));
  };
}

LayerKind read_layer_kind(Line& line) {
  return LayerKind(
      line.choice({"float32", "bf16", "int8", "int8_weights", "int4", "winograd", "depthwise", "grouped"}));
}

LayerWords LayerWords::read(Line& line, LayerKind kind) {
  return {line.value(),
          line.optional_value(),
          line.optional_value(),
          line.optional_value(),
          {kind, line.integer(1, kMostFeatures), read_dilated_window(line), read_activation(line), line.dtype()}};
}

LayerOperands LayerWords::operands(const Frame& frame, const Tensor& x) const {
  return {&x, &frame[weights], frame.optional(extra), frame.optional(bias), frame.optional(residual)};
}

Action read_layer(Line& line) {
  const Slot result = line.result();
  const LayerKind kind = read_layer_kind(line);
  const Slot x = line.value();
  return [=, layer = LayerWords::read(line, kind)](Frame& frame) {
    frame.values[result] = run_layer(frame, result, layer.operands(frame, frame[x]), layer.settings);
  };
}

}  // namespace modcache::native
