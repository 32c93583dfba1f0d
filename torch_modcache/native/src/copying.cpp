#include "copying.h"

#include <algorithm>
#include <cstring>

#include "threads.h"

namespace modcache::native {
namespace {

enum { kTo, kFrom };
constexpr Index kBlockWidth = 64, kElementsInTask = 1 << 13, kShortestTransposed = 8;

void swap_loops(Loops& loops, int one, int other) {
  std::swap(loops.sizes[one], loops.sizes[other]);
  for (const int operand : {kTo, kFrom}) std::swap(loops.strides[operand][one], loops.strides[operand][other]);
}

// Whether the source is contiguous along another loop than the target. If so, that becomes the second.
bool arrange_for_transposing(Loops& loops) {
  if (loops.strides[kTo][0] != 1 || loops.strides[kFrom][0] <= 1) return false;
  const Index* const strides = loops.strides[kFrom];
  const int loop = std::find(strides, strides + loops.rank, 1) - strides;
  if (loop < loops.rank) swap_loops(loops, 1, loop);
  return loop < loops.rank;
}

template <class Element>
void copy_block(const Loops& loops, const Element* from, Element* to, Index rows, Index columns) {
  const Index from_step = loops.strides[kFrom][0], to_step = loops.strides[kTo][0];
  if (columns < kShortestTransposed && rows > columns) {  // as the colours of an image are
    const Index from_row = loops.strides[kFrom][1], to_row = loops.strides[kTo][1];
    for (Index column = 0; column < columns; ++column, from += from_step, to += to_step) {
      _Pragma("GCC unroll 4") for (Index row = 0; row < rows; ++row) to[row * to_row] = from[row * from_row];
    }
    return;
  }
  for (Index row = 0; row < rows; ++row, from += loops.strides[kFrom][1], to += loops.strides[kTo][1]) {
    if (from_step == 1 && to_step == 1) {
      std::memcpy(to, from, columns * sizeof(Element));
    } else if (from_step == 0 && to_step == 1) {
      std::fill_n(to, columns, *from);
    } else {
      for (Index column = 0; column < columns; ++column) to[column * to_step] = from[column * from_step];
    }
  }
}

template <class Element>
void copy_in_blocks(const Kernels& kernels, Loops& loops, const View& from, const View& to) {
  const bool transposes = arrange_for_transposing(loops);
  const Index width = std::min(loops.sizes[0], transposes ? kBlockWidth : kElementsInTask);
  const Index height = rounded_up(pieces(kElementsInTask, width), transposes ? 16 : 1);
  const Index across = pieces(loops.sizes[0], width), down = pieces(loops.sizes[1], height);
  const Index tasks = to.count() / (loops.sizes[0] * loops.sizes[1]) * across * down;
  parallel_for(threads_for(to.count() * 2), tasks, [&](Index task) {
    const Position outer(loops, 2, task / (across * down));
    const Index column = task % across * width, row = task / across % down * height;
    const Index columns = std::min(width, loops.sizes[0] - column), rows = std::min(height, loops.sizes[1] - row);
    const auto start = [&](const View& view, int operand) {
      const Index* const strides = loops.strides[operand];
      return view.as<Element>() + outer.offset(operand) + row * strides[1] + column * strides[0];
    };
    if (transposes && sizeof(Element) == 4 && std::min(rows, columns) >= kShortestTransposed) {
      kernels.transpose(start(from, kFrom), loops.strides[kFrom][0], start(to, kTo), loops.strides[kTo][1], columns,
                        rows);
    } else {
      copy_block(loops, start(from, kFrom), start(to, kTo), rows, columns);
    }
  });
}

}  // namespace

void copy(const Frame& frame, const View& from, const View& to) {
  require(from.dtype == to.dtype && (!from.rank || have_same_shape(from, to)), "a copy's two sides do not fit");
  if (!to.count()) return;
  const View* const operands[] = {&to, &from};
  Loops loops = loops_over(to.sizes, to.rank, order_of(to), operands, 2);
  switch (bytes_of(to.dtype)) {
    case 1:
      return copy_in_blocks<std::uint8_t>(*frame.kernels, loops, from, to);
    case 2:
      return copy_in_blocks<std::uint16_t>(*frame.kernels, loops, from, to);
    case 4:
      return copy_in_blocks<std::uint32_t>(*frame.kernels, loops, from, to);
    case 8:
      return copy_in_blocks<std::uint64_t>(*frame.kernels, loops, from, to);
  }
  refuse("only torch can copy this dtype");
}

Tensor copy_with(const Frame& frame, Arena* arena, const Tensor& tensor, const Dims& strides) {
  Tensor made = new_tensor(arena, tensor.dtype, tensor.shape(), strides);
  copy(frame, tensor, made);
  return made;
}

Tensor with_strides(const Frame& frame, const Tensor& tensor, const Dims& strides, Slot result) {
  require(strides.rank == tensor.rank, "the strides do not fit the tensor");
  if (!has_strides(tensor, strides)) return copy_with(frame, frame.arena_for(result), tensor, strides);
  Tensor same = tensor;
  std::copy_n(strides.numbers, strides.rank, same.strides);
  span_of(same);  // which checks the strides
  return same;
}

Tensor contiguous(const Frame& frame, const Tensor& tensor, Slot result) {
  return with_strides(frame, tensor, contiguous_strides(tensor.shape()), result);
}

Tensor converted(const Frame& frame, const Tensor& tensor, Dtype dtype, Slot result) {
  require(is_float(tensor.dtype) && is_float(dtype), "an operand is not of a float dtype");
  if (tensor.dtype == dtype) return tensor;
  const Order order = order_of(tensor);
  Tensor made = new_tensor(frame.arena_for(result), dtype, tensor.shape(), dense_strides(tensor.shape(), order));
  if (!made.count()) return made;
  Instruction code[2] = {{Operation::kLoad}, {Operation::kStore}};
  const View *const inputs[] = {&tensor}, *const outputs[] = {&made};
  frame.kernels->fused({code, 2, 1, false, loops_over(tensor.sizes, tensor.rank, order, inputs, 1), inputs, outputs});
  return made;
}

Dims dense_strides(const Dims& shape, const Order& order) {
  require_valid_shape(shape.numbers, shape.rank);
  Dims strides = shape;
  Index stride = 1;
  for (int place = 0; place < shape.rank; ++place) {
    strides[order.dims[place]] = stride;
    stride *= std::max<Index>(shape[order.dims[place]], 1);
  }
  return strides;
}

Tensor permuted(const Tensor& tensor, const Dims& dims) {
  constexpr char kNoPermutation[] = "the dimensions are no permutation of the tensor's";
  require(dims.rank == tensor.rank, kNoPermutation);
  Tensor result = tensor;
  unsigned seen = 0;
  for (int dim = 0; dim < dims.rank; ++dim) {
    require(dims[dim] >= 0 && dims[dim] < dims.rank && !(seen >> dims[dim] & 1), kNoPermutation);
    seen |= 1u << dims[dim];
    result.sizes[dim] = tensor.sizes[dims[dim]], result.strides[dim] = tensor.strides[dims[dim]];
  }
  return result;
}

}  // namespace modcache::native
