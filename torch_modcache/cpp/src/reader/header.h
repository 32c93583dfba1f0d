// The container's header. docs/format.md specifies it.
#pragma once

#include <optional>
#include <vector>

#include "reader/source.h"

namespace modcache::detail {

struct Recipient {
  std::string type, salt, wrapped;
};

struct Signature {
  std::string signer, body, signature;
};

struct Header {
  static constexpr std::size_t kMacBytes = 32;

  // Checks every length against its cap and the file's size. Nothing in the result is authenticated yet.
  static Header read(const Source& source);

  std::string bytes;  // as read, with the MAC
  std::string terms_digest;
  bool is_model = false;
  std::uint64_t created = 0;  // in milliseconds
  std::optional<std::uint64_t> expires;
  std::vector<std::uint64_t> lengths;
  std::vector<Recipient> recipients;
  std::optional<Signature> signature;
};

}  // namespace modcache::detail
