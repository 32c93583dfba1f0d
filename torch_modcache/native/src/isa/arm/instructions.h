// The special instructions of 64-bit Arm, with the meanings that isa/x86/instructions.h gives them.
#pragma once

#include <arm_neon.h>

#include "isa/lanes.h"

// Starts the assembly of an optional instruction. No compiler flag names those, so the compiler uses none by itself.
#define OPTIONAL ".arch armv8.2-a+dotprod+i8mm+bf16\n"

namespace modcache::native {
namespace {

INLINE void keep_in_register(Vector& x) { asm("" : "+w"(x)); }

// The processor's own maximum would give a NaN bound too.
INLINE Vector at_least(Vector x, Vector bound) { return x < bound ? bound : x; }
INLINE Vector at_most(Vector x, Vector bound) { return x > bound ? bound : x; }

INLINE Vector root_of(Vector x) { return (Vector)vsqrtq_f32((float32x4_t)x); }

INLINE Words widened(Halves halves) { return (Words)vmovl_u16((uint16x4_t)halves); }
INLINE Words widened(const std::uint8_t* bytes) {
  return (Words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(word_at(bytes)))));
}

INLINE Bytes lowest_bytes(Words words) {
  const uint16x4_t halves = vmovn_u32((uint32x4_t)words);
  return (Bytes)vget_lane_u32((uint32x2_t)vmovn_u16(vcombine_u16(halves, halves)), 0);
}

INLINE Vector looked_up(Vector x, Integers places) {
  return (Vector)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)((places & 3) * 0x04040404 + 0x03020100));
}

#ifdef HAS_BF16
INLINE Halves to_bf16(Vector x) {
  uint16x4_t halves;
  asm(OPTIONAL "bfcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(x));
  return (Halves)halves;
}
#endif

INLINE Vector load(const Fp16* address) {
  return (Vector)vcvt_f32_f16((float16x4_t) * reinterpret_cast<const Halves*>(address));
}
INLINE void store(Fp16* address, Vector x) {
  *reinterpret_cast<Halves*>(address) = (Halves)vcvt_f16_f32((float32x4_t)x);
}

INLINE void store(std::uint8_t* address, const Vector (&four)[4]) {
  uint16x4_t halves[4];
  UNROLLED for (int v = 0; v < 4; ++v) halves[v] = vqmovn_u32(vcvtq_u32_f32((float32x4_t)four[v]));
  const uint16x8_t low = vcombine_u16(halves[0], halves[1]), high = vcombine_u16(halves[2], halves[3]);
  vst1q_u8(address, vcombine_u8(vqmovn_u16(low), vqmovn_u16(high)));
}

}  // namespace
}  // namespace modcache::native
