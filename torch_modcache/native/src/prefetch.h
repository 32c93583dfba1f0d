// A layer's weights push the program itself out of the processor's caches. Misses that are announced can overlap.
#pragma once

#include <vector>

namespace modcache::native {

inline void prefetch(const void* start, std::size_t bytes) {
  constexpr std::size_t kLine = 64;
  for (std::size_t offset = 0; offset < bytes + kLine - 1; offset += kLine)
    __builtin_prefetch(static_cast<const char*>(start) + offset);
}

template <class Element>
void prefetch(const std::vector<Element>& elements) {
  prefetch(elements.data(), elements.size() * sizeof(Element));
}

}  // namespace modcache::native
