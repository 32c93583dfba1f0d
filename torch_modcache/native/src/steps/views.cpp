// Steps that look at the same memory in another way.
#include <algorithm>

#include "steps/steps.h"

namespace modcache::native {
namespace {

void require_dim(const Tensor& tensor, int dim) {
  require(dim < tensor.rank && bytes_of(tensor.dtype), "the tensor has no such dimension, or is for torch alone");
}

// Sizes of a step. Mostly they are all constants, and are then read without a visit to each.
class Sizes {
 public:
  explicit Sizes(std::vector<Size> sizes) {
    const auto is_constant = [](const Size& size) { return size.kind == Size::Kind::kConstant; };
    if (sizes.size() <= kMostDims && std::all_of(sizes.begin(), sizes.end(), is_constant)) {
      constants_ = values_of(sizes, nullptr);
    } else {
      varying_ = std::move(sizes);
    }
  }

  Dims in(const Frame& frame) const {
    return varying_.empty() ? constants_ : values_of(varying_, frame.symbols.data());
  }

 private:
  std::vector<Size> varying_;
  Dims constants_;
};

// One size may be -1, for all that the others leave.
void complete_shape(Dims& shape, Index count) {
  Index* const open = std::find(shape.numbers, shape.numbers + shape.rank, -1);
  const bool has_open = open != shape.numbers + shape.rank;
  if (has_open) *open = 1;
  require_valid_shape(shape.numbers, shape.rank);
  Index others = 1;
  for (int dim = 0; dim < shape.rank; ++dim) others *= shape[dim];
  if (has_open && others) *open = count / others, others *= *open;
  require(others == count, "a new shape has another number of elements");
}

// A new dimension must lie within one stretch of the old ones that a single stride can walk.
bool find_strides(const View& old, const Dims& shape, Dims& strides) {
  int next = old.rank;
  Index stride = 1, left = 1;  // of the stretch
  for (int dim = shape.rank; dim-- > 0;) {
    if (left == 1 && shape[dim] > 1) {
      for (; next > 0; --next) {
        if (old.sizes[next - 1] == 1) continue;
        if (left == 1) stride = old.strides[next - 1];
        if (old.strides[next - 1] != stride * left) break;
        left *= old.sizes[next - 1];
      }
    }
    if (left % shape[dim]) return false;
    strides[dim] = stride;
    stride *= shape[dim], left /= shape[dim];
  }
  return true;
}

}  // namespace

Tensor reshaped(const Frame& frame, const Tensor& tensor, Dims shape, Slot result) {
  complete_shape(shape, tensor.count());
  Dims strides = contiguous_strides(shape), found = strides;
  const bool is_contiguous = tensor.is_contiguous(), is_strided = !is_contiguous && find_strides(tensor, shape, found);
  if (is_strided) strides = found;
  Tensor made = is_contiguous || is_strided ? tensor : contiguous(frame, tensor, result);
  made.rank = shape.rank;
  for (int dim = 0; dim < shape.rank; ++dim) made.sizes[dim] = shape[dim], made.strides[dim] = strides[dim];
  return made;
}

// A size of -1 stays as it is.
Tensor expanded(const Tensor& tensor, const Dims& shape) {
  constexpr char kCannotExpand[] = "the tensor cannot be expanded to this shape";
  require(shape.rank >= tensor.rank, kCannotExpand);
  Tensor made = tensor;
  made.rank = shape.rank;
  for (int dim = 0; dim < shape.rank; ++dim) {
    const int old = dim - (shape.rank - tensor.rank);
    const bool stays = old >= 0 && (shape[dim] == -1 || shape[dim] == tensor.sizes[old]);
    require(stays || old < 0 || tensor.sizes[old] == 1, kCannotExpand);
    made.sizes[dim] = stays ? tensor.sizes[old] : shape[dim], made.strides[dim] = stays ? tensor.strides[old] : 0;
  }
  require_valid_shape(made.sizes, made.rank);
  return made;
}

Action read_reshape(Line& line) {
  const Slot result = line.result(), x = line.value();
  return [=, shape = Sizes(line.sizes())](Frame& frame) {
    frame.values[result] = reshaped(frame, frame[x], shape.in(frame), result);
  };
}

// Joins the dimensions from the first to the last.
Action read_flatten(Line& line) {
  const Slot result = line.result(), x = line.value();
  const int first = read_dim(line), last = line.integer(first, kMostDims - 1);
  return [=](Frame& frame) {
    const Tensor& tensor = frame[x];
    require_dim(tensor, last);
    Dims shape(tensor.sizes, first + 1);
    for (int dim = first + 1; dim < tensor.rank; ++dim)
      dim <= last ? static_cast<void>(shape[first] *= tensor.sizes[dim]) : shape.push_back(tensor.sizes[dim]);
    frame.values[result] = reshaped(frame, tensor, shape, result);
  };
}

Action read_permute(Line& line) {
  const Slot result = line.result(), x = line.value();
  return [=, dims = Sizes(line.sizes())](Frame& frame) { frame.values[result] = permuted(frame[x], dims.in(frame)); };
}

Action read_unsqueeze(Line& line) {
  const Slot result = line.result(), x = line.value();
  return [=, dim = read_dim(line)](Frame& frame) {
    Tensor& made = frame.values[result] = frame[x];
    require(dim <= made.rank && made.rank < kMostDims, "no dimension can be added there");
    std::copy_backward(made.sizes + dim, made.sizes + made.rank, made.sizes + made.rank + 1);
    std::copy_backward(made.strides + dim, made.strides + made.rank, made.strides + made.rank + 1);
    made.strides[dim] = dim < made.rank ? made.sizes[dim] * made.strides[dim] : 1, made.sizes[dim] = 1;
    made.strides[dim] = std::min(made.strides[dim], kMostElements);
    ++made.rank;
  };
}

Action read_squeeze(Line& line) {
  const Slot result = line.result(), x = line.value();
  return [=, dim = read_dim(line)](Frame& frame) {
    Tensor& made = frame.values[result] = frame[x];
    require_dim(made, dim);
    require(made.sizes[dim] == 1, "a dimension that is removed has more than one element");
    select(made, dim, 0);
  };
}

Action read_expand(Line& line) {
  const Slot result = line.result(), x = line.value();
  return [=, shape = Sizes(line.sizes())](Frame& frame) { frame.values[result] = expanded(frame[x], shape.in(frame)); };
}

Action read_expand_as(Line& line) {
  const Slot result = line.result(), x = line.value(), other = line.value();
  return [=](Frame& frame) { frame.values[result] = expanded(frame[x], frame[other].shape()); };
}

// As in Python, a negative bound counts from the end, and a bound beyond the end stops there.
Action read_slice(Line& line) {
  const Slot result = line.result(), x = line.value();
  const int dim = read_dim(line);
  const Size start = line.size(), stop = line.size(), step = line.size();
  return [=](Frame& frame) {
    Tensor& made = frame.values[result] = frame[x];
    require_dim(made, dim);
    const Index length = made.sizes[dim], stride = std::min(step.value(frame.symbols.data()), length + 1);
    require(stride > 0, "a slice's step is not positive");
    const auto within = [&](const Size& bound) {
      const Index value = bound.value(frame.symbols.data());
      return std::clamp<Index>(value < 0 ? value + length : value, 0, length);
    };
    const Index first = within(start);
    made.sizes[dim] = pieces(std::max<Index>(within(stop) - first, 0), stride);
    if (made.count()) made.data += first * made.strides[dim] * bytes_of(made.dtype);
    if (made.sizes[dim] > 1) made.strides[dim] *= stride;
  };
}

Action read_select(Line& line) {
  const Slot result = line.result(), x = line.value();
  const int dim = read_dim(line);
  return [=, index = line.size()](Frame& frame) {
    Tensor& made = frame.values[result] = frame[x];
    require_dim(made, dim);
    const Index length = made.sizes[dim], given = index.value(frame.symbols.data());
    require(given >= -length && given < length, "an index is out of range");
    select(made, dim, given < 0 ? given + length : given);
  };
}

}  // namespace modcache::native
