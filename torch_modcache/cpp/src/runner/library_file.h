// Gives native code the path that dlopen needs, without giving it a name on any disk.
#pragma once

#include <string>
#include <string_view>

namespace modcache::detail {

struct LibraryFile {
  std::string path;
  std::string kind;  // "memory file" or "temporary file"
};

LibraryFile library_file(std::string_view library, bool allow_temporary_file);

}  // namespace modcache::detail
