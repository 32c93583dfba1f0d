#include "modcache/keys.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "modcache/errors.h"
#include "reader/bytes.h"
#include "reader/crypto.h"
#include "reader/source.h"

namespace modcache {
namespace {

constexpr std::size_t kLongestKeyFile = 4096, kKeyDigits = 64, kChecksumDigits = 8;

// Without the spaces and quotes that editors and environment files put around it.
std::string_view trimmed(std::string_view text) {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF", spaces = " \t\r\n\v\f";
  if (detail::starts_with(text, byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(spaces)));
  text = text.substr(0, text.find_last_not_of(spaces) + 1);
  const bool is_quoted = text.size() > 1 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'');
  return is_quoted ? trimmed(text.substr(1, text.size() - 2)) : text;
}

std::filesystem::path key_file_at(const std::filesystem::path& given) {
  std::error_code ignored;
  if (std::filesystem::exists(given, ignored)) return given;
  const std::string path(trimmed(given.native()));
  const char* const home = std::getenv("HOME");
  return home && detail::starts_with(path, "~/") ? home + path.substr(1) : path;
}

// No message repeats the text.
Key parse_key(std::string_view text, std::string label, const std::string& origin) {
  if (text.find('\0') != text.npos) throw WrongKeyError(origin + " is no key: it is not text in UTF-8");
  text = trimmed(text);
  if (label == "key" && detail::starts_with(text, "modcache-private-")) label = "private";
  const std::string prefix = "modcache-" + label + "-";
  const bool well_formed =
      detail::starts_with(text, prefix) && text.size() == prefix.size() + kKeyDigits + kChecksumDigits;
  auto digits = well_formed ? detail::from_hex(text.substr(prefix.size())) : std::nullopt;
  if (!digits) {
    throw WrongKeyError(origin + " is no key: it should be one line of UTF-8 that starts with " + prefix +
                        " and ends in 72 hex digits");
  }
  Key key{{}, label == "private"};
  KeyBytes& bytes = key.bytes;
  std::copy_n(digits->begin(), bytes.size(), bytes.begin());
  OPENSSL_cleanse(digits->data(), bytes.size());
  if (!detail::starts_with(detail::sha256(text.substr(0, prefix.size() + kKeyDigits)), digits->substr(bytes.size()))) {
    throw WrongKeyError(origin + " is no key: it fails its checksum, so it was copied wrongly");
  }
  return key;
}

Key read_key(const std::filesystem::path& path, const std::string& label) {
  std::ifstream file(key_file_at(path), std::ios::binary);
  if (!file) throw WrongKeyError("there is no key file " + detail::safe_to_show(path));
  const auto wipe = [](char* text) { OPENSSL_clear_free(text, kLongestKeyFile); };
  const std::unique_ptr<char, decltype(wipe)> text(static_cast<char*>(OPENSSL_zalloc(kLongestKeyFile)), wipe);
  file.read(text.get(), kLongestKeyFile);
  return parse_key({text.get(), static_cast<std::size_t>(file.gcount())}, label, "the file " + path.string());
}

}  // namespace

Key Key::from_text(std::string_view text) { return parse_key(text, "key", "the key text"); }

Key Key::from_file(const std::filesystem::path& path) { return read_key(path, "key"); }

Key Key::from_environment() {
  const char* value = std::getenv("TORCH_MODCACHE_KEY");
  if (!value || !*value) throw WrongKeyError("$TORCH_MODCACHE_KEY is not set");
  std::error_code ignored;
  return std::filesystem::exists(key_file_at(value), ignored) ? from_file(value)
                                                              : parse_key(value, "key", "$TORCH_MODCACHE_KEY");
}

Key::~Key() { OPENSSL_cleanse(bytes.data(), bytes.size()); }

VerifyKey VerifyKey::from_text(std::string_view text) { return {parse_key(text, "verify", "the key text").bytes}; }

VerifyKey VerifyKey::from_file(const std::filesystem::path& path) { return {read_key(path, "verify").bytes}; }

}  // namespace modcache
