// The few things that are needed of OpenSSL.
#pragma once

#include <openssl/types.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "modcache/keys.h"

namespace modcache::detail {

std::string sha256(std::string_view data);
Key derive(const Key& secret, std::string_view info, std::string_view salt);
bool mac_matches(const Key& key, std::string_view data, std::string_view mac);
bool signature_matches(std::string_view signer, std::string_view statement, std::string_view signature);

// Of an X25519 key.
std::string public_key_of(const Key& private_key);
// A key that HPKE has wrapped in its base mode (RFC 9180), which OpenSSL has only from 3.2 on.
std::optional<Key> unwrap_with_hpke(const Key& private_key, std::string_view wrapped, std::string_view info);

// AES-256-GCM. What `update` writes must not be used unless `finish` returns true.
class Decryptor {
 public:
  static constexpr std::size_t kTagBytes = 16;

  explicit Decryptor(const Key& key);
  void start(std::string_view nonce);
  void update(std::string_view sealed, void* plain);
  bool finish(std::string_view tag);

 private:
  std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> context_;
};

}  // namespace modcache::detail
