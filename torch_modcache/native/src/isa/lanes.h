// Vectors of the widest kind that the build has, and what any compiler can do with them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "view.h"

#define UNROLLED _Pragma("GCC unroll 32")
#define INLINE inline __attribute__((always_inline))

namespace modcache::native {
namespace {

using Word = std::uint32_t;  // holds one float32, two bfloat16, four int8 or eight int4

#if defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#elif defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#else
constexpr int kLanes = 8, kRegisters = 16;
#endif
#ifdef HAS_TILE_UNIT
constexpr bool kHasTileUnit = true;
#else
constexpr bool kHasTileUnit = false;
#endif
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class Number, int Count = kLanes>
struct Lanes {
  typedef Number Type __attribute__((vector_size(Count * sizeof(Number)), aligned(1), may_alias));
};
using Vector = Lanes<float>::Type;
using Integers = Lanes<std::int32_t>::Type;
using Words = Lanes<Word>::Type;
using Halves = Lanes<std::uint16_t>::Type;
using Bytes = Lanes<std::uint8_t>::Type;

enum class Bf16 : std::uint16_t {};
enum class Fp16 : std::uint16_t {};

// Calls the function with `count` as a constant, so that its loops unroll and its sums stay in registers.
template <int Most, class Function>
INLINE void with_constant(Index count, const Function& function) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, function);
  }
  function(std::integral_constant<int, Most>());
}

INLINE Vector all_of(float number) { return number - Vector{}; }
INLINE Vector to_floats(Integers numbers) { return __builtin_convertvector(numbers, Vector); }
INLINE Vector size_of(Vector x) { return (Vector)((Words)x & 0x7fffffff); }
INLINE Words words_at(const void* address) { return *static_cast<const Words*>(address); }
INLINE Word word_at(const void* address) {
  Word word;
  std::memcpy(&word, address, sizeof word);
  return word;
}

// Lane n of the result is lane `Pick::lane(n)` of the two vectors joined.
template <class Pick, int... Lane>
INLINE Vector picked(Vector low, Vector high, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(low, high, Pick::lane(Lane)...);
#else
  return __builtin_shuffle(low, high, Integers{Pick::lane(Lane)...});
#endif
}
template <class Pick>
INLINE Vector picked(Vector low, Vector high) {
  return picked<Pick>(low, high, std::make_integer_sequence<int, kLanes>());
}

// Of two vectors that are made of runs of `Length` lanes, the first gets the even runs and the second the odd ones.
template <int Length>
struct EvenRuns {
  static constexpr int lane(int n) { return n & Length ? n - Length + kLanes : n; }
};
template <int Length>
struct OddRuns {
  static constexpr int lane(int n) { return EvenRuns<Length>::lane(n) + Length; }
};

template <int First>
struct EverySecond {
  static constexpr int lane(int n) { return 2 * n + First; }
};

template <int Length = 1>
INLINE void transpose(Vector (&rows)[kLanes]) {
  if constexpr (Length < kLanes) {
    UNROLLED for (int row = 0; row < kLanes; ++row) {
      if (row & Length) continue;
      const Vector low = rows[row], high = rows[row + Length];
      rows[row] = picked<EvenRuns<Length>>(low, high), rows[row + Length] = picked<OddRuns<Length>>(low, high);
    }
    transpose<2 * Length>(rows);
  }
}

INLINE Vector lane_numbers() {
  Vector numbers;
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

template <class Combine>
INLINE Vector combined(Vector x, const Combine& combine) {
  UNROLLED for (int distance = kLanes / 2; distance; distance /= 2) {
    Vector other;
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) other[lane] = x[lane ^ distance];
    x = combine(x, other);
  }
  return x;
}
// Lane n of the result is made of all the lanes of vector n.
template <int Count = kLanes, class Combine>
INLINE Vector each_combined(const Vector* vectors, const Combine& combine) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    const Vector low = each_combined<Count / 2>(vectors, combine);
    const Vector high = each_combined<Count / 2>(vectors + Count / 2, combine);
    return combine(picked<EvenRuns<Count / 2>>(low, high), picked<OddRuns<Count / 2>>(low, high));
  }
}

INLINE Vector load(const float* address) { return *reinterpret_cast<const Vector*>(address); }
INLINE void store(float* address, Vector x) { *reinterpret_cast<Vector*>(address) = x; }

}  // namespace
}  // namespace modcache::native
