// Tensors as the kernels see them, and memory to work in.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <cstdlib>
#include <initializer_list>

#include "data_pointers.h"
#include "vectors.h"

namespace {

constexpr Index kWorkForThreads = 1 << 16;

struct Operand {
  void* data = nullptr;
  Index *sizes = nullptr, *strides = nullptr;
  std::int32_t dtype = 0;
  bool is_contiguous = true, is_bf16 = false;

  explicit Operand(const AtenTensorHandle* tensor) {
    if (!tensor) return;
    aoti_torch_get_data_ptr(*tensor, &data);
    aoti_torch_get_sizes(*tensor, &sizes);
    aoti_torch_get_strides(*tensor, &strides);
    aoti_torch_get_dtype(*tensor, &dtype);
    aoti_torch_is_contiguous(*tensor, &is_contiguous);
    is_bf16 = dtype == aoti_torch_dtype_bfloat16();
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
  INLINE void prefetch(Index at, Index count) const {
    const Index size = is_bf16 ? sizeof(Bf16) : sizeof(float);
    for (Index byte = 0; data && byte < count * size; byte += 64)
      __builtin_prefetch(as<char>() + at * size + byte, 0, 2);
  }
};

inline std::int32_t float_dtype(bool is_bf16) {
  return is_bf16 ? aoti_torch_dtype_bfloat16() : aoti_torch_dtype_float32();
}

inline bool allocate(std::initializer_list<Index> sizes, std::int32_t dtype, AtenTensorHandle* result) {
  Index strides[4], stride = 1;
  for (Index dim = sizes.size(); dim-- > 0; stride *= std::max<Index>(sizes.begin()[dim], 1)) strides[dim] = stride;
  return !aoti_torch_empty_strided(sizes.size(), sizes.begin(), strides, dtype, aoti_torch_device_type_cpu(), 0,
                                   result);
}

// Memory for one call, in equal parts. It is taken before the threads start, since they cannot report a failure.
template <class Number>
class Scratch {
 public:
  explicit Scratch(Index count, Index parts = 1)
      : stride_(rounded_up(count * sizeof(Number) + 1, 64)),
        memory_(static_cast<char*>(std::malloc(stride_ * parts + 64))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::free(memory_); }

  explicit operator bool() const { return memory_; }
  Number* part(Index number = 0) const {
    return reinterpret_cast<Number*>(rounded_up(reinterpret_cast<Index>(memory_), 64) + number * stride_);
  }

 private:
  Index stride_;
  char* memory_;
};

#ifdef _OPENMP
extern "C" int omp_get_max_threads(), omp_get_thread_num();
inline Index threads_for(Index work) { return work < kWorkForThreads ? 1 : omp_get_max_threads(); }
inline Index this_thread() { return omp_get_thread_num(); }
#else
inline Index threads_for(Index) { return 1; }
inline Index this_thread() { return 0; }
#endif

// Each thread begins with its own stretch of the tasks, so that from one layer to the next it meets the pixels that its
// own cache holds. One that is done early takes tasks from the others' stretches.
class Tasks {
 public:
  Tasks(Index count, Index threads) : count_(count), threads_(threads), taken_(1, threads) {
    for (Index thread = 0; taken_ && thread < threads; ++thread) *taken_.part(thread) = 0;
  }

  explicit operator bool() const { return bool(taken_); }

  template <class Function>
  INLINE void share_out(const Function& function) const {
    for (Index turn = 0; turn < threads_; ++turn) {
      const Index owner = (this_thread() + turn) % threads_, start = count_ * owner / threads_,
                  stop = count_ * (owner + 1) / threads_;
      for (Index task; (task = start + __atomic_fetch_add(taken_.part(owner), 1, __ATOMIC_RELAXED)) < stop;)
        function(task);
    }
  }

 private:
  Index count_, threads_;
  Scratch<Index> taken_;
};

}  // namespace
