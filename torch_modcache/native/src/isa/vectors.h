// All that the kernels do with vectors, whatever the architecture.
#pragma once

#ifdef __aarch64__
#include "isa/arm/instructions.h"
#else
#include "isa/x86/instructions.h"
#endif

namespace modcache::native {
namespace {

// As torch's maximum and minimum.
INLINE Vector larger_or_nan(Vector x, Vector y) { return y == y ? at_least(x, y) : y; }
INLINE Vector smaller_or_nan(Vector x, Vector y) { return y == y ? at_most(x, y) : y; }

INLINE float sum_of(Vector x) {
  return combined(x, [](Vector a, Vector b) { return a + b; })[0];
}
INLINE float largest_of(Vector x) {
  return combined(x, [](Vector a, Vector b) { return at_least(a, b); })[0];
}

#ifndef HAS_BF16
INLINE Halves to_bf16(Vector x) {
  const Words bits = (Words)x, nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? nearest : 0x7fc0, Halves);
}
#endif

INLINE Vector load(const Bf16* address) { return (Vector)(widened(*reinterpret_cast<const Halves*>(address)) << 16); }
INLINE void store(Bf16* address, Vector x) { *reinterpret_cast<Halves*>(address) = to_bf16(x); }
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

}  // namespace
}  // namespace modcache::native

#if defined(__AVX512F__) && !defined(MODCACHE_SEPARATE_BLOCKS)  // a sanitizer sees no access that is in assembly
#include "isa/x86/masks.h"
#endif
