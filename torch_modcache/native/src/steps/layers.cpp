// Linear layers, convolutions and pooling, and the packing of their weights.
#include <algorithm>
#include <cstring>

#include "steps/steps.h"

namespace modcache::native {
namespace {

constexpr Index kLargestWindow = 1 << 16, kMostFeatures = 1 << 30;
constexpr char kWeightsDoNotFit[] = "the weights do not fit the layer";

Window read_window(Line& line) {
  Window window;
  for (Index* number : {&window.window_height, &window.window_width, &window.down, &window.across})
    *number = line.integer(1, kLargestWindow);
  for (Index* number : {&window.top, &window.bottom, &window.left, &window.right})
    *number = line.integer(0, kLargestWindow);
  return window;
}

Activation read_activation(Line& line) {
  return Activation(line.choice({"none", "relu", "relu6", "gelu", "gelu_by_tanh", "silu", "hardswish", "rough_gelu"}));
}

Dtype dtype_for_kernels(Dtype dtype) { return dtype == Dtype::kBfloat16 ? dtype : Dtype::kFloat32; }

// From [row, channel], [batch, channel, width] or [batch, channel, height, width].
Tensor as_image(const Frame& frame, const Tensor& given) {
  require(given.rank >= 2 && given.rank <= 4, "a layer takes a matrix, lines or images");
  const Tensor x = converted(frame, given, dtype_for_kernels(given.dtype));
  if (x.rank == 4) return contiguous(frame, permuted(x, {0, 2, 3, 1}));
  if (x.rank == 2) return reshaped(frame, contiguous(frame, x), {1, 1, x.sizes[0], x.sizes[1]});
  return reshaped(frame, contiguous(frame, permuted(x, {0, 2, 1})), {x.sizes[0], 1, x.sizes[2], x.sizes[1]});
}

Tensor from_image(const Frame& frame, const Tensor& image, int rank) {
  if (rank == 4) return permuted(image, {0, 3, 1, 2});
  if (rank == 2) return reshaped(frame, image, {image.sizes[2], image.sizes[3]});
  return permuted(reshaped(frame, image, {image.sizes[0], image.sizes[2], image.sizes[3]}), {0, 2, 1});
}

Tensor new_image(const Frame& frame, Slot result, Dtype dtype, const Tensor& x, const Window& window, Index features) {
  const Index height = window.top + x.sizes[1] + window.bottom, width = window.left + x.sizes[2] + window.right;
  const bool has_no_rows = !x.sizes[2] && window.window_width == 1 && window.across == 1 && !width;
  require(height >= window.window_height && (width >= window.window_width || has_no_rows) && x.sizes[3],
          "the window is larger than the image");
  const Index padded[] = {x.sizes[0], height, width, x.sizes[3], window.window_height, window.window_width};
  require_valid_shape(padded, 6);
  const Index out_height = (height - window.window_height) / window.down + 1;
  const Index out_width = (width - window.window_width) / window.across + 1;
  return frame.new_contiguous(result, dtype, {x.sizes[0], out_height, out_width, features});
}

void require_weights(const View* tensor, Index element_bytes, Index features, Index for_each, Index trailer = 0) {
  Index count;
  require(tensor && bytes_of(tensor->dtype) == element_bytes && tensor->is_contiguous() &&
              !__builtin_mul_overflow(features, for_each, &count) && tensor->count() - trailer == count,
          kWeightsDoNotFit);
}

// Also sets the call's `stored_words`.
void require_fitting_weights(LayerCall& call) {
  constexpr Index kWeightsInWord[] = {1, 2, 4, 4, 8, 1, 1};  // by kind
  const Window& window = call.window;
  const Index channels = call.x->sizes[3], features = call.y->sizes[3], padded = rounded_up(features, kFeaturesInPanel);
  call.stored_words = pieces(window.window_width * channels, kWeightsInWord[static_cast<int>(call.kind)]);
  if (call.kind == LayerKind::kDepthwise) {
    require(channels == features && channels >= kFewestDepthwiseChannels, kWeightsDoNotFit);
    return require_weights(call.weights, 4, channels, window.window_height * window.window_width);
  }
  require_weights(call.weights, 4, padded, window.window_height * call.stored_words);
  const bool has_strides = window.down != 1 || window.across != 1;
  if (call.kind == LayerKind::kInt8) require_weights(call.extra, 4, padded, 2);
  if (call.kind == LayerKind::kInt8Weights) require_weights(call.extra, 4, padded, 1);
  if (call.kind == LayerKind::kInt4) {
    const bool is_padded = window.top || window.bottom || window.left || window.right;
    const bool is_linear = window.window_height == 1 && window.window_width == 1 && !has_strides && !is_padded;
    require(is_linear && channels % kInt4Group == 0, kWeightsDoNotFit);
    require_weights(call.extra, 2, padded, channels / kInt4Group);
  }
  if (call.kind == LayerKind::kWinograd) {
    require(window.window_height == 3 && window.window_width == 3 && !has_strides, kWeightsDoNotFit);
    require(channels % kWinogradChannelStep == 0, kWeightsDoNotFit);
    require_weights(call.extra, 4, padded, kWinogradPoints * channels, kWinogradTrailer);
  }
}

// With no tensor, zeros.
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

struct LayerOperands {
  const Tensor *x, *weights, *extra, *bias, *residual;
};

struct LayerSettings {
  LayerKind kind;
  Index features;
  Window window;
  Activation activation;
  Dtype dtype;
};

Tensor run_layer(const Frame& frame, Slot result, const LayerOperands& given, const LayerSettings& settings) {
  const Tensor x = as_image(frame, *given.x), bias = for_whole_panels(frame, given.bias, settings.features);
  const Dtype dtype = dtype_for_kernels(settings.dtype);
  const Tensor y = new_image(frame, dtype == settings.dtype ? result : kNoSlot, dtype, x, settings.window,  //
                             settings.features);
  const Tensor residual = given.residual ? as_image(frame, *given.residual) : Tensor();
  require(!given.residual || have_same_shape(residual, y), "the residual has another shape than the result");
  LayerCall call{settings.kind,   &x, given.weights,      given.extra, &bias, given.residual ? &residual : nullptr, &y,
                 settings.window, 0,  settings.activation};
  require_fitting_weights(call);
  if (y.count()) frame.kernels->layer(call);
  return converted(frame, from_image(frame, y, given.x->rank), settings.dtype, result);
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

void multiply_in_torch(Frame& frame, const Tensor& left, const Tensor& right, const Tensor* bias, const Tensor& y) {
  const Clock::time_point start = Clock::now();
  const OwnedHandle out = for_torch(y), one = for_torch(left), other = for_torch(right);
  require_success(bias ? torch_api.addmm_out(out.get(), for_torch(*bias).get(), one.get(), other.get(), 1, 1)
                       : torch_api.mm_out(out.get(), one.get(), other.get()));
  frame.time_in_torch += Clock::now() - start;
}

// Of a contiguous matrix of bfloat16 with an even number of columns.
Tensor as_words(Tensor matrix) {
  matrix.dtype = Dtype::kInt32, matrix.sizes[1] /= 2, matrix.strides[0] = matrix.sizes[1];
  return matrix;
}

enum class Way { kOnPanels, kAsTheyLie, kInTorch };

Way way_to_multiply(const Kernels& kernels, Index rows, const Tensor& weight) {
  // Packing the weight pays only if many rows use it.
  constexpr Index kRowsThatPayForPacking = 128, kRowsThatPayOnTileUnit = 16, kFewestFeaturesToPack = 32;
  constexpr Index kRowsThatSuitMkl = 96;
  const Index features = weight.sizes[0], depth = weight.sizes[1];
  const bool is_float32 = weight.dtype == Dtype::kFloat32, is_bf16 = weight.dtype == Dtype::kBfloat16;
  // Only Intel's processors have that unit, and on those torch's library packs float32 faster than we do.
  if (!(rows && depth && features) || (kernels.has_tile_unit && is_float32 && rows > kRowsThatSuitMkl))
    return Way::kInTorch;
  const bool has_many_rows =
      rows > (kernels.has_tile_unit && is_bf16 ? kRowsThatPayOnTileUnit : kRowsThatPayForPacking);
  const bool has_whole_words = is_float32 || (is_bf16 && depth % 2 == 0);
  if (has_many_rows && features >= kFewestFeaturesToPack && has_whole_words) return Way::kOnPanels;
  return weight.is_contiguous() ? Way::kAsTheyLie : Way::kInTorch;
}

Tensor multiply(Frame& frame, Slot result, const Tensor& left, const Tensor& right, const Tensor* bias) {
  require(left.rank == 2 && right.rank == 2 && left.sizes[1] == right.sizes[0], "the matrices do not fit each other");
  const Index rows = left.sizes[0], features = right.sizes[1];
  const Dtype dtype = left.dtype;
  require(is_float(dtype) && right.dtype == dtype, "the matrices are not of one float dtype");
  require(!bias || (bias->dtype == dtype && bias->rank == 1 && bias->sizes[0] == features), "the bias does not fit");
  const Tensor weight = permuted(right, {1, 0});
  const Way way = way_to_multiply(*frame.kernels, rows, weight);
  if (way == Way::kOnPanels) {
    const bool is_float32 = dtype == Dtype::kFloat32;
    const Tensor words = is_float32 ? weight : as_words(contiguous(frame, weight));
    const Tensor panels = panels_of(frame, kNoSlot, reshaped(frame, words, {features, 1, words.sizes[1]}), nullptr);
    const LayerKind kind = is_float32 ? LayerKind::kFloat32 : LayerKind::kBfloat16;
    return run_layer(frame, result, {&left, &panels, nullptr, bias, nullptr},
                     {kind, features, {}, Activation::kNone, dtype});
  }
  Tensor y = frame.new_contiguous(result, dtype, {rows, features});
  if (way == Way::kAsTheyLie) {
    const Tensor dense_bias = bias ? contiguous(frame, *bias) : Tensor();
    frame.kernels->linear(contiguous(frame, left), weight, bias ? &dense_bias : nullptr, y);
  } else {
    multiply_in_torch(frame, left, right, bias, y);
  }
  return y;
}

}  // namespace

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

Action read_layer(Line& line) {
  const Slot result = line.result();
  const auto kind =
      LayerKind(line.choice({"float32", "bf16", "int8", "int8_weights", "int4", "winograd", "depthwise"}));
  const Slot x = line.value(), weights = line.value(), extra = line.optional_value(), bias = line.optional_value();
  const Slot residual = line.optional_value();
  const LayerSettings settings{kind, line.integer(1, kMostFeatures), read_window(line), read_activation(line),
                               line.dtype()};
  return [=](Frame& frame) {
    const LayerOperands operands{&frame[x], &frame[weights], frame.optional(extra), frame.optional(bias),
                                 frame.optional(residual)};
    frame.values[result] = run_layer(frame, result, operands, settings);
  };
}

// Of two matrices that may both change from call to call.
Action read_product(Line& line) {
  const Slot result = line.result(), left = line.value(), right = line.value(), bias = line.optional_value();
  return [=](Frame& frame) {
    frame.values[result] = multiply(frame, result, frame[left], frame[right], frame.optional(bias));
  };
}

Action read_max_pool(Line& line) {
  const Slot result = line.result(), given = line.value();
  return [=, window = read_window(line)](Frame& frame) {
    require(frame[given].rank == 4, "pooling takes images");
    const Tensor x = as_image(frame, frame[given]), y = new_image(frame, result, x.dtype, x, window, x.sizes[3]);
    if (y.count()) frame.kernels->max_pool(x, window, y);
    frame.values[result] = converted(frame, from_image(frame, y, 4), frame[given].dtype, result);
  };
}

}  // namespace modcache::native
