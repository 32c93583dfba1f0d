// An integer of a program, which may depend on the sizes of the call: 3, s0, or (* s0 (+ s1 1)).
#pragma once

#include <vector>

#include "tensor.h"

namespace modcache::native {

struct Size {
  enum class Kind { kConstant, kSymbol, kSum, kProduct, kQuotient, kRemainder, kLargest, kSmallest, kPower };

  // Division rounds down, as in Python. It throws on overflow, and on a division by zero.
  Index value(const Index* symbols) const { return kind == Kind::kConstant ? number : computed(symbols); }

  Kind kind = Kind::kConstant;
  Index number = 0;  // the constant, or which symbol
  std::vector<Size> operands;

 private:
  Index computed(const Index* symbols) const;
};

Dims values_of(const std::vector<Size>& sizes, const Index* symbols);

}  // namespace modcache::native
