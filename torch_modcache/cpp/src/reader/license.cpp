#include "reader/license.h"

#include "reader/crypto.h"
#include "reader/fields.h"

namespace modcache::detail {

License License::read(const Source& source) {
  constexpr std::uint64_t kMostBytes = 1 << 14, kLatest = 253'402'300'799'000;
  const std::string mark = "modcache license";
  const std::string text = source.size <= kMostBytes ? source.read(0, source.size) : "";
  if (text.find(mark) == text.npos)
    throw UnsupportedFileError("this is not a licence of torch-modcache, which is a small text in UTF-8");
  const Json data = parse_object(std::string_view(text).substr(starts_with(text, "\xEF\xBB\xBF") ? 3 : 0), "licence");
  if (field(data, mark) != 1) throw UnsupportedFileError("the licence has a newer format than this reader knows");

  const auto bytes = [&](const std::string& name, std::size_t length) {
    return as_bytes(field(data, name), name, length);
  };
  const auto time = [&](const std::string& name) { return as_integer(field(data, name), name, 0, kLatest); };
  License found{time("issued"),        time("expires"),     bytes("file", 32),    bytes("body", 32),
                bytes("customer", 32), bytes("signer", 32), bytes("wrapped", 80), ""};
  std::string covered = found.file + found.body + found.customer + found.signer;
  for (const std::uint64_t date : {found.issued, found.expires}) {
    for (int byte = 0; byte < 8; ++byte) covered += static_cast<char>(date >> 8 * byte);
  }
  found.statement = "modcache 1 license" + sha256(covered + as_text(field(data, "name"), "name"));
  if (!signature_matches(found.signer, found.statement + found.wrapped, bytes("signature", 64)))
    throw SignatureError("the licence has been changed since it was signed");
  return found;
}

Key License::file_key(const Key& customers) const {
  if (!customers.is_private || public_key_of(customers) != customer)
    throw WrongKeyError("the licence opens only with the private key of the customer that it was issued to");
  if (const auto key = unwrap_with_hpke(customers, wrapped, statement)) return *key;
  throw DamagedFileError("the licence has been changed since it was issued");
}

}  // namespace modcache::detail
