// How the runtime refuses a program or an operand. No message holds a tensor's values.
#pragma once

#include <string>

namespace modcache::native {

[[noreturn]] void refuse(const char* reason);
[[noreturn]] void refuse(const std::string& reason);

inline void require(bool holds, const char* otherwise) {
  if (__builtin_expect(!holds, 0)) refuse(otherwise);
}

}  // namespace modcache::native
