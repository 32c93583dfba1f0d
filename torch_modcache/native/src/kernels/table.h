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

// Between int8 layers an image may be of bytes. Each pixel then ends in so many more, which say what its bytes stand
// for.
constexpr Index kPixelTrailer = 64;
inline Index channels_of(const View& image) { return image.sizes[3] - (image.dtype == Dtype::kUint8) * kPixelTrailer; }

enum class Activation { kNone, kRelu, kRelu6, kGelu, kGeluByTanh, kSilu, kHardswish, kRoughGelu };
enum class LayerKind { kFloat32, kBfloat16, kInt8, kInt8Weights, kInt4, kWinograd, kDepthwise, kGrouped };

struct Window {
  Index window_height = 1, window_width = 1, down = 1, across = 1, top = 0, bottom = 0, left = 0, right = 0;
  Index row_spacing = 1, column_spacing = 1;  // of its taps

  Index rows_spanned() const { return (window_height - 1) * row_spacing + 1; }
  Index columns_spanned() const { return (window_width - 1) * column_spacing + 1; }
  bool is_dilated() const { return row_spacing != 1 || column_spacing != 1; }
  bool is_padded() const { return top || bottom || left || right; }
  bool is_pointwise() const { return window_height == 1 && window_width == 1 && !is_padded(); }
  bool is_linear() const { return is_pointwise() && down == 1 && across == 1; }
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
  bool is_in_cache = false;  // whether its input or its result is, since it is a band of a chain
};

// Each operand is [batch, head, position, feature], with contiguous features. The mask's features are the keys.
struct AttentionCall {
  const View *query, *key, *value, *new_key, *new_value, *mask;
  const View* y;  // contiguous, as [batch, position, head, feature]
  float scale;
  bool is_causal, may_round;
  float* statistics = nullptr;  // may get the logarithm of each softmax's sum, as [batch, position, head]
};

// All are float32. The operands are as in the forward call, and the results lie as its `y` does.
struct AttentionGradientsCall {
  const View *query, *key, *value, *mask, *y, *tangent;
  const float* statistics;
  const View *of_query, *of_key, *of_value;
  float scale;
  bool is_causal;
};

// Contiguous float32, as [batch, row, column]. The results have one number for each column of each matrix.
struct ColumnsCall {
  const View* x;
  const float *other = nullptr, *centres = nullptr;  // like `x`, and like a result
  float *first = nullptr, *second = nullptr;
};

// Torch's Mersenne twister.
constexpr Index kTwisterWords = 624;
struct Twister {
  std::uint32_t words[kTwisterWords];
  Index used;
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
  // Of float32, as [batch, row, column]. Each factor has contiguous rows or columns. The bias is for whole panels.
  void (*product)(const View& left, const View& right, const View* bias, const View& y);
  // From float32 images, to [feature, window's height, window's width, channel].
  void (*weight_gradient)(const View& x, const View& tangent, const Window& window, const View& y);
  // Each pixel of `x` holds a whole window of `y`'s pixels. Where those overlap, they are added. All are float32.
  void (*fold)(const View& x, const Window& window, const View& bias, const View& y);
  void (*max_pool)(const View& x, const Window& window, const View& y);
  // The sums of x, and with `other`, those of x * (other - centre).
  void (*column_sums)(const ColumnsCall&);
  // Means and variances. So many neighbouring columns count as one, and each of them gets their result.
  void (*column_moments)(const ColumnsCall&, Index group);
  // Without new keys and values, and in float32 or bfloat16.
  void (*attention)(const AttentionCall&);
  // For a few queries, and not causal. The mask is float32, and the rest have one float dtype.
  void (*decoding_attention)(const AttentionCall&);
  void (*attention_gradients)(const AttentionGradientsCall&);
  // Each byte is whether 53 random bits are below the bound.
  void (*draw_mask)(Twister&, std::uint64_t bound, std::uint8_t* mask, Index count);
  void (*advance_cells)(const CellsCall&);
  void (*retreat_cells)(const CellGradientsCall&);
};

}  // namespace modcache::native
