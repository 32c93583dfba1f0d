// From the manifest's plain data to libtorch's types.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>

#include "reader/graph.h"

namespace modcache::detail {

using Tensors = std::vector<at::Tensor>;
// A subgraph's code. It takes the size carrier, if the graph has symbols, and then the graph's inputs.
using Function = std::function<Tensors(Tensors)>;

c10::ScalarType dtype_named(const std::string& name);
std::string name_of(c10::ScalarType dtype);
c10::IValue to_ivalue(const Number& number);
// For an argument that refers to no value of a graph. Dtypes and the like become their names.
c10::IValue literal_of(const Argument& argument, const Sizes& sizes);

// Nothing if this machine, or this build of libtorch, lacks the device.
std::optional<c10::Device> present_device(const std::string& name);
// Where a tensor of the plain model goes: to the CPU, on a machine that lacks its device.
c10::Device home_device(const std::string& name);
// A copy with the same strides, which compiled code relies on.
at::Tensor moved_to(const at::Tensor& tensor, c10::Device device);

// A stride that never moves the address does not count.
bool has_strides(const at::Tensor& tensor, c10::IntArrayRef strides);
// The tensor itself, or a copy.
at::Tensor with_strides(const at::Tensor& tensor, c10::IntArrayRef strides);
// Compiled code trusts the layout of its inputs, so what a subgraph returns must be exactly as planned.
at::Tensor conform(const at::Tensor& tensor, const TensorSpec& spec, const Sizes& sizes);

Tensors picked(const Tensors& tensors, const std::vector<std::size_t>& positions);

}  // namespace modcache::detail
