// The products of one group of bytes on Arm, where both sides are signed.
#pragma once

#include "isa/arm/tiles.h"

namespace modcache::native {
namespace {

template <int Bits>
struct GroupProducts {
  static constexpr int kAtOnce = kRegisters / 2 / kWordsInGroup;
  static constexpr bool kNeedsSizes = false;
  static constexpr int kOffset = Bits == 8 ? 0 : 8;  // which saves extending the sign of each half of a byte

  static INLINE void multiply(const Words (&weights)[kAtOnce][kWordsInGroup], const Word* x, int start,
                              Integers* sums) {
    UNROLLED for (int v = 0; v < kAtOnce; ++v) {
      Integers sum = Integers{} + start;
      UNROLLED for (int w = 0; w < kWordsInGroup; w += kLanes) {
        const Words row = words_at(x + w), *const lines = weights[v] + w;
        sum = add_signed_bytes<1>(add_signed_bytes<0>(sum, row, lines[0]), row, lines[1]);
        sum = add_signed_bytes<3>(add_signed_bytes<2>(sum, row, lines[2]), row, lines[3]);
      }
      sums[v] = sum;
    }
  }
};

}  // namespace
}  // namespace modcache::native
