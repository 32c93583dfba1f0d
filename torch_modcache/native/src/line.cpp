#include "line.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <locale>
#include <sstream>

#include "errors.h"

namespace modcache::native {
namespace {

constexpr int kDeepestSize = 32;

Index integer_in(std::string_view text, Index least, Index most) {
  Index number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  require(error == std::errc() && end == text.data() + text.size(), "an integer is expected");
  require(least <= number && number <= most, "a number is out of range");
  return number;
}

}  // namespace

std::string_view Line::peek() {
  rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size()));
  return rest_.substr(0, std::max<std::size_t>(rest_.find_first_of(" ()[]"), 1));
}

std::string_view Line::word() {
  const std::string_view next = peek();
  require(!next.empty(), "the line ends too early");
  rest_.remove_prefix(next.size());
  return next;
}

bool Line::skip(std::string_view wanted) { return peek() == wanted && !word().empty(); }

void Line::expect(std::string_view wanted) {
  if (!skip(wanted)) refuse('"' + std::string(wanted) + "\" is expected");
}

int Line::choice(std::initializer_list<std::string_view> names) {
  const auto found = std::find(names.begin(), names.end(), word());
  require(found != names.end(), "a word is unknown");
  return found - names.begin();
}

Index Line::integer(Index least, Index most) { return integer_in(word(), least, most); }

double Line::real() {
  if (skip("nan")) return std::numeric_limits<double>::quiet_NaN();
  if (skip("inf")) return std::numeric_limits<double>::infinity();
  if (skip("-inf")) return -std::numeric_limits<double>::infinity();
  std::istringstream stream{std::string(word())};
  stream.imbue(std::locale::classic());
  double number;
  require(stream >> number && stream.eof(), "a number is expected");
  return number;
}

Dtype Line::dtype() {
  constexpr Dtype kDtypes[] = {Dtype::kUint8,   Dtype::kInt8,    Dtype::kInt16,   Dtype::kInt32, Dtype::kInt64,
                               Dtype::kFloat16, Dtype::kFloat32, Dtype::kFloat64, Dtype::kBool,  Dtype::kBfloat16};
  return kDtypes[choice(
      {"uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "bool", "bfloat16"})];
}

Size Line::size(int depth) {
  Size read;
  if (skip("(")) {
    require(depth < kDeepestSize, "a size is nested too deeply");
    const int name = choice({"+", "*", "//", "%", "max", "min", "**", "floor", "ceil", "trunc", "round", "/", "sqrt"});
    read.kind = Size::Kind(static_cast<int>(Size::Kind::kSum) + name);
    do read.operands.push_back(size(depth + 1));
    while (!skip(")"));
  } else if (depth && peek().find_first_of(".e") != std::string_view::npos) {
    read.kind = Size::Kind::kReal, read.real = real();
  } else if (const std::string_view text = word(); text[0] == 's') {
    read.kind = Size::Kind::kSymbol, read.number = integer_in(text.substr(1), 0, symbol_count_ - 1);
  } else {
    read.number = integer_in(text, std::numeric_limits<Index>::min(), std::numeric_limits<Index>::max());
  }
  return read;
}

std::vector<Size> Line::sizes() {
  std::vector<Size> read;
  for (expect("["); !skip("]");) read.push_back(size());
  require(read.size() <= kMostDims, "there are too many dimensions");
  return read;
}

void Line::read_results() {
  while (!skip("=")) {
    writes.push_back(known_values_ + writes.size());
    expect("%" + std::to_string(writes.back()));
  }
}

Slot Line::result() const {
  require(writes.size() == 1, "this step has one result");
  return writes[0];
}

Slot Line::value() {
  const std::string_view text = word();
  require(text[0] == '%', "a value is expected");
  reads.push_back(integer_in(text.substr(1), 0, known_values_ - 1));
  return reads.back();
}

Slot Line::optional_value() { return skip("_") ? kNoSlot : value(); }

std::vector<Slot> Line::values() {
  std::vector<Slot> read;
  for (expect("["); !skip("]");) read.push_back(value());
  return read;
}

}  // namespace modcache::native
