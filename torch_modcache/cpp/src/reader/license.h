// A licence, as docs/format.md specifies it.
#pragma once

#include "modcache/keys.h"
#include "reader/source.h"

namespace modcache::detail {

struct License {
  // Its signature is checked, but not whose that is.
  static License read(const Source& source);

  Key file_key(const Key& customers) const;

  std::uint64_t issued = 0, expires = 0;
  std::string file, body, customer, signer, wrapped, statement;
};

}  // namespace modcache::detail
