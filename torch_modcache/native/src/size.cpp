#include "size.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "errors.h"

namespace modcache::native {
namespace {

constexpr char kUndefined[] = "a size overflows, or is divided by zero";

Index times(Index left, Index right) {
  Index product;
  require(!__builtin_mul_overflow(left, right, &product), kUndefined);
  return product;
}

Index combined_by(Size::Kind kind, Index left, Index right) {
  Index result = 1;
  switch (kind) {
    case Size::Kind::kSum:
      require(!__builtin_add_overflow(left, right, &result), kUndefined);
      return result;
    case Size::Kind::kProduct:
      return times(left, right);
    case Size::Kind::kLargest:
      return std::max(left, right);
    case Size::Kind::kSmallest:
      return std::min(left, right);
    case Size::Kind::kPower:
      require(right >= 0 && right < 64, kUndefined);
      while (right--) result = times(result, left);
      return result;
    default:
      require(right && left != std::numeric_limits<Index>::min(), kUndefined);
      const bool was_rounded_up = left % right && (left < 0) != (right < 0);
      return kind == Size::Kind::kQuotient ? left / right - was_rounded_up : left % right + was_rounded_up * right;
  }
}

double reals_combined_by(Size::Kind kind, double left, double right) {
  if (kind == Size::Kind::kSum) return left + right;
  if (kind == Size::Kind::kProduct) return left * right;
  if (kind == Size::Kind::kLargest) return std::max(left, right);
  if (kind == Size::Kind::kSmallest) return std::min(left, right);
  require(right != 0, kUndefined);
  return left / right;
}

Index rounded_by(Size::Kind kind, double real) {
  require(std::abs(real) < 0x1p62, kUndefined);
  if (kind == Size::Kind::kFloor) return std::floor(real);
  if (kind == Size::Kind::kCeiling) return std::ceil(real);
  return kind == Size::Kind::kTruncated ? std::trunc(real) : std::nearbyint(real);
}

}  // namespace

double Size::real_value(const Index* symbols) const {
  switch (kind) {
    case Kind::kReal:
      return real;
    case Kind::kSquareRoot:
      return std::sqrt(operands[0].real_value(symbols));
    case Kind::kSum:
    case Kind::kProduct:
    case Kind::kLargest:
    case Kind::kSmallest:
    case Kind::kRatio: {
      double result = operands[0].real_value(symbols);
      for (std::size_t n = 1; n < operands.size(); ++n) {
        result = reals_combined_by(kind, result, operands[n].real_value(symbols));
      }
      return result;
    }
    default:
      return value(symbols);
  }
}

Index Size::computed(const Index* symbols) const {
  if (kind == Kind::kSymbol) return symbols[number];
  require(kind < Kind::kRatio, "a size is not an integer");
  if (kind >= Kind::kFloor) return rounded_by(kind, operands[0].real_value(symbols));
  Index result = operands[0].value(symbols);
  for (std::size_t n = 1; n < operands.size(); ++n) result = combined_by(kind, result, operands[n].value(symbols));
  return result;
}

Dims values_of(const std::vector<Size>& sizes, const Index* symbols) {
  Dims values;
  for (const Size& size : sizes) values.push_back(size.value(symbols));
  return values;
}

}  // namespace modcache::native
