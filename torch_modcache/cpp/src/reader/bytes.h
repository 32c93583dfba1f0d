// Bytes travel as strings and views of them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "modcache/keys.h"

namespace modcache::detail {

inline std::string_view view_of(const KeyBytes& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline std::uint64_t little_endian(std::string_view bytes) {
  std::uint64_t value = 0;
  for (auto byte = bytes.rbegin(); byte != bytes.rend(); ++byte) value = value << 8 | static_cast<std::uint8_t>(*byte);
  return value;
}

inline bool starts_with(std::string_view text, std::string_view start) { return text.substr(0, start.size()) == start; }

// Lower case only.
inline std::optional<std::string> from_hex(std::string_view text) {
  constexpr std::string_view digits = "0123456789abcdef";
  if (text.size() % 2 || text.find_first_not_of(digits) != text.npos) return std::nullopt;
  std::string bytes(text.size() / 2, '\0');
  for (std::size_t n = 0; n < bytes.size(); ++n) {
    bytes[n] = static_cast<char>(digits.find(text[2 * n]) << 4 | digits.find(text[2 * n + 1]));
  }
  return bytes;
}

}  // namespace modcache::detail
