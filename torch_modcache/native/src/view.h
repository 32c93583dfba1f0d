// A tensor as steps and kernels see it: where its numbers lie, and no word of who owns them.
#pragma once

#include <cstdint>

namespace modcache::native {

using Index = std::int64_t;

constexpr int kMostDims = 12;
// Far more than any memory holds, and small enough that no offset in bytes can overflow.
constexpr Index kMostElements = Index{1} << 48;

// Torch's own numbers. A tensor of any other dtype can only pass from one of torch's operators to the next.
enum class Dtype : std::int32_t {
  kUint8 = 0,
  kInt8 = 1,
  kInt16 = 2,
  kInt32 = 3,
  kInt64 = 4,
  kFloat16 = 5,
  kFloat32 = 6,
  kFloat64 = 7,
  kBool = 11,
  kBfloat16 = 15,
};

// Zero for a dtype that is not listed.
constexpr Index bytes_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::kUint8:
    case Dtype::kInt8:
    case Dtype::kBool:
      return 1;
    case Dtype::kInt16:
    case Dtype::kFloat16:
    case Dtype::kBfloat16:
      return 2;
    case Dtype::kInt32:
    case Dtype::kFloat32:
      return 4;
    case Dtype::kInt64:
    case Dtype::kFloat64:
      return 8;
  }
  return 0;
}

// Whether kernels compute with it in float32.
constexpr bool is_float(Dtype dtype) {
  return dtype == Dtype::kFloat32 || dtype == Dtype::kBfloat16 || dtype == Dtype::kFloat16;
}

constexpr bool is_integer(Dtype dtype) { return dtype >= Dtype::kUint8 && dtype <= Dtype::kInt64; }

constexpr Index pieces(Index total, Index size) { return (total + size - 1) / size; }
constexpr Index rounded_up(Index total, Index size) { return pieces(total, size) * size; }

struct View {
  char* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int rank = 0;
  Index sizes[kMostDims] = {}, strides[kMostDims] = {};

  template <class Number>
  Number* as() const {
    return reinterpret_cast<Number*>(data);
  }

  Index count() const {
    Index count = 1;
    for (int dim = 0; dim < rank; ++dim) count *= sizes[dim];
    return count;
  }

  bool is_contiguous() const {
    Index expected = 1;
    for (int dim = rank; dim-- > 0; expected *= sizes[dim]) {
      if (sizes[dim] != 1 && strides[dim] != expected) return count() == 0;
    }
    return true;
  }
};

}  // namespace modcache::native
