// An integer of a program, which may depend on the sizes of the call: 3, s0, or (* s0 (+ s1 1)).
// Inside a rounding, as in (floor (* s0 1.5)), the arithmetic is that of Python's floats.
#pragma once

#include <vector>

#include "tensor.h"

namespace modcache::native {

struct Size {
  enum class Kind {
    kConstant,
    kSymbol,
    kSum,
    kProduct,
    kQuotient,
    kRemainder,
    kLargest,
    kSmallest,
    kPower,
    kFloor,
    kCeiling,
    kTruncated,
    kNearest,
    // These stand only inside a rounding.
    kRatio,
    kSquareRoot,
    kReal,
  };

  // Division rounds down, as in Python. It throws on overflow, and on a division by zero.
  Index value(const Index* symbols) const { return kind == Kind::kConstant ? number : computed(symbols); }

  Kind kind = Kind::kConstant;
  Index number = 0;  // the constant, or which symbol
  std::vector<Size> operands;
  double real = 0;

 private:
  Index computed(const Index* symbols) const;
  double real_value(const Index* symbols) const;
};

Dims values_of(const std::vector<Size>& sizes, const Index* symbols);

}  // namespace modcache::native
