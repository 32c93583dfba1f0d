// Reads the JSON in a file as strictly as it was written.
#pragma once

#include <nlohmann/json.hpp>

#include "modcache/errors.h"
#include "reader/bytes.h"

namespace modcache::detail {

using Json = nlohmann::json;

// Bounds every recursion over a file's contents.
constexpr int kDeepestNesting = 100;

inline void require(bool holds, const std::string& what) {
  if (!holds) throw DamagedFileError("the file's " + what + " is malformed");
}

inline Json parse_object(std::string_view text, const std::string& what) {
  // The parser would skip a byte order mark, and stop at a zero byte.
  require(!starts_with(text, "\xEF") && text.find('\0') == text.npos, what);
  Json value = Json::parse(text, nullptr, false);
  require(value.is_object(), what);
  return value;
}

// Null if it is absent.
inline const Json& field(const Json& object, const std::string& name) {
  static const Json absent;
  require(object.is_object(), "holder of " + name);
  const auto found = object.find(name);
  return found == object.end() ? absent : *found;
}

inline const Json& as_list(const Json& value, const std::string& what, std::size_t least = 0,
                           std::size_t most = SIZE_MAX) {
  require(value.is_array() && least <= value.size() && value.size() <= most, "list of " + what);
  return value;
}

inline std::uint64_t as_integer(const Json& value, const std::string& what, std::uint64_t least, std::uint64_t most) {
  if (!value.is_number_integer() || value.get<std::uint64_t>() < least || value.get<std::uint64_t>() > most) {
    throw DamagedFileError("the file's " + what + " should be a whole number from " + std::to_string(least) + " to " +
                           std::to_string(most));
  }
  return value.get<std::uint64_t>();
}

inline std::string as_text(const Json& value, const std::string& what) {
  require(value.is_string(), what);
  return value.get<std::string>();
}

inline std::string as_bytes(const Json& value, const std::string& what, std::size_t length) {
  const auto bytes = from_hex(as_text(value, what));
  require(bytes && bytes->size() == length, what);
  return *bytes;
}

template <typename Read>
auto each(const Json& list, const std::string& what, Read read) {
  std::vector<decltype(read(list))> items;
  for (const Json& item : as_list(list, what)) items.push_back(read(item));
  return items;
}

}  // namespace modcache::detail
