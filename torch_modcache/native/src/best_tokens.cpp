#include "best_tokens.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "errors.h"

namespace modcache::native {
namespace {

// From a float's bits, an integer that is ordered as argmax orders floats: the zeros are equal, and so are all NaNs.
// It takes a number or a vector.
template <class Bits, class Number>
Number rank_of(Number bits, Bits infinity) {
  constexpr Bits kLargest = std::numeric_limits<Bits>::max();
  const Number magnitude = bits & kLargest;
  return magnitude > infinity ? kLargest : bits < 0 ? Number(-magnitude) : magnitude;
}

template <class Bits>
Index best_among(const Bits* scores, Index count, Bits infinity) {
  typedef Bits Vector __attribute__((vector_size(16)));
  constexpr Index kLanes = sizeof(Vector) / sizeof(Bits), kBlock = 128;
  Index best = 0;
  Bits best_rank = rank_of(scores[0], infinity);
  const auto has_a_better = [&](const Bits* block) {
    Vector are_better{}, bits;
    for (Index n = 0; n < kBlock; n += kLanes) {
      std::memcpy(&bits, block + n, sizeof(bits));
      are_better |= rank_of(bits, infinity) > best_rank;
    }
    const Vector none{};
    return std::memcmp(&are_better, &none, sizeof(none)) != 0;
  };
  for (Index start = 0; start < count; start += kBlock) {
    if (start + kBlock <= count && !has_a_better(scores + start)) continue;
    for (Index n = start; n < std::min(start + kBlock, count); ++n) {
      if (const Bits rank = rank_of(scores[n], infinity); rank > best_rank) best = n, best_rank = rank;
    }
  }
  return best;
}

}  // namespace

void find_best_tokens(const View& logits, Index* tokens, Index rows) {
  const int last = logits.rank - 1;
  require((last == 1 || last == 2) && is_float(logits.dtype) && logits.count() && logits.sizes[0] == rows &&
              logits.strides[last] == 1,
          "the library cannot read these logits");
  const Index vocabulary = logits.sizes[last], start = last == 2 ? (logits.sizes[1] - 1) * logits.strides[1] : 0;
  for (Index row = 0; row < rows; ++row) {
    const Index offset = start + row * logits.strides[0];
    if (logits.dtype == Dtype::kFloat32) {
      tokens[row] = best_among<std::int32_t>(logits.as<std::int32_t>() + offset, vocabulary, 0x7f800000);
    } else {
      const std::int16_t infinity = logits.dtype == Dtype::kBfloat16 ? 0x7f80 : 0x7c00;
      tokens[row] = best_among(logits.as<std::int16_t>() + offset, vocabulary, infinity);
    }
  }
}

}  // namespace modcache::native
