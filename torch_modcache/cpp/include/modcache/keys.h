// Keys, in the text form that `torch-modcache keygen` writes.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <string_view>

namespace modcache {

using KeyBytes = std::array<std::uint8_t, 32>;

// A random key, or a customer's private key. Its bytes are wiped when it goes.
struct Key {
  static Key from_text(std::string_view text);
  static Key from_file(const std::filesystem::path& path);
  // $TORCH_MODCACHE_KEY, which holds the text or a file's path.
  static Key from_environment();

  ~Key();

  KeyBytes bytes{};
  bool is_private = false;
};

// A vendor's public key.
struct VerifyKey {
  static VerifyKey from_text(std::string_view text);
  static VerifyKey from_file(const std::filesystem::path& path);

  KeyBytes bytes{};
};

}  // namespace modcache
