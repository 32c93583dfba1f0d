// Opens a packed model's file, with the checks of the Python reader in the same order.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "modcache/keys.h"
#include "reader/source.h"

namespace modcache::detail {

// Plaintext, in memory that core dumps leave out.
struct Member {
  std::string_view view() const { return {data.get(), size}; }

  std::shared_ptr<char> data;
  std::size_t size;
};

Member private_memory(std::size_t size);

struct Members {
  Member manifest, graphs, code, weights;
};

Members decrypt_model(const Source& source, const Key& key, const std::vector<VerifyKey>& trusted,
                      const std::optional<std::filesystem::path>& license = {});

}  // namespace modcache::detail
