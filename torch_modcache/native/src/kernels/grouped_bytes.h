// A linear layer with int4 or int8 weights, in integer products. The input is rounded to bytes in groups of 32, each
// with a step of its own, so an outlier costs only its own group.
#pragma once

#include "kernels/layer.h"
#include "kernels/tiles.h"

#ifdef __aarch64__
#include "isa/arm/groups.h"
#else
#include "isa/x86/groups.h"
#endif

namespace modcache::native {
namespace {

// With 8 bits, `extra` has a scale for each feature. With 4, it has panels of bfloat16 scales, a line for each group.
template <int Bits>
class GroupedBytes {
  static constexpr Index kWords = kWordsInGroup, kGroup = 4 * kWords, kLinesInGroup = kGroup * Bits / 32,
                         kRowsInBlock = 48;
  using Products = GroupProducts<Bits>;
  static constexpr int kAtOnce = Products::kAtOnce, kOffset = Products::kOffset;
  static constexpr bool kNeedsSizes = Products::kNeedsSizes;
  static constexpr Index kWordsAhead = 2048;

  struct Group {
    Word words[kNeedsSizes ? 2 * kWords : kWords];  // the bytes, and then their sizes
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
          const Vector rounded = in_the_weights_order(parts, n) * factor + kRounder;
          reinterpret_cast<Bytes*>(to.words)[n] = lowest_bytes((Words)rounded);
          if constexpr (kNeedsSizes)
            reinterpret_cast<Bytes*>(to.words)[kParts + n] =
                lowest_bytes((Words)(size_of(rounded - kRounder) + kRounder));
          total += rounded - kRounder;
        }
        to.start = to.step == to.step ? -kOffset * static_cast<std::int32_t>(sum_of(total)) : 0;
      }
    }
  }

  // A word of int4 has the even inputs in the low halves of its bytes, and the odd ones in the high halves.
  static INLINE Vector in_the_weights_order(const Vector* parts, int n) {
    if constexpr (Bits == 8) {
      return parts[n];
    } else if constexpr (kLanes == 4) {
      return n % 2 ? picked<EverySecond<1>>(parts[n - 1], parts[n]) : picked<EverySecond<0>>(parts[n], parts[n + 1]);
    } else {
      Vector ordered;
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) ordered[lane] =
          parts[n][lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2];
      return ordered;
    }
  }

  static INLINE Words offset_bytes(const Word* lines, int word) {
    if constexpr (Bits == 8) return words_at(lines + word * kWidth) ^ Word { kOffset } * 0x01010101;
    return (words_at(lines + word / 2 * kWidth) ^ 0x88888888) >> (word % 2 * 4) & 0x0f0f0f0f;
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
          Products::multiply(weights, x.words, x.start, products);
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
