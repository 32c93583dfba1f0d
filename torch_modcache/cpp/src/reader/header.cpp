#include "reader/header.h"

#include "reader/crypto.h"
#include "reader/fields.h"
#include "reader/segments.h"

namespace modcache::detail {
namespace {

constexpr std::string_view kMagic = "MODCACHE";
constexpr std::uint64_t kPrefixBytes = 20, kMostHeaderBytes = 1 << 20, kMostMemberBytes = 1ULL << 44;
constexpr std::uint64_t kMostRecipients = 1024, kMostPassphrases = 4, kLatestTime = 253'402'300'799'000;

void read_terms(std::string_view text, Header& header) {
  const Json terms = parse_object(text, "header");
  header.terms_digest = sha256(text);
  header.is_model = field(terms, "kind") == "model";
  if (!header.is_model && field(terms, "kind") != "weights") {
    throw UnsupportedFileError("the file is damaged, or holds something that needs a newer torch-modcache");
  }
  const std::size_t members = header.is_model ? 4 : 1;
  for (const Json& length : as_list(field(terms, "lengths"), "lengths", members, members)) {
    header.lengths.push_back(as_integer(length, "length", 0, kMostMemberBytes));
  }
  header.created = as_integer(field(terms, "created"), "time of creation", 0, kLatestTime);
  if (!field(terms, "expires").is_null()) header.expires = as_integer(terms["expires"], "expiry", 0, kLatestTime);
}

Recipient read_recipient(const Json& stanza) {
  const std::string type = as_text(field(stanza, "type"), "kind of recipient");
  if (type == "public") return {type, "", as_bytes(field(stanza, "wrapped"), "wrapped key", 80)};
  require(type == "key" || type == "passphrase", "kind of recipient");
  if (type == "passphrase") {  // never used here, but both readers refuse the same files
    as_integer(field(stanza, "memory_kib"), "Argon2 memory_kib", 128, 1 << 20);
    as_integer(field(stanza, "iterations"), "Argon2 iterations", 1, 10);
    as_integer(field(stanza, "lanes"), "Argon2 lanes", 1, 16);
  }
  return {type, as_bytes(field(stanza, "salt"), "salt", 16), as_bytes(field(stanza, "wrapped"), "wrapped key", 48)};
}

void read_access(std::string_view text, Header& header) {
  const Json access = parse_object(text, "list of recipients");
  std::uint64_t passphrases = 0;
  for (const Json& stanza : as_list(field(access, "recipients"), "recipients", 1, kMostRecipients)) {
    passphrases += header.recipients.emplace_back(read_recipient(stanza)).type == "passphrase";
  }
  require(passphrases <= kMostPassphrases, "list of passphrases");
  if (const Json& signature = field(access, "signature"); !signature.is_null()) {
    header.signature = {as_bytes(field(signature, "signer"), "signer", 32),
                        as_bytes(field(signature, "body"), "body", 32),
                        as_bytes(field(signature, "signature"), "signature", 64)};
  }
}

}  // namespace

Header Header::read(const Source& source) {
  Header header;
  const std::string start = source.read(0, std::min(source.size, kPrefixBytes));
  if (start.empty() || !starts_with(kMagic, start.substr(0, kMagic.size()))) {
    throw UnsupportedFileError(std::string("this is not a file of torch-modcache") +
                               (starts_with(start, "version https://git") ? ": it is a Git LFS pointer" : ""));
  }
  if (start.size() < kPrefixBytes) throw DamagedFileError("the file is cut short");
  if (const auto version = little_endian(start.substr(8, 4)); version != 1) {
    throw UnsupportedFileError("the file has format " + std::to_string(version) +
                               ", and this reader knows 1; upgrade it");
  }
  const auto terms_length = little_endian(start.substr(12, 4)), access_length = little_endian(start.substr(16, 4));
  std::uint64_t size = kPrefixBytes + terms_length + access_length + kMacBytes;
  if (size > kMostHeaderBytes) throw DamagedFileError("the file's header claims more than 1 MiB");
  header.bytes = start + source.read(kPrefixBytes, size - kPrefixBytes);
  read_terms(std::string_view(header.bytes).substr(kPrefixBytes, terms_length), header);
  read_access(std::string_view(header.bytes).substr(kPrefixBytes + terms_length, access_length), header);
  for (const auto length : header.lengths) size += sealed_length(length);
  if (source.size != size) {
    throw DamagedFileError("the file has " + std::to_string(source.size) + " bytes, and should have " +
                           std::to_string(size));
  }
  return header;
}

}  // namespace modcache::detail
