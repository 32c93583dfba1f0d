// Each function reads the rest of a step's line, and returns what the step does.
//
// A program says nothing of its values' shapes. A step works out its results from its operands when it runs, and
// refuses operands that do not fit. That is all that keeps a kernel inside its memory.
#pragma once

#include "copying.h"

namespace modcache::native {

// views.cpp
Action read_reshape(Line& line);
Action read_flatten(Line& line);
Action read_permute(Line& line);
Action read_unsqueeze(Line& line);
Action read_squeeze(Line& line);
Action read_expand(Line& line);
Action read_expand_as(Line& line);
Action read_slice(Line& line);
Action read_select(Line& line);

// copies.cpp
Action read_in_order(Line& line);
Action read_lay_out(Line& line);
Action read_copy(Line& line);
Action read_cat(Line& line);
Action read_pad(Line& line);
Action read_embedding(Line& line);
Action read_arange(Line& line);

// fused.cpp
Action read_fused(Line& line);

// layers.cpp
Action read_panels(Line& line);
Action read_winograd_panels(Line& line);
Action read_layer(Line& line);

// chains.cpp
Action read_chain(Line& line);

// products.cpp
Action read_product(Line& line);
Action read_grouped_product(Line& line);

// images.cpp
Action read_max_pool(Line& line);
Action read_fold(Line& line);
Action read_weight_gradient(Line& line);

// columns.cpp
Action read_sums(Line& line);
Action read_moments(Line& line);

// attention.cpp
Action read_attention(Line& line);
Action read_attention_gradients(Line& line);

// recurrence.cpp
Action read_recurrence(Line& line);
Action read_recurrence_backward(Line& line);
Action read_unflatten_as(Line& line);

// For steps that join tensors on the way.
Tensor joined(const Frame& frame, const std::vector<Tensor>& parts, int dim, Slot result = kNoSlot);
Tensor reshaped(const Frame& frame, const Tensor& tensor, Dims shape, Slot result = kNoSlot);
Tensor expanded(const Tensor& tensor, const Dims& shape);

inline int read_dim(Line& line) { return line.integer(0, kMostDims - 1); }

}  // namespace modcache::native
