// With AVX-512, a part of a vector is read or written in one instruction. isa/vectors.h has the general way.
#pragma once

namespace modcache::native {
namespace {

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

}  // namespace
}  // namespace modcache::native
