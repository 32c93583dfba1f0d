#include "reader/crypto.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/kdf.h>

#include "modcache/errors.h"
#include "reader/bytes.h"

namespace modcache::detail {
namespace {

const unsigned char* unsigned_data(std::string_view bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

int length_of(std::string_view bytes) { return static_cast<int>(bytes.size()); }

void require_success(bool succeeded) {
  if (!succeeded) throw Error("OpenSSL failed, or lacks an algorithm");
}

template <typename T>
std::unique_ptr<T, void (*)(T*)> owned(T* object, void (*release)(T*)) {
  require_success(object);
  return {object, release};
}

// HPKE's labelled HKDF. Each result is one block at most.
struct Labelled {
  std::string suite;

  Key extract(std::string_view salt, const std::string& label, std::string_view secret) const {
    return hmac(salt, "HPKE-v1" + suite + label + std::string(secret));
  }
  Key expand(const Key& key, const std::string& label, const std::string& info, char length) const {
    return hmac(view_of(key.bytes), std::string{'\0', length} + "HPKE-v1" + suite + label + info + '\1');
  }

  static Key hmac(std::string_view key, std::string data) {
    Key result;
    const bool succeeded = HMAC(EVP_sha256(), key.empty() ? "" : key.data(), length_of(key), unsigned_data(data),
                                data.size(), result.bytes.data(), nullptr);
    OPENSSL_cleanse(data.data(), data.size());
    require_success(succeeded);
    return result;
  }
};

auto x25519_key(const Key& key) {
  return owned(EVP_PKEY_new_raw_private_key(EVP_PKEY_X25519, nullptr, key.bytes.data(), sizeof(KeyBytes)),
               EVP_PKEY_free);
}

}  // namespace

std::string public_key_of(const Key& private_key) {
  KeyBytes bytes;
  std::size_t length = bytes.size();
  require_success(EVP_PKEY_get_raw_public_key(x25519_key(private_key).get(), bytes.data(), &length) == 1);
  return std::string(view_of(bytes));
}

std::optional<Key> unwrap_with_hpke(const Key& private_key, std::string_view wrapped, std::string_view info) {
  constexpr std::size_t kSize = sizeof(KeyBytes);
  constexpr char kNonceBytes = 12;
  const auto own = x25519_key(private_key);
  const auto sender =
      owned(EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, nullptr, unsigned_data(wrapped), kSize), EVP_PKEY_free);
  const auto context = owned(EVP_PKEY_CTX_new(own.get(), nullptr), EVP_PKEY_CTX_free);
  Key agreed, unwrapped;
  std::size_t length = kSize;
  if (EVP_PKEY_derive_init(context.get()) <= 0 || EVP_PKEY_derive_set_peer(context.get(), sender.get()) <= 0 ||
      EVP_PKEY_derive(context.get(), agreed.bytes.data(), &length) <= 0)
    return std::nullopt;

  // The numbers stand for X25519, HKDF-SHA256 and AES-256-GCM.
  const Labelled kem{{"KEM\x00\x20", 5}}, hpke{{"HPKE\x00\x20\x00\x01\x00\x02", 10}};
  const std::string both_keys = std::string(wrapped.substr(0, kSize)) + public_key_of(private_key);
  const Key shared = kem.expand(kem.extract("", "eae_prk", view_of(agreed.bytes)), "shared_secret", both_keys, kSize);
  std::string schedule(1, '\0');
  schedule += view_of(hpke.extract("", "psk_id_hash", "").bytes);
  schedule += view_of(hpke.extract("", "info_hash", info).bytes);
  const Key secret = hpke.extract(view_of(shared.bytes), "secret", "");
  Decryptor cipher(hpke.expand(secret, "key", schedule, kSize));
  cipher.start(view_of(hpke.expand(secret, "base_nonce", schedule, kNonceBytes).bytes));
  cipher.update(wrapped.substr(kSize, kSize), unwrapped.bytes.data());
  return cipher.finish(wrapped.substr(2 * kSize)) ? std::optional(unwrapped) : std::nullopt;
}

std::string sha256(std::string_view data) {
  unsigned char digest[32];
  require_success(EVP_Digest(data.data(), data.size(), digest, nullptr, EVP_sha256(), nullptr));
  return {std::begin(digest), std::end(digest)};
}

Key derive(const Key& secret, std::string_view info, std::string_view salt) {
  Key derived;
  std::size_t length = derived.bytes.size();
  const auto context = owned(EVP_PKEY_CTX_new_id(EVP_PKEY_HKDF, nullptr), EVP_PKEY_CTX_free);
  require_success(EVP_PKEY_derive_init(context.get()) > 0 &&
                  EVP_PKEY_CTX_set_hkdf_md(context.get(), EVP_sha256()) > 0 &&
                  EVP_PKEY_CTX_set1_hkdf_key(context.get(), secret.bytes.data(), sizeof(KeyBytes)) > 0 &&
                  EVP_PKEY_CTX_set1_hkdf_salt(context.get(), unsigned_data(salt), length_of(salt)) > 0 &&
                  EVP_PKEY_CTX_add1_hkdf_info(context.get(), unsigned_data(info), length_of(info)) > 0 &&
                  EVP_PKEY_derive(context.get(), derived.bytes.data(), &length) > 0);
  return derived;
}

bool mac_matches(const Key& key, std::string_view data, std::string_view mac) {
  KeyBytes ours;
  require_success(
      HMAC(EVP_sha256(), key.bytes.data(), sizeof(KeyBytes), unsigned_data(data), data.size(), ours.data(), nullptr));
  return mac.size() == ours.size() && CRYPTO_memcmp(ours.data(), mac.data(), ours.size()) == 0;
}

bool signature_matches(std::string_view signer, std::string_view statement, std::string_view signature) {
  const auto key = owned(EVP_PKEY_new_raw_public_key(EVP_PKEY_ED25519, nullptr, unsigned_data(signer), signer.size()),
                         EVP_PKEY_free);
  const auto context = owned(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  require_success(EVP_DigestVerifyInit(context.get(), nullptr, nullptr, nullptr, key.get()) == 1);
  return EVP_DigestVerify(context.get(), unsigned_data(signature), signature.size(), unsigned_data(statement),
                          statement.size()) == 1;
}

Decryptor::Decryptor(const Key& key) : context_(owned(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free)) {
  require_success(EVP_DecryptInit_ex(context_.get(), EVP_aes_256_gcm(), nullptr, key.bytes.data(), nullptr));
}

void Decryptor::start(std::string_view nonce) {
  require_success(EVP_DecryptInit_ex(context_.get(), nullptr, nullptr, nullptr, unsigned_data(nonce)));
}

void Decryptor::update(std::string_view sealed, void* plain) {
  int written = 0;
  require_success(EVP_DecryptUpdate(context_.get(), static_cast<unsigned char*>(plain), &written, unsigned_data(sealed),
                                    length_of(sealed)));
}

bool Decryptor::finish(std::string_view tag) {
  int written = 0;
  unsigned char nothing[kTagBytes];
  require_success(EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_GCM_SET_TAG, kTagBytes, const_cast<char*>(tag.data())));
  return EVP_DecryptFinal_ex(context_.get(), nothing, &written) == 1;
}

}  // namespace modcache::detail
