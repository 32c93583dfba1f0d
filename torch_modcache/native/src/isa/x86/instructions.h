// The special instructions of x86-64. They are written as assembly, since reading <immintrin.h> takes longer than the
// rest of a build.
#pragma once

#include "isa/lanes.h"

namespace modcache::native {
namespace {

INLINE void keep_in_register(Vector& x) { asm("" : "+v"(x)); }

// Both give `x` if either operand is NaN.
INLINE Vector at_least(Vector x, Vector bound) {
  asm("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound));
  return x;
}
INLINE Vector at_most(Vector x, Vector bound) {
  asm("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound));
  return x;
}

INLINE Vector root_of(Vector x) {
  asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
  return x;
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

#ifdef HAS_BF16
INLINE Halves to_bf16(Vector x) {
  Halves halves;
  asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(x));
  return halves;
}
#endif

INLINE Vector load(const Fp16* address) {
  Vector x;
  asm("vcvtph2ps %1, %0" : "=v"(x) : "m"(*reinterpret_cast<const Halves*>(address)));
  return x;
}
INLINE void store(Fp16* address, Vector x) {
  asm("vcvtps2ph $0, %1, %0" : "=m"(*reinterpret_cast<Halves*>(address)) : "v"(x));
}

// It rounds down, and the values must fit.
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

}  // namespace
}  // namespace modcache::native
