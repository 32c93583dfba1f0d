// Dropout's masks, from the very numbers that torch's generator would give one by one. It is the Mersenne twister.
#pragma once

#include "kernels/operands.h"

namespace modcache::native {
namespace {

// Word n + 624 of the stream is made of words n, n + 1 and n + 397.
INLINE void twist(Word* words) {
  constexpr Index kFarWord = 397;
  alignas(64) Word stream[2 * kTwisterWords];
  std::memcpy(stream, words, kTwisterWords * sizeof(Word));
  for (Index n = 0; n < kTwisterWords; n += kLanes) {
    const Words joined = (words_at(stream + n) & 0x80000000) | (words_at(stream + n + 1) & 0x7fffffff);
    const Words made = words_at(stream + n + kFarWord) ^ joined >> 1 ^ (-(joined & 1) & 0x9908b0df);
    *reinterpret_cast<Words*>(stream + kTwisterWords + n) = *reinterpret_cast<Words*>(words + n) = made;
  }
}

INLINE Words tempered(Words words) {
  words ^= words >> 11;
  words ^= words << 7 & 0x9d2c5680;
  words ^= words << 15 & 0xefc60000;
  return words ^ words >> 18;
}

// Of each pair of words, the first gives 21 high bits and the second 32 low ones. It reads and writes whole vectors.
INLINE void compare_pairs(const Word* words, Index pairs, std::uint64_t bound, std::uint8_t* mask) {
  const Word high_bound = bound >> 32, low_bound = bound;
  for (Index n = 0; n < pairs; n += kLanes) {
    const Vector early = (Vector)tempered(words_at(words + 2 * n)),
                 late = (Vector)tempered(words_at(words + 2 * n + kLanes));
    const Words high = (Words)picked<EverySecond<0>>(early, late) & 0x1fffff,
                low = (Words)picked<EverySecond<1>>(early, late);
    const Integers is_below = (high < high_bound) | ((high == high_bound) & (low < low_bound));
    *reinterpret_cast<Bytes*>(mask + n) = lowest_bytes((Words)is_below & 1);
  }
}

void draw_mask(Twister& twister, std::uint64_t bound, std::uint8_t* mask, Index count) {
  constexpr Index kPairsAtOnce = 2048;
  alignas(64) Word words[2 * kPairsAtOnce] = {};
  alignas(64) std::uint8_t drawn[kPairsAtOnce];
  for (Index done = 0; done < count; done += kPairsAtOnce) {
    const Index pairs = std::min(kPairsAtOnce, count - done);
    for (Index taken = 0; taken < 2 * pairs;) {
      if (twister.used == kTwisterWords) twist(twister.words), twister.used = 0;
      const Index length = std::min(kTwisterWords - twister.used, 2 * pairs - taken);
      std::memcpy(words + taken, twister.words + twister.used, length * sizeof(Word));
      taken += length, twister.used += length;
    }
    compare_pairs(words, pairs, bound, drawn);
    std::memcpy(mask + done, drawn, pairs);
  }
}

}  // namespace
}  // namespace modcache::native
