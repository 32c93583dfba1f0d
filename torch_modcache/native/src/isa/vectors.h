// Vectors of the widest kind that the build has, and the number formats.
//
// The few special instructions are written as assembly, since reading <immintrin.h> takes longer than the rest of a
// build.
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

#ifdef __AVX512F__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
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

// Both give `x` if either operand is NaN.
INLINE Vector at_least(Vector x, Vector bound) {
  asm("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound));
  return x;
}
INLINE Vector at_most(Vector x, Vector bound) {
  asm("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound));
  return x;
}

// As torch's maximum and minimum.
INLINE Vector larger_or_nan(Vector x, Vector y) { return y == y ? at_least(x, y) : y; }
INLINE Vector smaller_or_nan(Vector x, Vector y) { return y == y ? at_most(x, y) : y; }

INLINE Vector root_of(Vector x) {
  asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
  return x;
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
INLINE float sum_of(Vector x) {
  return combined(x, [](Vector a, Vector b) { return a + b; })[0];
}
INLINE float largest_of(Vector x) {
  return combined(x, [](Vector a, Vector b) { return at_least(a, b); })[0];
}

INLINE Words widened(Halves halves) {
  Words words;
  asm("vpmovzxwd %1, %0" : "=v"(words) : "vm"(halves));
  return words;
}

// GCC would convert between bytes and words one by one.
INLINE Words widened(const std::uint8_t* bytes) {
  Words words;
  asm("vpmovzxbd %1, %0" : "=v"(words) : "m"(*reinterpret_cast<const Bytes*>(bytes)));
  return words;
}

struct FirstOfEachHalf {
  static constexpr int lane(int n) { return n == 1 ? kLanes / 2 : 0; }
};

INLINE Bytes lowest_bytes(Words words) {
#ifndef __AVX512F__
  asm("vpshufb %2, %1, %0" : "=x"(words) : "x"(words), "x"(Words{} + 0x0c080400));
  return (Bytes)((Lanes<std::uint64_t, 4>::Type)picked<FirstOfEachHalf>((Vector)words, (Vector)words))[0];
#else
  Bytes bytes;
  asm("vpmovdb %1, %0" : "=v"(bytes) : "v"(words));
  return bytes;
#endif
}

// Lane n of the result is the lane of `x` that lane n of `places` names.
INLINE Vector looked_up(Vector x, Integers places) {
  asm("vpermps %1, %2, %0" : "=v"(x) : "v"(x), "v"(places));
  return x;
}

INLINE Halves to_bf16(Vector x) {
#ifdef HAS_BF16
  Halves halves;
  asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(x));
  return halves;
#else
  const Words bits = (Words)x, nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? nearest : 0x7fc0, Halves);
#endif
}

INLINE Vector load(const float* address) { return *reinterpret_cast<const Vector*>(address); }
INLINE Vector load(const Bf16* address) { return (Vector)(widened(*reinterpret_cast<const Halves*>(address)) << 16); }
INLINE Vector load(const Fp16* address) {
  Vector x;
  asm("vcvtph2ps %1, %0" : "=v"(x) : "m"(*reinterpret_cast<const Halves*>(address)));
  return x;
}

INLINE void store(float* address, Vector x) { *reinterpret_cast<Vector*>(address) = x; }
INLINE void store(Bf16* address, Vector x) { *reinterpret_cast<Halves*>(address) = to_bf16(x); }
INLINE void store(Fp16* address, Vector x) {
  asm("vcvtps2ph $0, %1, %0" : "=m"(*reinterpret_cast<Halves*>(address)) : "v"(x));
}
// It rounds down, and the values must fit.
INLINE void store(std::uint8_t* address, Vector x) {
  *reinterpret_cast<Bytes*>(address) = lowest_bytes((Words) __builtin_convertvector(x, Integers));
}

// Likewise, with fewer shuffles for each.
INLINE void store(std::uint8_t* address, const Vector (&four)[4]) {
  Integers whole[4], places;
  UNROLLED for (int v = 0; v < 4; ++v) whole[v] = __builtin_convertvector(four[v], Integers);
  asm("vpackusdw %2, %1, %0" : "=v"(whole[0]) : "v"(whole[0]), "v"(whole[1]));
  asm("vpackusdw %2, %1, %0" : "=v"(whole[2]) : "v"(whole[2]), "v"(whole[3]));
  asm("vpackuswb %2, %1, %0" : "=v"(whole[0]) : "v"(whole[0]), "v"(whole[2]));
  // Those instructions work on each 128 bits by themselves.
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) places[lane] = lane % (kLanes / 4) * 4 + lane / (kLanes / 4);
  store(reinterpret_cast<float*>(address), looked_up((Vector)whole[0], places));
}

// These two touch no more than `count` numbers. The other lanes are zero.
template <class Number>
INLINE Vector load(const Number* address, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(address);
  Number part[kLanes] = {};
  std::memcpy(part, address, count * sizeof(Number));
  return load(part);
}
template <class Number>
INLINE void store(Number* address, Vector x, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(address, x);
  Number part[kLanes];
  store(part, x);
  std::memcpy(address, part, count * sizeof(Number));
}

#if defined(__AVX512F__) && !defined(MODCACHE_SEPARATE_BLOCKS)  // a sanitizer sees no access that is in assembly
INLINE std::uint16_t first_lanes(Index count) { return (1u << count) - 1; }

template <>
INLINE Vector load(const float* address, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(address);
  Vector x;
  asm("vmovups %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(*reinterpret_cast<const Vector*>(address)), "Yk"(first_lanes(count)));
  return x;
}
template <>
INLINE void store(float* address, Vector x, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(address, x);
  asm("vmovups %1, %0%{%2%}" : "+m"(*reinterpret_cast<Vector*>(address)) : "v"(x), "Yk"(first_lanes(count)));
}
template <>
INLINE void store(Bf16* address, Vector x, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(address, x);
  asm("vmovdqu16 %1, %0%{%2%}" : "+m"(*reinterpret_cast<Halves*>(address)) : "v"(to_bf16(x)), "Yk"(first_lanes(count)));
}
#endif

template <class From, class To>
INLINE void convert(const From* from, To* to, Index count) {
  Index n = 0;
  for (; n + kLanes <= count; n += kLanes) store(to + n, load(from + n));
  if (n < count) store(to + n, load(from + n, count - n), count - n);
}

}  // namespace
}  // namespace modcache::native
