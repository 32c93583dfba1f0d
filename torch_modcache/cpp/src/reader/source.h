// Where the encrypted bytes come from.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace modcache::detail {

struct Source {
  static Source of_file(const std::filesystem::path& path);
  static Source of_bytes(std::string_view bytes);

  std::string read(std::uint64_t offset, std::size_t length) const;

  std::uint64_t size;
  // Always a copy: a mapped file could shrink, or change between the check and the use. Safe in several threads.
  std::function<void(char* target, std::uint64_t offset, std::size_t length)> read_into;
};

// For a message. The path may be a key that was passed in the wrong place.
std::string safe_to_show(const std::filesystem::path& path);

}  // namespace modcache::detail
