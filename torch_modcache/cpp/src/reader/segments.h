// Tink's streaming format AES256_GCM_HKDF_1MB, with the segments decrypted in parallel.
#pragma once

#include "modcache/keys.h"
#include "reader/source.h"

namespace modcache::detail {

std::uint64_t sealed_length(std::uint64_t length);

// Fills `plain` from the stream at `start`. Returns the hashes of its head and segments if `hashed`.
std::string decrypt_stream(const Key& key, std::string_view context, const Source& source, std::uint64_t start,
                           char* plain, std::uint64_t length, bool hashed);

}  // namespace modcache::detail
