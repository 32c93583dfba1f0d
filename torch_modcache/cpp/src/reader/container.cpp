#include "reader/container.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <ctime>

#include "modcache/errors.h"
#include "reader/bytes.h"
#include "reader/crypto.h"
#include "reader/header.h"
#include "reader/license.h"
#include "reader/segments.h"

namespace modcache::detail {
namespace {

std::string moment(std::uint64_t milliseconds) {
  const auto seconds = static_cast<std::time_t>(milliseconds / 1000);
  std::tm parts{};
  char text[32];
  return {text, std::strftime(text, sizeof(text), "%Y-%m-%d %H:%M:%S UTC", gmtime_r(&seconds, &parts))};
}

std::uint64_t now() { return std::chrono::system_clock::now().time_since_epoch() / std::chrono::milliseconds(1); }

// Or else a clock that is set back far enough would make any expiry lie ahead.
void require_begun(const std::string& event, std::uint64_t start) {
  constexpr std::uint64_t kClockTolerance = 86'400'000;
  if (start > now() + kClockTolerance) {
    throw ExpiredError(event + " at " + moment(start) + ", but this machine's clock says " + moment(now()) +
                       "; set it right");
  }
}

void require_in_force(const Header& header) {
  if (!header.expires) return;
  require_begun("the file was encrypted", header.created);
  if (now() > *header.expires) {
    throw ExpiredError("the file was encrypted at " + moment(header.created) + " and expired at " +
                       moment(*header.expires) + "; it is now " + moment(now()));
  }
}

void require_trusted(const std::string& what, std::string_view signer, const std::vector<VerifyKey>& trusted) {
  const auto is_signer = [&](const VerifyKey& key) { return view_of(key.bytes) == signer; };
  if (std::none_of(trusted.begin(), trusted.end(), is_signer))
    throw SignatureError(what + " is signed by a key that is not trusted");
}

void require_valid(const License& license, const Header& header, const std::vector<VerifyKey>& trusted) {
  if (license.file != header.terms_digest) throw WrongKeyError("the licence is for another file");
  if (!trusted.empty()) {
    require_trusted("the licence", license.signer, trusted);
  } else if (!header.signature || header.signature->signer != license.signer) {
    const std::string fault = header.signature ? "another key has signed the file" : "the file is not signed";
    throw SignatureError("the licence is not trusted, because " + fault + "; give the vendor's key as `trusted`");
  }
  require_begun("the licence was issued", license.issued);
  if (now() > license.expires)
    throw ExpiredError("the licence expired at " + moment(license.expires) + "; it is now " + moment(now()));
}

Key unwrap_file_key(const Header& header, const Key& key) {
  bool has_only_passphrases = true;
  for (const Recipient& recipient : header.recipients) {
    has_only_passphrases &= recipient.type == "passphrase";
    if (recipient.type != (key.is_private ? "public" : "key")) continue;
    if (key.is_private) {
      if (const auto file_key = unwrap_with_hpke(key, recipient.wrapped, "modcache 1 recipient")) return *file_key;
      continue;
    }
    Key file_key;
    Decryptor cipher(derive(key, "modcache 1 recipient", recipient.salt));
    cipher.start(std::string(12, '\0'));
    cipher.update(recipient.wrapped.substr(0, sizeof(KeyBytes)), file_key.bytes.data());
    if (cipher.finish(recipient.wrapped.substr(sizeof(KeyBytes)))) return file_key;
  }
  throw WrongKeyError(
      has_only_passphrases
          ? "the file has only passphrases, which C++ does not take; add a key with `torch-modcache rekey`"
          : "the key does not open this file");
}

}  // namespace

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

Members decrypt_model(const Source& source, const Key& key, const std::vector<VerifyKey>& trusted,
                      const std::optional<std::filesystem::path>& license_path) {
  const Header header = Header::read(source);
  if (!header.is_model) throw UnsupportedFileError("the file holds weights, and not a packed model");
  require_in_force(header);
  const bool hashed = !trusted.empty();
  const auto license = license_path ? std::optional(License::read(Source::of_file(*license_path))) : std::nullopt;
  if (license) {
    require_valid(*license, header, trusted);
  } else if (hashed) {
    if (!header.signature) throw SignatureError("the file is not signed");
    require_trusted("the file", header.signature->signer, trusted);
  }

  const Key file_key = license ? license->file_key(key) : unwrap_file_key(header, key);
  const auto subkey = [&](const std::string& purpose) {
    return derive(file_key, "modcache 1 " + purpose, header.terms_digest);
  };
  const std::size_t covered = header.bytes.size() - Header::kMacBytes;
  if (!mac_matches(subkey("header"), header.bytes.substr(0, covered), header.bytes.substr(covered))) {
    throw DamagedFileError("the file's header has been changed since it was written");
  }
  // A trusted licence needs no signature on the file. Any other counts because the file names the same signer.
  const bool relies_on_signature = license ? trusted.empty() : !trusted.empty();
  if (relies_on_signature) {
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
  if (hashed && sha256(hashes) != (license ? license->body : header.signature->body)) {
    throw SignatureError("the file's contents are not those that were signed");
  }
  return {members[0], members[1], members[2], members[3]};
}

}  // namespace modcache::detail
