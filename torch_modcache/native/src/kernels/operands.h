// Tensors as the kernels see them, and the sharing of tasks among threads.
#pragma once

#include "arena.h"
#include "isa/vectors.h"
#include "kernels/prefetches.h"
#include "kernels/table.h"
#include "threads.h"

namespace modcache::native {
namespace {

struct Operand {
  void* data = nullptr;
  const Index *sizes = nullptr, *strides = nullptr;
  bool is_bf16 = false, is_bytes = false;

  explicit Operand(const View* view) {
    if (!view) return;
    data = view->data, sizes = view->sizes, strides = view->strides;
    is_bf16 = view->dtype == Dtype::kBfloat16, is_bytes = view->dtype == Dtype::kUint8;
  }

  template <class Number>
  Number* as() const {
    return static_cast<Number*>(data);
  }

  // For a tensor that is either float32 or bfloat16.
  template <class Function>
  INLINE void with_numbers(const Function& function) const {
    is_bf16 ? function(as<Bf16>()) : function(as<float>());
  }
  INLINE Vector load_at(Index at, Index count) const {
    return is_bf16 ? load(as<Bf16>() + at, count) : load(as<float>() + at, count);
  }
  INLINE void store_at(Index at, Vector x, Index count) const {
    is_bf16 ? store(as<Bf16>() + at, x, count) : store(as<float>() + at, x, count);
  }
  Index element_bytes() const { return is_bytes ? 1 : is_bf16 ? sizeof(Bf16) : sizeof(float); }
  Operand from(Index at) const {
    Operand rest = *this;
    if (data) rest.data = as<char>() + at * element_bytes();
    return rest;
  }
  INLINE void prefetch(Index at, Index count) const {
    const Index size = element_bytes();
    for (Index byte = 0; byte < count * size; byte += 64) __builtin_prefetch(as<char>() + at * size + byte, 0, 2);
  }
  void fetch_later(Prefetches& ahead, Index at, Index rows, Index columns, Index stride) const {
    const Index size = element_bytes();
    if (data) ahead.add(as<char>() + at * size, rows, columns * size, stride * size);
  }
};

// Calls the function with a null pointer to the type of number.
template <class Function>
INLINE void with_float_type(Dtype dtype, const Function& function) {
  if (dtype == Dtype::kBfloat16) return function(static_cast<Bf16*>(nullptr));
  dtype == Dtype::kFloat16 ? function(static_cast<Fp16*>(nullptr)) : function(static_cast<float*>(nullptr));
}

// Each thread begins with its own stretch of the tasks, so that from one layer to the next it meets the pixels that its
// own cache holds. One that is done early takes tasks from the others' stretches.
class Tasks {
 public:
  Tasks(Index count, Index threads) : count_(count), threads_(threads), taken_(1, threads) {
    for (Index thread = 0; thread < threads; ++thread) *taken_.part(thread) = 0;
  }

  // For each thread of a team.
  template <class Function>
  INLINE void share_out(const Function& function) const {
    const Index thread = this_thread();
    for (Index turn = 0; turn < threads_; ++turn) {
      const Index owner = (thread + turn) % threads_, start = count_ * owner / threads_,
                  stop = count_ * (owner + 1) / threads_;
      for (Index task; (task = start + __atomic_fetch_add(taken_.part(owner), 1, __ATOMIC_RELAXED)) < stop;)
        function(task);
    }
  }

  template <class Function>
  void run(const Function& function) const {
    in_parallel(threads_, [&] { share_out(function); });
  }

 private:
  Index count_, threads_;
  Scratch<Index> taken_;
};

}  // namespace
}  // namespace modcache::native
