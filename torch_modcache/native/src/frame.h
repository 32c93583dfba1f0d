// What a step works with: the values and sizes of one run of its program, and memory for its results.
#pragma once

#include <chrono>
#include <functional>

#include "errors.h"
#include "kernels/table.h"
#include "line.h"

namespace modcache::native {

using Clock = std::chrono::steady_clock;

struct Frame {
  const Tensor& operator[](Slot slot) const {
    require(bool(values[slot].memory), "an operand is None");
    return values[slot];
  }
  const Tensor* optional(Slot slot) const { return slot == kNoSlot ? nullptr : &(*this)[slot]; }

  // What is made for a value that will leave the call gets torch's memory at once. kNoSlot is for a step's own use.
  Arena* arena_for(Slot slot) const { return slot != kNoSlot && will_leave[slot] ? nullptr : arena; }
  Tensor new_contiguous(Slot slot, Dtype dtype, const Dims& shape) const {
    return new_tensor(arena_for(slot), dtype, shape, contiguous_strides(shape));
  }

  const Kernels* kernels = nullptr;
  Arena* arena = nullptr;
  std::vector<Index> symbols;
  std::vector<Tensor> values;
  std::vector<bool> will_leave;
  Clock::duration time_in_torch{};
};

using Action = std::function<void(Frame&)>;

}  // namespace modcache::native
