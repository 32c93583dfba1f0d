#include "arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "errors.h"

namespace modcache::native {
namespace {

constexpr Index kLine = 64, kHugePage = 2 << 20;
constexpr Index kCallsRemembered = 256, kBytesAlwaysKept = 32 << 20;
constexpr char kOutOfMemory[] = "the native runtime is out of memory";
#ifdef MODCACHE_SEPARATE_BLOCKS  // so that a sanitizer sees the end of each
constexpr bool kSeparatesBlocks = true;
#else
constexpr bool kSeparatesBlocks = false;
#endif

// No lock, so a fork can come at any moment.
std::atomic<Arena*> idle[64];

Index block_bytes(Index bytes) { return rounded_up(std::max<Index>(bytes, 1), kLine); }

}  // namespace

thread_local Arena* Arena::current = nullptr;

Arena::Borrowed Arena::borrow() {
  for (std::atomic<Arena*>& place : idle) {
    if (Arena* const arena = place.load(std::memory_order_relaxed) ? place.exchange(nullptr) : nullptr)
      return Borrowed(arena);
  }
  return Borrowed(new Arena);
}

void Arena::Returner::operator()(Arena* arena) const {
  arena->fit_to_recent_calls();
  for (std::atomic<Arena*>& place : idle) {
    if (Arena* none = nullptr; place.compare_exchange_strong(none, arena)) return;
  }
  delete arena;
}

Arena::~Arena() { free_chunks(); }

char* Arena::take(Index wanted) {
  if (kSeparatesBlocks) {
    void* block = nullptr;
    require(!posix_memalign(&block, kLine, wanted), kOutOfMemory);
    return static_cast<char*>(block);
  }
  const Index bytes = block_bytes(wanted);
  free_.reserve(blocks_in_use_ + chunks_.size() + 2);  // so that giving back cannot fail
  const auto has_room = [&](const Stretch& stretch) { return stretch.bytes >= bytes; };
  auto found = std::find_if(free_.begin(), free_.end(), has_room);
  if (found == free_.end()) {
    add_chunk(std::max({bytes, capacity_ / 2, chunks_.empty() ? first_chunk_bytes_ : 0}));
    found = std::find_if(free_.begin(), free_.end(), has_room);
  }
  char* const start = found->start;
  *found = {start + bytes, found->bytes - bytes};
  if (!found->bytes) free_.erase(found);
  ++blocks_in_use_, bytes_in_use_ += bytes;
  recent_peak_ = std::max(recent_peak_, bytes_in_use_);
  return start;
}

void Arena::give_back(char* start, Index wanted) noexcept {
  if (kSeparatesBlocks) return std::free(start);
  const Index bytes = block_bytes(wanted);
  --blocks_in_use_, bytes_in_use_ -= bytes;
  auto next = std::find_if(free_.begin(), free_.end(), [&](const Stretch& other) { return other.start > start; });
  if (next != free_.end() && next->start == start + bytes) {
    *next = {start, bytes + next->bytes};
  } else {
    next = free_.insert(next, {start, bytes});
  }
  if (next != free_.begin() && next[-1].start + next[-1].bytes == start) {
    next[-1].bytes += next->bytes;
    free_.erase(next);
  }
}

void Arena::add_chunk(Index wanted) {
  const Index bytes = rounded_up(wanted + kLine, kHugePage);
  chunks_.reserve(chunks_.size() + 1);
  void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(memory != MAP_FAILED, kOutOfMemory);
#ifdef __linux__
  madvise(memory, bytes, MADV_HUGEPAGE);
  madvise(memory, bytes, MADV_DONTDUMP);  // it can hold rearranged weights
#endif
  char* const start = static_cast<char*>(memory);
  chunks_.push_back({start, bytes});
  capacity_ += bytes;
  // Without its last line, so that no free stretch runs on into the next chunk.
  const auto next = std::find_if(free_.begin(), free_.end(), [&](const Stretch& other) { return other.start > start; });
  free_.insert(next, {start, bytes - kLine});
}

void Arena::free_chunks() {
  for (const Stretch& chunk : chunks_) munmap(chunk.start, chunk.bytes);
  chunks_.clear(), free_.clear();
  capacity_ = 0;
}

// In one chunk, later calls touch no more pages than they need. Memory that no recent call has needed goes back.
void Arena::fit_to_recent_calls() {
  if (chunks_.size() > 1) {
    first_chunk_bytes_ = capacity_;
    free_chunks();
  }
  if (++recent_calls_ < kCallsRemembered) return;
  if (capacity_ > std::max(4 * recent_peak_, kBytesAlwaysKept)) {
    first_chunk_bytes_ = 2 * recent_peak_;
    free_chunks();
  }
  recent_calls_ = recent_peak_ = 0;
}

void prefer_huge_pages([[maybe_unused]] char* start, [[maybe_unused]] Index bytes) {
#ifdef __linux__
  const Index skipped = -reinterpret_cast<std::uintptr_t>(start) % kHugePage;
  if (bytes - skipped >= kHugePage) madvise(start + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

ScratchBytes::ScratchBytes(Index count, Index element_bytes, Index parts) {
  require(count >= 0 && count <= kMostElements / element_bytes / std::max<Index>(parts, 1), kOutOfMemory);
  part_bytes_ = rounded_up(count * element_bytes + 1, kLine), bytes_ = part_bytes_ * parts;
  start_ = Arena::current->take(bytes_);
}

ScratchBytes::~ScratchBytes() { Arena::current->give_back(start_, bytes_); }

}  // namespace modcache::native
