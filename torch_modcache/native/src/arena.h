// The memory of one running call. A value takes the lowest free place, and gives it back after its last use.
#pragma once

#include <memory>
#include <vector>

#include "view.h"

namespace modcache::native {

class Arena {
 public:
  struct Returner {
    void operator()(Arena* arena) const;
  };
  using Borrowed = std::unique_ptr<Arena, Returner>;

  // One that an earlier call has used, if there is one, so that a steady call asks the system for nothing.
  static Borrowed borrow();
  // That of the step which this thread is running.
  static thread_local Arena* current;

  Arena() = default;
  Arena(const Arena&) = delete;
  ~Arena();

  // Aligned to a cache line. It throws if there is no memory.
  char* take(Index bytes);
  void give_back(char* start, Index bytes) noexcept;

 private:
  struct Stretch {
    char* start;
    Index bytes;
  };

  void add_chunk(Index bytes);
  void free_chunks();
  void fit_to_recent_calls();

  std::vector<Stretch> chunks_, free_;  // `free_` is in the order of addresses
  Index capacity_ = 0, blocks_in_use_ = 0, bytes_in_use_ = 0, recent_peak_ = 0, recent_calls_ = 0;
  Index first_chunk_bytes_ = 0;
};

// For memory that is about to be written whole. The allocator maps a large block anew each time, and the faults of its
// small pages can take longer than the work.
void prefer_huge_pages(char* start, Index bytes);

// Memory for a kernel to work in, in equal parts. It is taken before the threads start, since they cannot fail.
class ScratchBytes {
 public:
  ScratchBytes(Index count, Index element_bytes, Index parts);
  ScratchBytes(const ScratchBytes&) = delete;
  ~ScratchBytes();

 protected:
  char* start_;
  Index part_bytes_, bytes_;
};

template <class Element>
struct Scratch : ScratchBytes {
  explicit Scratch(Index count, Index parts = 1) : ScratchBytes(count, sizeof(Element), parts) {}
  Element* part(Index number = 0) const { return reinterpret_cast<Element*>(start_ + number * part_bytes_); }
};

}  // namespace modcache::native
