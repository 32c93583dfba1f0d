// The values of a running program: views that keep their memory alive, and their way to and from torch.
#pragma once

#include <initializer_list>
#include <utility>

#include "arena.h"
#include "torch_api.h"

namespace modcache::native {

// Sizes or strides.
struct Dims {
  Dims() = default;
  Dims(std::initializer_list<Index> given) : Dims(given.begin(), given.size()) {}
  Dims(const Index* given, int count) : rank(count) {
    for (int dim = 0; dim < count; ++dim) numbers[dim] = given[dim];
  }

  void push_back(Index number);
  Index& operator[](int dim) { return numbers[dim]; }
  Index operator[](int dim) const { return numbers[dim]; }

  int rank = 0;
  Index numbers[kMostDims] = {};
};

struct Memory;

// Shares a Memory. Only the thread that runs the call does that, so unlike std::shared_ptr it needs no atomic count.
class SharedMemory {
 public:
  SharedMemory() = default;
  SharedMemory(const SharedMemory& other);
  SharedMemory(SharedMemory&& other) noexcept : memory_(std::exchange(other.memory_, nullptr)) {}
  ~SharedMemory() { reset(); }
  SharedMemory& operator=(SharedMemory other) noexcept { return std::swap(memory_, other.memory_), *this; }

  static SharedMemory make();
  void reset();

  explicit operator bool() const { return memory_; }
  Memory& operator*() const { return *memory_; }
  Memory* operator->() const { return memory_; }

 private:
  static void destroy(Memory* memory);

  Memory* memory_ = nullptr;
};

struct Memory {
  Memory() = default;
  Memory(const Memory&) = delete;
  ~Memory();

  bool contains(const char* address) const { return start <= address && address < start + bytes; }

  char* start = nullptr;
  Index bytes = 0;
  Arena* arena = nullptr;   // if it came from there
  Handle handle = nullptr;  // else torch's tensor, whose first element is at `start`
  bool owns_handle = false;
  bool holds_a_result = false;  // so another result, which the caller may change by itself, needs a copy
  SharedMemory lender;          // if an operator of torch's has returned a view of its operand
  Index users = 1;
};

inline SharedMemory::SharedMemory(const SharedMemory& other) : memory_(other.memory_) {
  if (memory_) ++memory_->users;
}

inline void SharedMemory::reset() {
  if (Memory* const memory = std::exchange(memory_, nullptr); memory && !--memory->users) destroy(memory);
}

struct Tensor : View {
  Dims shape() const { return Dims(sizes, rank); }

  SharedMemory memory;  // null for None, and for a value that is no longer needed
};

// Refuses sizes that are negative or beyond the limit.
void require_valid_shape(const Index* sizes, int rank);
bool have_same_shape(const View& one, const View& other);
Dims contiguous_strides(const Dims& sizes);
// A stride that never moves the address does not count.
bool has_strides(const View& view, const Dims& strides);
// From the first element to the last, in elements.
Index span_of(const View& view);
// Leaves what is at this index, without that dimension. The caller has checked both.
void select(View& view, int dim, Index index);

// With no arena, torch allocates it.
Tensor new_tensor(Arena* arena, Dtype dtype, const Dims& sizes, const Dims& strides);

Tensor borrowed_from_torch(Handle handle);
Tensor taken_from_torch(OwnedHandle handle);
// It must not outlive the tensor, unless that `can_be_handed_over`.
OwnedHandle for_torch(const Tensor& tensor);
// Whether torch owns its memory, and that holds nothing else, not even an earlier result.
bool can_be_handed_over(const Tensor& tensor);

}  // namespace modcache::native
