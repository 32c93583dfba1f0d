// Vectors of the widest kind that the build has, the number formats, and the activation functions.
//
// The few special instructions are written as assembly, since reading <immintrin.h> takes longer than the rest of a
// build.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#define UNROLLED _Pragma("GCC unroll 32")
#define INLINE inline __attribute__((always_inline))

namespace {

using Index = std::int64_t;
using Word = std::uint32_t;  // holds one float32, two bfloat16, four int8 or eight int4

#ifdef __AVX512F__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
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

INLINE Index pieces(Index total, Index size) { return (total + size - 1) / size; }
INLINE Index rounded_up(Index total, Index size) { return pieces(total, size) * size; }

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

template <class Combine>
INLINE Vector combined(Vector x, const Combine& combine) {
  UNROLLED for (int distance = kLanes / 2; distance; distance /= 2) {
    Vector other;
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) other[lane] = x[lane ^ distance];
    x = combine(x, other);
  }
  return x;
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

INLINE Bytes lowest_bytes(Words words) {
#ifndef __AVX512F__
  // For AVX2, GCC would convert them one by one.
  asm("vpshufb %2, %1, %0" : "=x"(words) : "x"(words), "x"(Words{} + 0x0c080400));
  return (Bytes)((Lanes<std::uint64_t, 4>::Type)__builtin_shuffle(words, Words{0, 4}))[0];
#else
  return __builtin_convertvector(words, Bytes);
#endif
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

template <class From, class To>
INLINE void convert(const From* from, To* to, Index count) {
  Index n = 0;
  for (; n + kLanes <= count; n += kLanes) store(to + n, load(from + n));
  if (n < count) store(to + n, load(from + n, count - n), count - n);
}

template <std::size_t Count>
INLINE Vector polynomial(Vector x, const float (&highest_first)[Count]) {
  Vector sum = all_of(highest_first[0]);
  UNROLLED for (std::size_t n = 1; n < Count; ++n) sum = sum * x + highest_first[n];
  return sum;
}

// With x = n ln 2 + r, it is 2^n exp(r). It is zero below -88, and infinite above 88.4.
INLINE Vector exp_of(Vector x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves n + 127 in the lowest bits
  x = at_most(at_least(x, all_of(-88.f)), all_of(88.7f));
  const Vector rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
  return polynomial(r, {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) * (Vector)((Words)rounded << 23);
}

// operators.py has the same numbers.
enum Activation : Index { kNone, kRelu, kRelu6, kGelu, kGeluByTanh, kSilu, kHardswish, kRoughGelu };

template <Activation Kind>
INLINE Vector activated(Vector x) {
  if constexpr (Kind == kRelu) return at_least(x, Vector{});
  if constexpr (Kind == kRelu6) return at_most(at_least(x, Vector{}), all_of(6));
  if constexpr (Kind == kSilu) return x / (1.f + exp_of(-x));
  if constexpr (Kind == kHardswish) return x * activated<kRelu6>(x + 3.f) * (1.f / 6);
  if constexpr (Kind == kGeluByTanh) return x / (1.f + exp_of(x * (x * x * -0.0713548163f - 1.59576912f)));
  if constexpr (Kind == kGelu) {
    // The polynomial is a fit of the logarithm of the normal distribution's tail, which is off by under 1e-7.
    const Vector size = at_most(size_of(x), all_of(14));
    const Vector fitted = at_most(size, all_of(6));
    const Vector tail =
        exp_of(polynomial(fitted, {-7.77232025e-07f, 1.32682582e-05f, -6.47202514e-05f, -0.000241871713f,
                                   0.00507386557f, -0.0364993948f, -0.318265811f, -0.797888925f, -0.693147113f}) -
               (size - fitted) * 9.f);
    return x * (x < 0 ? tail : 1.f - tail);
  }
  if constexpr (Kind == kRoughGelu) {
    // For lowered precisions. The fit is off by under 2e-4, and reaches 0 and 1 at the ends of its range.
    const Vector near = at_most(at_least(x, all_of(-4)), all_of(4));
    const Vector share =
        near * polynomial(near * near, {2.77488288e-08f, -1.87239778e-06f, 5.38395576e-05f, -0.00087598873f,
                                        0.00910074816f, -0.0653674789f, 0.398517003f}) +
        0.5f;
    return x * at_most(at_least(share, Vector{}), all_of(1));
  }
  return x;
}

// Calls the function with the activation as a constant.
template <class Function>
INLINE void with_activation(Index kind, const Function& function) {
  with_constant<kRoughGelu + 1>(
      kind + 1, [&](auto number) __attribute__((always_inline)) {
        function([](Vector x)
                     __attribute__((always_inline)) { return activated<Activation(decltype(number)::value - 1)>(x); });
      });
}

}  // namespace
