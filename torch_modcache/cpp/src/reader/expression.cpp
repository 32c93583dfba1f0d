#include "reader/expression.h"

#include <algorithm>
#include <cmath>

#include "reader/fields.h"

namespace modcache::detail {
namespace {

using Integer = std::int64_t;

double real(Number number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

void require_defined(bool is_defined) {
  if (!is_defined) throw std::domain_error("a size is undefined or too large");
}

// Keeping well inside 64 bits makes sums and negation safe.
Integer whole(double value) {
  require_defined(std::abs(value) < 0x1p62);
  return static_cast<Integer>(value);
}

Integer whole(Number number) {
  const Integer rounded = whole(real(number));
  return std::holds_alternative<Integer>(number) ? std::get<Integer>(number) : rounded;
}

bool both_whole(Number a, Number b) { return !std::holds_alternative<double>(a) && !std::holds_alternative<double>(b); }

Number times(Number a, Number b) {
  if (!both_whole(a, b)) return real(a) * real(b);
  whole(real(a) * real(b));
  return whole(a) * whole(b);
}

Number power(Number base, Number exponent) {
  if (!both_whole(base, exponent) || real(exponent) < 0) return std::pow(real(base), real(exponent));
  require_defined(real(exponent) < 64);
  Number product = Integer{1};
  for (Integer n = whole(exponent); n > 0; --n) product = times(product, base);
  return product;
}

Number floor_divide(Number a, Number b) {
  require_defined(real(b) != 0);
  if (!both_whole(a, b)) return std::floor(real(a) / real(b));
  const Integer x = whole(a), y = whole(b);
  return x / y - (x % y != 0 && (x < 0) != (y < 0));
}

Number modulo(Number a, Number b) {
  const Number multiple = times(floor_divide(a, b), b);
  return both_whole(a, b) ? Number(whole(a) - whole(multiple)) : Number(real(a) - real(multiple));
}

// clang-format off
const std::map<std::string, Number (*)(Number)> kUnary = {
    {"abs", [](Number a) { return real(a) < 0 ? times(a, Integer{-1}) : a; }},
    {"floor", [](Number a) -> Number { return whole(std::floor(real(a))); }},
    {"ceil", [](Number a) -> Number { return whole(std::ceil(real(a))); }},
    {"trunc", [](Number a) -> Number { return whole(a); }},
    {"round", [](Number a) -> Number { return whole(std::nearbyint(real(a))); }},
    {"float", [](Number a) -> Number { return real(a); }},
    {"sqrt", [](Number a) -> Number { return std::sqrt(real(a)); }},
    {"not", [](Number a) -> Number { return real(a) == 0; }},
};

// Folded from the left over two operands or more.
const std::map<std::string, Number (*)(Number, Number)> kBinary = {
    {"+", [](Number a, Number b) { return both_whole(a, b) ? Number(whole(a) + whole(b)) : real(a) + real(b); }},
    {"*", times},
    {"**", power},
    {"/", [](Number a, Number b) -> Number { require_defined(real(b) != 0); return real(a) / real(b); }},
    {"//", floor_divide},
    {"%", modulo},
    {"max", [](Number a, Number b) { return both_whole(a, b) ? Number(std::max(whole(a), whole(b))) : std::max(real(a), real(b)); }},
    {"min", [](Number a, Number b) { return both_whole(a, b) ? Number(std::min(whole(a), whole(b))) : std::min(real(a), real(b)); }},
    {"==", [](Number a, Number b) -> Number { return real(a) == real(b); }},
    {"!=", [](Number a, Number b) -> Number { return real(a) != real(b); }},
    {"<", [](Number a, Number b) -> Number { return real(a) < real(b); }},
    {"<=", [](Number a, Number b) -> Number { return real(a) <= real(b); }},
    {">", [](Number a, Number b) -> Number { return real(a) > real(b); }},
    {">=", [](Number a, Number b) -> Number { return real(a) >= real(b); }},
    {"and", [](Number a, Number b) -> Number { return real(a) != 0 && real(b) != 0; }},
    {"or", [](Number a, Number b) -> Number { return real(a) != 0 || real(b) != 0; }},
};
// clang-format on

}  // namespace

Expression Expression::parse(const Json& data, int depth) {
  if (data.is_boolean()) return {data.get<bool>(), "", {}};
  if (data.is_number_integer()) return {data.get<Integer>(), "", {}};
  if (data.is_number_float()) return {data.get<double>(), "", {}};
  if (data.is_string()) return {false, data.get<std::string>(), {}};
  Expression call{false, as_text(as_list(data, "operands", 2)[0], "operator"), {}};
  require(depth < kDeepestNesting && (data.size() == 2 ? kUnary.count(call.name) : kBinary.count(call.name)), "size");
  for (std::size_t n = 1; n < data.size(); ++n) call.operands.push_back(parse(data[n], depth + 1));
  return call;
}

Number Expression::evaluate(const Sizes& sizes) const {
  if (name.empty()) return number;
  if (is_symbol()) {
    require_defined(sizes.count(name));
    return sizes.at(name);
  }
  Number result = operands[0].evaluate(sizes);
  if (operands.size() == 1) return kUnary.at(name)(result);
  for (std::size_t n = 1; n < operands.size(); ++n) result = kBinary.at(name)(result, operands[n].evaluate(sizes));
  return result;
}

Integer Expression::integer(const Sizes& sizes) const { return whole(evaluate(sizes)); }

bool Expression::holds(const Sizes& sizes) const {
  try {
    return real(evaluate(sizes)) != 0;
  } catch (const std::domain_error&) {
    return false;
  }
}

bool Expression::uses_only(const Sizes& sizes) const {
  if (is_symbol()) return sizes.count(name);
  return std::all_of(operands.begin(), operands.end(), [&](const auto& operand) { return operand.uses_only(sizes); });
}

std::string Expression::shown(bool nested) const {
  if (name.empty()) return std::visit([](auto value) { return Json(value).dump(); }, number);
  if (is_symbol()) return name;
  const bool is_function = operands.size() == 1 || name == "max" || name == "min";
  std::string text;
  for (const Expression& operand : operands) {
    text += (text.empty() ? "" : is_function ? ", " : " " + name + " ") + operand.shown(!is_function);
  }
  return is_function ? name + "(" + text + ")" : nested ? "(" + text + ")" : text;
}

std::vector<Integer> integers(const std::vector<Expression>& expressions, const Sizes& sizes) {
  std::vector<Integer> values;
  values.reserve(expressions.size());
  for (const Expression& expression : expressions) values.push_back(expression.integer(sizes));
  return values;
}

bool all_hold(const std::vector<Expression>& conditions, const Sizes& sizes) {
  return std::all_of(conditions.begin(), conditions.end(), [&](const auto& one) { return one.holds(sizes); });
}

}  // namespace modcache::detail
