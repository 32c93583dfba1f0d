// Reads one line of a program, word by word, and refuses whatever is out of range.
#pragma once

#include <string_view>
#include <vector>

#include "size.h"

namespace modcache::native {

using Slot = int;  // the number of a value in its program
constexpr Slot kNoSlot = -1;

class Line {
 public:
  Line(std::string_view text, Slot known_values, Index symbol_count)
      : rest_(text), known_values_(known_values), symbol_count_(symbol_count) {}

  bool is_at_end() { return peek().empty(); }
  std::string_view peek();
  std::string_view word();
  // Takes the word if it comes next.
  bool skip(std::string_view word);
  void expect(std::string_view word);
  // The position of the next word among the names.
  int choice(std::initializer_list<std::string_view> names);

  Index integer(Index least, Index most);
  bool flag() { return integer(0, 1); }
  double real();
  Dtype dtype();
  Size size(int depth = 0);
  std::vector<Size> sizes();  // in square brackets

  // Reads the "%5 %6 =" with which a step begins.
  void read_results();
  // Of a step that has exactly one.
  Slot result() const;
  Slot value();
  Slot optional_value();       // "_" is none
  std::vector<Slot> values();  // in square brackets

  std::vector<Slot> reads, writes;

 private:
  std::string_view rest_;
  Slot known_values_;
  Index symbol_count_;
};

}  // namespace modcache::native
