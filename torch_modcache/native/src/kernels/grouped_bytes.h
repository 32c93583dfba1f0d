// A linear layer with int4 or int8 weights, in integer products. The input is rounded to bytes in groups of 32, each
// with a step of its own, so an outlier costs only its own group.
#pragma once

#include "kernels/layer.h"
#include "kernels/tiles.h"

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

// With 8 bits, `extra` has a scale for each feature. With 4, it has panels of bfloat16 scales, a line for each group.
template <int Bits>
class GroupedBytes {
  static constexpr Index kGroup = 32, kWords = kGroup / 4, kLinesInGroup = kGroup * Bits / 32, kRowsInBlock = 48;
  static constexpr int kAtOnce = kLanes / 8;  // vectors of features, whose weights for one group fill 16 registers
  // The instructions want one side unsigned, so the weights get an offset. Without VNNI, two products of whole bytes
  // would then saturate their sum, so there the input gives its signs to the weights.
  static constexpr bool kHasVnni = Int8::kLargest == 255, kMovesSigns = Bits == 8 && !kHasVnni;
  static constexpr int kOffset = kMovesSigns ? 0 : 1 << (Bits - 1);
  static constexpr Index kWordsAhead = 2048;

  struct Group {
    Word words[kMovesSigns ? 2 * kWords : kWords];  // the bytes, and then their sizes
    float step;
    std::int32_t start;  // of a sum, which takes the weights' offset out again
  };

 public:
  static bool suits(const Layer& l) { return l.is_linear() && l.channels % kGroup == 0; }

  static void run(const Layer& l) {
    const Index groups = l.channels / kGroup, panels = pieces(l.features, kWidth);
    const Index blocks = pieces(l.pixels, kRowsInBlock), threads = threads_for(l.pixels * l.channels * l.features);
    const Scratch<Group> staged(std::min(l.pixels, kRowsInBlock) * groups, threads);
    const Tasks tasks(blocks * panels, threads);
    in_parallel(threads, [&] {
      Group* const own = staged.part(this_thread());
      Index staged_block = -1;
      tasks.share_out([&](Index task) {
        const Index block = task / panels, first = l.pixels * block / blocks;
        const Index rows = l.pixels * (block + 1) / blocks - first;
        if (block != staged_block) {
          l.x.with_numbers([&](auto x) { stage(x + first * l.channels, rows, groups, own); });
          staged_block = block;
        }
        l.bias.prefetch(task % panels * kWidth, kWidth);
        if constexpr (Bits == 8) l.extra.prefetch(task % panels * kWidth, kWidth);
        alignas(64) float sums[kRowsInBlock * kWidth];
        multiply(l, own, rows, task % panels, sums);
        finish(l, sums, first, rows, task % panels * kWidth);
      });
    });
  }

 private:
  template <class Number>
  static void stage(const Number* x, Index rows, Index groups, Group* staged) {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
    constexpr int kParts = kGroup / kLanes;
    for (Index row = 0; row < rows; ++row) {
      for (Index group = 0; group < groups; ++group, x += kGroup) {
        Vector parts[kParts], largest = {}, spoilt = {}, total = {};
        UNROLLED for (int n = 0; n < kParts; ++n) {
          parts[n] = load(x + n * kLanes);
          largest = at_least(largest, size_of(parts[n])), spoilt += parts[n] * 0.f;
        }
        Group& to = staged[group * rows + row];
        to.step = largest_of(largest) / 127 + 1e-30f + sum_of(spoilt);
        const float factor = 1 / to.step;
        UNROLLED for (int n = 0; n < kParts; ++n) {
          const Vector rounded = in_the_weights_order(parts[n]) * factor + kRounder;
          reinterpret_cast<Bytes*>(to.words)[n] = lowest_bytes((Words)rounded);
          if constexpr (kMovesSigns)
            reinterpret_cast<Bytes*>(to.words)[kParts + n] =
                lowest_bytes((Words)(size_of(rounded - kRounder) + kRounder));
          total += rounded - kRounder;
        }
        to.start = to.step == to.step ? -kOffset * static_cast<std::int32_t>(sum_of(total)) : 0;
      }
    }
  }

  // A word of int4 has the even inputs in the low halves of its bytes, and the odd ones in the high halves.
  static INLINE Vector in_the_weights_order(Vector x) {
    if constexpr (Bits == 8) return x;
    Vector ordered;
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) ordered[lane] = x[lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2];
    return ordered;
  }

  static INLINE Words offset_bytes(const Word* lines, int word) {
    if constexpr (Bits == 8) return words_at(lines + word * kWidth) ^ Word { kOffset } * 0x01010101;
    return (words_at(lines + word / 2 * kWidth) ^ 0x88888888) >> (word % 2 * 4) & 0x0f0f0f0f;
  }

  static INLINE void multiply_group(const Words (&weights)[kAtOnce][kWords], const Group& x, Integers* sums) {
    // Without VNNI, int4 is summed in 16 bits, where 16 products of at most 15 * 127 fit.
    constexpr bool kSumsShorts = Bits == 4 && !kHasVnni;
    Shorts shorts[kAtOnce] = {};
    UNROLLED for (int v = 0; v < kAtOnce; ++v) sums[v] = Integers{} + (kMovesSigns ? 0 : x.start);
    UNROLLED for (int w = 0; w < kWords; ++w) {
      const Words word = Words{} + x.words[w];
      UNROLLED for (int v = 0; v < kAtOnce; ++v) {
        if constexpr (kSumsShorts) {
          shorts[v] += products_in_pairs(weights[v][w], word);
        } else if constexpr (kMovesSigns) {
          sums[v] += sums_of_pairs(products_in_pairs(Words{} + x.words[kWords + w], with_signs(weights[v][w], word)));
        } else {
          sums[v] = (Integers)Int8::add((Vector)sums[v], weights[v][w], word);
        }
      }
    }
    if constexpr (kSumsShorts) UNROLLED for (int v = 0; v < kAtOnce; ++v) sums[v] += sums_of_pairs(shorts[v]);
  }

  __attribute__((noinline)) static void multiply(const Layer& l, const Group* staged, Index rows, Index panel,
                                                 float* sums) {
    const Index groups = l.channels / kGroup;
    const Word* lines = l.weights.as<Word>() + panel * groups * kLinesInGroup * kWidth;
    const Bf16* scales = l.extra.as<Bf16>() + (Bits == 4 ? panel * groups * kWidth : 0);
    std::memset(sums, 0, rows * kWidth * sizeof(float));
    for (Index group = 0; group < groups; ++group, lines += kLinesInGroup * kWidth, staged += rows) {
      for (Index column = 0; column < kWidth; column += kAtOnce * kLanes) {
        Words weights[kAtOnce][kWords];
        Vector scale[kAtOnce];
        if constexpr (Bits == 4) __builtin_prefetch(scales + (group + 8) * kWidth + column, 0, 2);
        // A few at a time, since a burst of them stalls.
        UNROLLED for (int word = 0; word < kLinesInGroup * kAtOnce * kLanes; word += 16)
            __builtin_prefetch(lines + kWordsAhead + column * kLinesInGroup + word, 0, 2);
        UNROLLED for (int v = 0; v < kAtOnce; ++v) {
          UNROLLED for (int w = 0; w < kWords; ++w) weights[v][w] = offset_bytes(lines + column + v * kLanes, w);
          scale[v] = Bits == 4 ? load(scales + group * kWidth + column + v * kLanes) : all_of(1);
        }
        for (Index row = 0; row < rows; ++row) {
          const Group& x = staged[row];
          Integers products[kAtOnce];
          multiply_group(weights, x, products);
          UNROLLED for (int v = 0; v < kAtOnce; ++v) {
            float* const sum = sums + row * kWidth + column + v * kLanes;
            store(sum, load(sum) + to_floats(products[v]) * (scale[v] * x.step));
          }
        }
      }
    }
  }

  __attribute__((noinline)) static void finish(const Layer& l, const float* sums, Index first, Index rows,
                                               Index feature) {
    l.with_writer([&](auto write) {
      for (Index f = feature; f < std::min(feature + kWidth, l.features); f += kLanes) {
        const Vector scale = Bits == 8 ? load(l.extra.as<float>() + f) : all_of(1), bias = load(l.bias.as<float>() + f);
        for (Index r = 0; r < rows; ++r)
          write((first + r) * l.features + f, load(sums + r * kWidth + f - feature) * scale + bias, l.features - f);
      }
    });
  }
};

}  // namespace
}  // namespace modcache::native
