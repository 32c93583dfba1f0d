// Brings a tile of a fused step's tensors into a register, and back.
#pragma once

#include "kernels/operands.h"

namespace modcache::native {
namespace {

// Rows of the two innermost loops. A register holds them one after another, and has room for a vector more.
struct TileShape {
  Index rows, columns;

  Index count() const { return rows * columns; }
};

// Where a tile of a value lies. One that is the same throughout the tile is a single vector, with a step of zero.
struct Held {
  const void* data;
  Index step;

  INLINE Vector vector(Index number) const { return load(static_cast<const float*>(data) + number * step); }
  INLINE Index integer(Index position) const { return static_cast<const Index*>(data)[step ? position : 0]; }
  INLINE float number(Index position) const { return static_cast<const float*>(data)[step ? position : 0]; }
};

enum class Truth : std::uint8_t {};

INLINE Vector load(const Truth* address) {
  return widened(reinterpret_cast<const std::uint8_t*>(address)) != 0 ? all_of(1) : Vector{};
}
INLINE void store(Truth* address, Vector x) { *reinterpret_cast<Bytes*>(address) = lowest_bytes((Words)(x != 0) & 1); }

// The processor's own conversion would make zero of a subnormal number, which torch keeps.
INLINE Vector rounded_to_bf16(Vector x) {
  const Words bits = (Words)x;
  return (Vector)(x == x ? (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000 : 0x7fc00000);
}

template <class Number>
INLINE void store_exactly(Number* address, Vector x) {
  if constexpr (std::is_same_v<Number, Bf16>) {
    *reinterpret_cast<Halves*>(address) = __builtin_convertvector((Words)rounded_to_bf16(x) >> 16, Halves);
  } else {
    store(address, x);
  }
}

template <class Number>
INLINE Vector load_some(const Number* address, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(address);
  Number part[kLanes] = {};
  std::memcpy(part, address, count * sizeof(Number));
  return load(part);
}

template <class Number>
INLINE Vector repeated(const Number* address) {
  if constexpr (std::is_same_v<Number, float>) return all_of(*address);
  return all_of(load_some(address, 1)[0]);
}

template <class Number>
Held load_floats(const Number* from, const Index* strides, TileShape tile, float* to) {
  const Index step = tile.columns > 1 ? strides[0] : 0, row_step = tile.rows > 1 ? strides[1] : 0;
  if (!step && !row_step) return store(to, repeated(from)), Held{to, 0};
  if (step == 1 && row_step == tile.columns) tile = {1, tile.count()};
  if (std::is_same_v<Number, float> && step == 1 && tile.rows == 1 && tile.columns % kLanes == 0) return {from, kLanes};
  for (Index row = 0; row < tile.rows; ++row, from += row_step) {
    float* const line = to + row * tile.columns;
    for (Index n = 0; n < tile.columns; n += kLanes) {
      if (step <= 1) {
        store(line + n, step ? load_some(from + n, tile.columns - n) : repeated(from));
        continue;
      }
      Number gathered[kLanes] = {};
      for (Index lane = 0; lane < std::min<Index>(kLanes, tile.columns - n); ++lane)
        gathered[lane] = from[(n + lane) * step];
      store(line + n, load(gathered));
    }
  }
  return {to, kLanes};
}

template <class Integer>
Held load_integers(const Integer* from, const Index* strides, TileShape tile, Index* to) {
  if ((tile.columns == 1 || !strides[0]) && (tile.rows == 1 || !strides[1])) return *to = *from, Held{to, 0};
  for (Index row = 0; row < tile.rows; ++row) {
    for (Index n = 0; n < tile.columns; ++n) to[row * tile.columns + n] = from[row * strides[1] + n * strides[0]];
  }
  return {to, kLanes};
}

template <class Function>
INLINE auto with_element_type(Dtype dtype, const Function& function) {
  switch (dtype) {
    case Dtype::kFloat32:
      return function(float{});
    case Dtype::kBfloat16:
      return function(Bf16{});
    case Dtype::kFloat16:
      return function(Fp16{});
    case Dtype::kBool:
      return function(Truth{});
    case Dtype::kUint8:
      return function(std::uint8_t{});
    case Dtype::kInt8:
      return function(std::int8_t{});
    case Dtype::kInt16:
      return function(std::int16_t{});
    case Dtype::kInt32:
      return function(std::int32_t{});
    default:
      return function(Index{});
  }
}

// `offset` is of the tile's first element.
INLINE Held load_tile(const View& tensor, Index offset, const Index* strides, TileShape tile, void* to) {
  return with_element_type(tensor.dtype, [&](auto element) {
    using Element = decltype(element);
    if constexpr (std::is_integral_v<Element>) {
      return load_integers(tensor.as<Element>() + offset, strides, tile, static_cast<Index*>(to));
    } else {
      return load_floats(tensor.as<Element>() + offset, strides, tile, static_cast<float*>(to));
    }
  });
}

void store_tile(Held value, const View& tensor, Index offset, Index count) {
  with_element_type(tensor.dtype, [&](auto element) {
    using Element = decltype(element);
    Element* const to = tensor.as<Element>() + offset;
    if constexpr (std::is_integral_v<Element>) {
      for (Index n = 0; n < count; ++n) to[n] = static_cast<Element>(value.integer(n));
    } else if (to != value.data) {
      for (Index n = 0; n < count / kLanes; ++n) store_exactly(to + n * kLanes, value.vector(n));
      if (count % kLanes == 0) return;
      Element last[kLanes];
      store_exactly(last, value.vector(count / kLanes));
      std::memcpy(to + count / kLanes * kLanes, last, count % kLanes * sizeof(Element));
    }
  });
}

}  // namespace
}  // namespace modcache::native
