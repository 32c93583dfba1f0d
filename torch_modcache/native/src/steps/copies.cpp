// Steps that only move numbers.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "steps/steps.h"
#include "threads.h"

namespace modcache::native {
namespace {

View narrowed(View view, int dim, Index start, Index length) {
  view.data += start * view.strides[dim] * bytes_of(view.dtype);
  view.sizes[dim] = length;
  return view;
}

Dims strides_in_order(const Tensor& tensor, const Dims& outermost_first) {
  const Dims dense = contiguous_strides(permuted(tensor, outermost_first).shape());
  Dims strides = dense;
  for (int place = 0; place < dense.rank; ++place) strides[outermost_first[place]] = dense[place];
  return strides;
}

}  // namespace

// The result has the layout of the largest part, so that images stay channels-last.
Tensor joined(const Frame& frame, const std::vector<Tensor>& parts, int dim, Slot result) {
  constexpr char kCannotJoin[] = "the tensors cannot be joined";
  require(!parts.empty() && dim < parts[0].rank, kCannotJoin);
  Dims shape = parts[0].shape();
  shape[dim] = 0;
  const Tensor* largest = &parts[0];
  for (const Tensor& part : parts) {
    require(part.rank == shape.rank && shape[dim] <= kMostElements, kCannotJoin);
    shape[dim] += part.sizes[dim];
    if (part.count() > largest->count()) largest = &part;
  }
  Tensor made = new_tensor(frame.arena_for(result), parts[0].dtype, shape, dense_strides(shape, order_of(*largest)));
  Index start = 0;
  for (const Tensor& part : parts) {
    if (made.count()) copy(frame, part, narrowed(made, dim, start, part.sizes[dim]));
    start += part.sizes[dim];
  }
  return made;
}

// Dense, with its dimensions in this order from the outermost. It copies only if it must.
Action read_in_order(Line& line) {
  const Slot result = line.result(), x = line.value();
  return [=, dims = line.sizes()](Frame& frame) {
    const Dims strides = strides_in_order(frame[x], values_of(dims, frame.symbols.data()));
    frame.values[result] = with_strides(frame, frame[x], strides, result);
  };
}

Action read_lay_out(Line& line) {
  const Slot result = line.result(), x = line.value();
  return [=, strides = line.sizes()](Frame& frame) {
    frame.values[result] = with_strides(frame, frame[x], values_of(strides, frame.symbols.data()), result);
  };
}

// As `in_order`, but always into memory of its own, whose first element it is.
Action read_copy(Line& line) {
  const Slot result = line.result(), x = line.value();
  return [=, dims = line.sizes()](Frame& frame) {
    const Dims strides = strides_in_order(frame[x], values_of(dims, frame.symbols.data()));
    frame.values[result] = copy_with(frame, frame.arena_for(result), frame[x], strides);
  };
}

Action read_cat(Line& line) {
  const Slot result = line.result();
  const std::vector<Slot> slots = line.values();
  return [=, dim = read_dim(line)](Frame& frame) {
    std::vector<Tensor> parts;
    for (const Slot slot : slots) parts.push_back(frame[slot]);
    frame.values[result] = joined(frame, parts, dim, result);
  };
}

// A negative amount cuts elements off.
Action read_pad(Line& line) {
  const Slot result = line.result(), x = line.value(), filler = line.value();
  const std::vector<Size> before = line.sizes(), after = line.sizes();
  return [=](Frame& frame) {
    View inner = frame[x];
    const Dims first = values_of(before, frame.symbols.data()), last = values_of(after, frame.symbols.data());
    require(first.rank == inner.rank && last.rank == inner.rank && !frame[filler].rank, "the padding does not fit");
    Dims shape = frame[x].shape();
    for (int dim = 0; dim < inner.rank; ++dim) {
      const auto [least, most] = std::minmax({first[dim], last[dim]});
      require(least >= -kMostElements && most <= kMostElements, "the padding is too large");
      const Index start = std::max<Index>(-first[dim], 0), length = shape[dim] - start + std::min<Index>(last[dim], 0);
      require(length >= 0, "the padding cuts off more than there is");
      inner = narrowed(inner, dim, inner.count() && length ? start : 0, length);
      shape[dim] += first[dim] + last[dim];
    }
    const Dims strides = dense_strides(shape, order_of(frame[x]));
    View target = frame.values[result] = new_tensor(frame.arena_for(result), inner.dtype, shape, strides);
    for (int dim = 0; dim < inner.rank && target.count(); ++dim) {
      const Index start = std::max<Index>(first[dim], 0), stop = start + inner.sizes[dim];
      copy(frame, frame[filler], narrowed(target, dim, 0, start));
      copy(frame, frame[filler], narrowed(target, dim, stop, shape[dim] - stop));
      target = narrowed(target, dim, start, inner.sizes[dim]);
    }
    if (target.count()) copy(frame, inner, target);
  };
}

Action read_embedding(Line& line) {
  const Slot result = line.result(), weight = line.value(), indices = line.value();
  return [=](Frame& frame) {
    const Tensor &table = frame[weight], rows = contiguous(frame, frame[indices]);
    require(table.rank == 2 && (rows.dtype == Dtype::kInt64 || rows.dtype == Dtype::kInt32),
            "an embedding takes a matrix and integers");
    Dims shape = rows.shape();
    shape.push_back(table.sizes[1]);
    const Tensor& made = frame.values[result] = frame.new_contiguous(result, table.dtype, shape);
    // Read once, since another thread could change an index after it has been checked.
    const Scratch<Index> checked(rows.count());
    for (Index n = 0; n < rows.count(); ++n) {
      const Index row = checked.part()[n] =
          rows.dtype == Dtype::kInt64 ? rows.as<std::int64_t>()[n] : rows.as<std::int32_t>()[n];
      require(row >= 0 && row < table.sizes[0], "an index is out of range");
    }
    const Index width = table.sizes[1], bytes = bytes_of(table.dtype), step = table.strides[1] * bytes;
    parallel_for(threads_for(made.count() * 2), width ? rows.count() : 0, [&](Index n) {
      const char* const from = table.data + checked.part()[n] * table.strides[0] * bytes;
      char* const to = made.data + n * width * bytes;
      if (step == bytes) return static_cast<void>(std::memcpy(to, from, width * bytes));
      for (Index column = 0; column < width; ++column) std::memcpy(to + column * bytes, from + column * step, bytes);
    });
  };
}

// Of int64, in steps of one.
Action read_arange(Line& line) {
  const Slot result = line.result();
  const Size start = line.size(), stop = line.size();
  return [=](Frame& frame) {
    const Index first = start.value(frame.symbols.data());
    Index count;
    require(!__builtin_sub_overflow(stop.value(frame.symbols.data()), first, &count), "a range is too long");
    const Tensor& made = frame.values[result] = frame.new_contiguous(result, Dtype::kInt64, {count});
    std::iota(made.as<Index>(), made.as<Index>() + count, first);
  };
}

}  // namespace modcache::native
