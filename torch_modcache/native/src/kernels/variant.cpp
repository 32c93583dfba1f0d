// All kernels, for the instructions that this file is compiled with. VARIANT is the name of that set.
#include "kernels/attention.h"
#include "kernels/attention_gradients.h"
#include "kernels/cells.h"
#include "kernels/columns.h"
#include "kernels/decoding_attention.h"
#include "kernels/depthwise.h"
#include "kernels/draws.h"
#include "kernels/fold.h"
#include "kernels/fused.h"
#include "kernels/grouped.h"
#include "kernels/grouped_bytes.h"
#include "kernels/linear.h"
#include "kernels/narrow_weights.h"
#include "kernels/packing.h"
#include "kernels/pooling.h"
#include "kernels/product.h"
#include "kernels/winograd.h"

#define JOINED(left, right) left##right
#define TABLE_OF(variant) JOINED(kKernels_, variant)
#define QUOTED(word) #word
#define NAME_OF(variant) QUOTED(variant)

namespace modcache::native {
namespace {

bool suits_winograd(const LayerCall& call) {
  return call.x->dtype == Dtype::kFloat32 && call.extra->as<float>()[call.extra->count() - 1] == 0;
}

template <class Format>
void convolve_in(const Layer& layer) {
#ifdef HAS_TILE_UNIT
  if (layer.pixels >= kFewestRowsForTileUnit) return Convolution<Panels<OnTileUnit<Format>>>(layer).run();
#endif
  Convolution<Panels<Format>>(layer).run();
}

void run_layer(const LayerCall& call) {
  const Layer layer(call);
  switch (call.kind) {
    case LayerKind::kWinograd:
      if (suits_winograd(call)) return Winograd(layer).run();
      [[fallthrough]];
    case LayerKind::kFloat32:
      return Convolution<Panels<Float32>>(layer).run();
    case LayerKind::kBfloat16:
#ifdef HAS_BF16
      return convolve_in<Bfloat16>(layer);
#else
      return convolve_narrow<16>(layer);
#endif
    case LayerKind::kInt8:
      return convolve_in<Int8>(layer);
    case LayerKind::kInt8Weights:
      return GroupedBytes<8>::suits(layer) ? GroupedBytes<8>::run(layer) : convolve_narrow<8>(layer);
    case LayerKind::kInt4:
      return GroupedBytes<4>::run(layer);
    case LayerKind::kDepthwise:
      return layer.x.with_numbers([&](const auto* x) { convolve_depthwise(layer, x); });
    case LayerKind::kGrouped:
      return GroupedConvolution(layer).run();
  }
}

}  // namespace

extern const Kernels TABLE_OF(VARIANT);
const Kernels TABLE_OF(VARIANT) = {NAME_OF(VARIANT),
                                   kHasTileUnit,
                                   fused,
                                   transpose_words,
                                   make_panels,
                                   make_winograd_panels,
                                   run_layer,
                                   linear,
                                   product,
                                   weight_gradient,
                                   fold,
                                   max_pool,
                                   column_sums,
                                   column_moments,
                                   attention,
                                   decoding_attention,
                                   attention_gradients,
                                   draw_mask,
                                   advance_cells,
                                   retreat_cells};

}  // namespace modcache::native
