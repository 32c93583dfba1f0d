// The index of a safetensors file.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace modcache::detail {

struct StoredTensor {
  std::string dtype;  // torch's name for it
  std::size_t offset, elements;
};

// Each tensor in the result lies inside the file.
std::map<std::string, StoredTensor> index_tensors(std::string_view file);

}  // namespace modcache::detail
