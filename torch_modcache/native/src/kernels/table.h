// What each variant of the kernels supplies. The steps have checked every operand, and no result is empty.
#pragma once

#include "formula.h"
#include "kernels/cell_calls.h"

namespace modcache::native {

// Packed weights come in whole panels of this many features, whatever a variant does inside them.
constexpr Index kFeaturesInPanel = 64;
constexpr Index kFewestDepthwiseChannels = 16, kWinogradChannelStep = 16, kInt4Group = 32;
// A number that is not zero follows Winograd's weights if they need the direct way.
constexpr Index kWinogradPoints = 36, kWinogradTrailer = 16;

enum class Activation { kNone, kRelu, kRelu6, kGelu, kGeluByTanh, kSilu, kHardswish, kRoughGelu };
enum class LayerKind { kFloat32, kBfloat16, kInt8, kInt8Weights, kInt4, kWinograd, kDepthwise };

struct Window {
  Index window_height = 1, window_width = 1, down = 1, across = 1, top = 0, bottom = 0, left = 0, right = 0;
};

// Images are contiguous, as [batch, height, width, channel], and float32 or bfloat16. A matrix is one line of pixels.
struct LayerCall {
  LayerKind kind;
  const View *x, *weights, *extra;
  const View* bias;  // float32, for whole panels
  const View *residual, *y;
  Window window;
  Index stored_words;  // of each feature, for one row of the window
  Activation activation;
};

// Each operand is [batch, head, position, feature], with contiguous features. The mask's features are the keys.
struct AttentionCall {
  const View *query, *key, *value, *new_key, *new_value, *mask;
  const View* y;  // contiguous, as [batch, position, head, feature]
  float scale;
  bool is_causal, may_round;
};

struct Kernels {
  const char* name;
  bool has_tile_unit;
  void (*fused)(const FusedCall&);
  // Of elements with four bytes. `from` has `rows` rows of `columns`.
  void (*transpose)(const void* from, Index from_stride, void* to, Index to_stride, Index rows, Index columns);
  // From [feature, tap, word]. Either its features are contiguous, or each one's taps and words are dense.
  void (*panels)(const View& weights, const float* factors, const View& panels);
  void (*winograd_panels)(const View& panels, const View& transformed);
  void (*layer)(const LayerCall&);
  // On weights as they lie. All four are contiguous, and of one float dtype.
  void (*linear)(const View& x, const View& weight, const View* bias, const View& y);
  void (*max_pool)(const View& x, const Window& window, const View& y);
  // Without new keys and values, and in float32 or bfloat16.
  void (*attention)(const AttentionCall&);
  // For a few queries, and not causal. The mask is float32, and the rest have one float dtype.
  void (*decoding_attention)(const AttentionCall&);
  void (*advance_cells)(const CellsCall&);
  void (*retreat_cells)(const CellGradientsCall&);
};

}  // namespace modcache::native
