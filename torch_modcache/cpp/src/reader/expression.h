// Sizes as data: a number, a symbol, or an operator with operands. They have Python's meaning.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <variant>
#include <vector>

namespace modcache::detail {

using Sizes = std::map<std::string, std::int64_t>;
using Number = std::variant<bool, std::int64_t, double>;

struct Expression {
  static Expression parse(const nlohmann::json& data, int depth = 0);

  // Throws std::domain_error where the result is undefined or too large, or a symbol has no value.
  Number evaluate(const Sizes& sizes) const;
  std::int64_t integer(const Sizes& sizes) const;
  bool holds(const Sizes& sizes) const;
  bool uses_only(const Sizes& sizes) const;
  bool is_symbol() const { return operands.empty() && !name.empty(); }
  std::string shown(bool nested = false) const;

  Number number;
  std::string name;  // of the symbol or the operator
  std::vector<Expression> operands;
};

std::vector<std::int64_t> integers(const std::vector<Expression>& expressions, const Sizes& sizes);
bool all_hold(const std::vector<Expression>& conditions, const Sizes& sizes);

}  // namespace modcache::detail
