// Finishes a layer's tile while its sums are in registers, for the activations that only clamp. Where the sums are
// short, as in most convolutions, a second pass over them would take about as long as the product.
#pragma once

#include "kernels/layer.h"
#include "kernels/staging.h"

namespace modcache::native {
namespace {

// Every address is that of the tile's first row and feature.
template <bool IsInt8, bool HasScales>
struct ClampedTile {
  static bool suits(Index height, Index columns) { return height >= kRows - 1 && columns % kLanes == 0; }

  const float *bias, *scales, *totals;
  const Steps* steps;
  Clamp clamp;
  Operand residual, y;
  const std::uint8_t* residual_trailer;  // if the residual is of bytes
  Index features;
  Index last_row;  // a tile that is one row short computes that one twice

  template <class Format>
  INLINE void multiply_by(const Tile& tile, Index columns) const {
    if (columns == kWidth && last_row < kRows - 1) return multiply<Format, kRows - 1, kVectors>(tile, *this);
    with_constant<kVectors>(columns / kLanes, [&](auto vectors) { multiply<Format, kRows, vectors>(tile, *this); });
  }

  template <int Rows, int Vectors>
  INLINE void operator()(Vector (&sums)[Rows][Vectors]) const {
    const Index stride = features, last = last_row;
    const auto for_each_sum = [&](const auto& function) __attribute__((always_inline)) {
      UNROLLED for (int r = 0; r < Rows; ++r) {
        UNROLLED for (int v = 0; v < Vectors; ++v) function(sums[r][v], r == kRows - 1 ? last : r, v * kLanes);
      }
    };
#define FOR_EACH_SUM(statement)                                                        \
  for_each_sum([&](Vector & sum, [[maybe_unused]] Index row, [[maybe_unused]] Index f) \
                   __attribute__((always_inline)) { statement; })
    if constexpr (IsInt8)
      FOR_EACH_SUM(sum = (to_floats((Integers)sum) - (steps[row].zero - Int8::kOffset) * load(totals + f)) *
                         steps[row].step);
    FOR_EACH_SUM(sum = HasScales ? sum * load(scales + f) + load(bias + f) : sum + load(bias + f));
    if (IsInt8 && residual.is_bytes) {
      const Index line = stride + kPixelTrailer;
      FOR_EACH_SUM(sum +=
                   BytePixel::values(residual.as<std::uint8_t>() + row * line + f, residual_trailer + row * line));
    } else if (residual.is_bf16) {
      FOR_EACH_SUM(sum += load(residual.as<Bf16>() + row * stride + f));
    } else if (residual.data) {
      FOR_EACH_SUM(sum += load(residual.as<float>() + row * stride + f));
    }
    if (clamp.is_from_below) FOR_EACH_SUM(sum = Clamp::from_below(sum));
    if (clamp.is_from_above) FOR_EACH_SUM(sum = Clamp::from_above(sum));
    void* const out = y.data;
    if (y.is_bf16) {
      FOR_EACH_SUM(store(static_cast<Bf16*>(out) + row * stride + f, sum));
    } else {
      FOR_EACH_SUM(store(static_cast<float*>(out) + row * stride + f, sum));
    }
#undef FOR_EACH_SUM
  }
};

}  // namespace
}  // namespace modcache::native
