// Copies between layouts and dtypes, which steps make where a kernel cannot take an operand as it lies.
#pragma once

#include "frame.h"
#include "loops.h"

namespace modcache::native {

// The two have one dtype. `from` has the shape of `to`, or no dimensions.
void copy(const Frame& frame, const View& from, const View& to);

// With no arena, torch allocates it.
Tensor copy_with(const Frame& frame, Arena* arena, const Tensor& tensor, const Dims& strides);

// These give the tensor itself where it will do.
Tensor with_strides(const Frame& frame, const Tensor& tensor, const Dims& strides, Slot result = kNoSlot);
Tensor contiguous(const Frame& frame, const Tensor& tensor, Slot result = kNoSlot);
// From one float dtype to another.
Tensor converted(const Frame& frame, const Tensor& tensor, Dtype dtype, Slot result = kNoSlot);

Dims dense_strides(const Dims& shape, const Order& order);
// `dims` must name each dimension once.
Tensor permuted(const Tensor& tensor, const Dims& dims);

}  // namespace modcache::native
