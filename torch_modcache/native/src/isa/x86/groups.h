// The products of one group of bytes on x86-64.
#pragma once

#include "isa/x86/tiles.h"

namespace modcache::native {
namespace {

using Shorts = Lanes<std::int16_t, 2 * kLanes>::Type;

INLINE Shorts products_in_pairs(Words unsigned_bytes, Words signed_bytes) {
  Shorts sums;
  asm("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}

INLINE Integers sums_of_pairs(Shorts shorts) {
  Integers sums;
  asm("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(shorts), "v"(Shorts{} + 1));
  return sums;
}

// Negates each byte where that of `signs` is negative.
INLINE Words with_signs(Words bytes, Words signs) {
#ifdef __AVX512F__
  using Signed = Lanes<std::int8_t, 4 * kLanes>::Type;
  return (Words)((Signed)signs < 0 ? -(Signed)bytes : (Signed)bytes);
#else
  Words result;
  asm("vpsignb %2, %1, %0" : "=x"(result) : "x"(bytes), "x"(signs));
  return result;
#endif
}

template <int Bits>
struct GroupProducts {
  static constexpr int kAtOnce = kRegisters / 2 / kWordsInGroup;
  // The instructions want one side unsigned, so the weights get an offset. Without VNNI, two products of whole bytes
  // would then saturate their sum, so there the input gives its signs to the weights.
  static constexpr bool kHasVnni = Int8::kLargest == 255, kNeedsSizes = Bits == 8 && !kHasVnni;
  static constexpr int kOffset = kNeedsSizes ? 0 : 1 << (Bits - 1);

  static INLINE void multiply(const Words (&weights)[kAtOnce][kWordsInGroup], const Word* x, int start,
                              Integers* sums) {
    // Without VNNI, int4 is summed in 16 bits, where 16 products of at most 15 * 127 fit.
    constexpr bool kSumsShorts = Bits == 4 && !kHasVnni;
    Shorts shorts[kAtOnce] = {};
    UNROLLED for (int v = 0; v < kAtOnce; ++v) sums[v] = Integers{} + (kNeedsSizes ? 0 : start);
    UNROLLED for (int w = 0; w < kWordsInGroup; ++w) {
      const Words word = Words{} + x[w];
      UNROLLED for (int v = 0; v < kAtOnce; ++v) {
        if constexpr (kSumsShorts) {
          shorts[v] += products_in_pairs(weights[v][w], word);
        } else if constexpr (kNeedsSizes) {
          sums[v] += sums_of_pairs(products_in_pairs(Words{} + x[kWordsInGroup + w], with_signs(weights[v][w], word)));
        } else {
          sums[v] = (Integers)Int8::add((Vector)sums[v], weights[v][w], word);
        }
      }
    }
    if constexpr (kSumsShorts) UNROLLED for (int v = 0; v < kAtOnce; ++v) sums[v] += sums_of_pairs(shorts[v]);
  }
};

}  // namespace
}  // namespace modcache::native
