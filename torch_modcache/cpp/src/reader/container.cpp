#include "reader/container.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <ctime>

#include "modcache/errors.h"
#include "reader/bytes.h"
#include "reader/crypto.h"
#include "reader/header.h"
#include "reader/segments.h"

namespace modcache::detail {
namespace {

Member private_memory(std::size_t size) {
  constexpr std::size_t huge_page = 1 << 21;
  const std::size_t padded = size + huge_page;
  void* const mapping = mmap(nullptr, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  madvise(mapping, padded, MADV_DONTDUMP);
  // Page faults cost more than the cipher does, and huge pages need 512 times fewer.
  if (size >= 4 * huge_page) madvise(mapping, padded, MADV_HUGEPAGE);
  char* const aligned = static_cast<char*>(mapping) + -reinterpret_cast<std::uintptr_t>(mapping) % huge_page;
  return {{aligned, [=](char*) { munmap(mapping, padded); }}, size};
}

std::string moment(std::uint64_t milliseconds) {
  const auto seconds = static_cast<std::time_t>(milliseconds / 1000);
  std::tm parts{};
  char text[32];
  return {text, std::strftime(text, sizeof(text), "%Y-%m-%d %H:%M:%S UTC", gmtime_r(&seconds, &parts))};
}

void require_unexpired(const Header& header) {
  const std::uint64_t now = std::chrono::system_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
  if (header.expires && now > *header.expires) {
    throw ExpiredError("the file was encrypted at " + moment(header.created) + " and expired at " +
                       moment(*header.expires) + "; it is now " + moment(now));
  }
}

void require_trusted_signer(const Header& header, const std::vector<VerifyKey>& trusted) {
  if (!header.signature) throw SignatureError("the file is not signed");
  const auto is_signer = [&](const VerifyKey& key) { return view_of(key.bytes) == header.signature->signer; };
  if (std::none_of(trusted.begin(), trusted.end(), is_signer)) {
    throw SignatureError("the file is signed by a key that is not trusted");
  }
}

Key unwrap_file_key(const Header& header, const Key& key) {
  bool takes_random_keys = false;
  for (const Recipient& recipient : header.recipients) {
    if (recipient.type != "key") continue;
    takes_random_keys = true;
    Key file_key;
    Decryptor cipher(derive(key, "modcache 1 recipient", recipient.salt));
    cipher.start(std::string(12, '\0'));
    cipher.update(recipient.wrapped.substr(0, sizeof(KeyBytes)), file_key.bytes.data());
    if (cipher.finish(recipient.wrapped.substr(sizeof(KeyBytes)))) return file_key;
  }
  throw WrongKeyError(takes_random_keys ? "the key does not open this file"
                                        : "the file has only passphrases or public keys as recipients, and C++ takes "
                                          "random keys; add one with `torch-modcache rekey`");
}

}  // namespace

Members decrypt_model(const Source& source, const Key& key, const std::vector<VerifyKey>& trusted) {
  const Header header = Header::read(source);
  if (!header.is_model) throw UnsupportedFileError("the file holds weights, and not a packed model");
  require_unexpired(header);
  const bool hashed = !trusted.empty();
  if (hashed) require_trusted_signer(header, trusted);

  const Key file_key = unwrap_file_key(header, key);
  const auto subkey = [&](const std::string& purpose) {
    return derive(file_key, "modcache 1 " + purpose, header.terms_digest);
  };
  const std::size_t covered = header.bytes.size() - Header::kMacBytes;
  if (!mac_matches(subkey("header"), header.bytes.substr(0, covered), header.bytes.substr(covered))) {
    throw DamagedFileError("the file's header has been changed since it was written");
  }
  if (hashed) {
    const auto& [signer, body, signature] = *header.signature;
    const std::string commitment(view_of(subkey("commitment").bytes));
    if (!signature_matches(signer, "modcache 1 signature" + header.terms_digest + commitment + body, signature)) {
      throw SignatureError("the file's signature is not valid");
    }
  }

  std::vector<Member> members;
  std::string hashes;
  std::uint64_t start = header.bytes.size();
  for (const auto length : header.lengths) {
    const std::string context = "member " + std::to_string(members.size());
    char* const plain = members.emplace_back(private_memory(length)).data.get();
    hashes += decrypt_stream(subkey("body"), context, source, start, plain, length, hashed);
    start += sealed_length(length);
  }
  if (hashed && sha256(hashes) != header.signature->body) {
    throw SignatureError("the file's contents are not those that were signed");
  }
  return {members[0], members[1], members[2], members[3]};
}

}  // namespace modcache::detail
