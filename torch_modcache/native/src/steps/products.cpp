// Products of matrices that may both change from call to call.
#include <algorithm>

#include "steps/layers.h"

namespace modcache::native {
namespace {

constexpr char kMatricesDoNotFit[] = "the matrices do not fit each other";

void multiply_in_torch(Frame& frame, const Tensor& left, const Tensor& right, const Tensor* bias, const Tensor& y) {
  const Clock::time_point start = Clock::now();
  const OwnedHandle out = for_torch(y), one = for_torch(left), other = for_torch(right);
  const auto plain = y.rank == 3 ? torch_api.bmm_out : torch_api.mm_out;
  require_success(bias ? torch_api.addmm_out(out.get(), for_torch(*bias).get(), one.get(), other.get(), 1, 1)
                       : plain(out.get(), one.get(), other.get()));
  frame.time_in_torch += Clock::now() - start;
}

// With three dimensions, and with contiguous rows or columns.
Tensor as_matrices(const Frame& frame, const Tensor& given) {
  const Tensor three = given.rank == 3 ? given : expanded(given, {1, -1, -1});
  return three.strides[1] == 1 || three.strides[2] == 1 ? three : contiguous(frame, three);
}

void multiply_in_blocks(const Frame& frame, const Tensor& left, const Tensor& right, const Tensor* bias,
                        const Tensor& y) {
  const Tensor padded = bias ? for_whole_panels(frame, bias, bias->sizes[0]) : Tensor();
  frame.kernels->product(as_matrices(frame, left), as_matrices(frame, right), bias ? &padded : nullptr,
                         as_matrices(frame, y));
}

// Of bfloat16, with an even depth.
void multiply_on_panels(const Frame& frame, const Tensor& left, const Tensor& weight, const Tensor* bias,
                        const Tensor& y) {
  Tensor words = contiguous(frame, weight);
  const Index features = words.sizes[0];
  words.dtype = Dtype::kInt32, words.sizes[1] /= 2, words.strides[0] = words.sizes[1];
  const Tensor panels = panels_of(frame, kNoSlot, reshaped(frame, words, {features, 1, words.sizes[1]}), nullptr);
  const Tensor x = as_image(frame, left), padded = for_whole_panels(frame, bias, features);
  compute_layer(frame, {&x, &panels, nullptr, &padded, nullptr},
                {LayerKind::kBfloat16, features, {}, Activation::kNone, y.dtype}, as_image(frame, y));
}

enum class Way { kInBlocks, kOnPanels, kAsTheyLie, kInTorch };

// `weight` is the right factor, turned round.
Way way_to_multiply(const Kernels& kernels, Index rows, const Tensor& weight) {
  constexpr Index kFewestRows = 4, kFewestFeatures = 4, kFewestFeaturesToPack = 32;
  const Index features = weight.sizes[weight.rank - 2], depth = weight.sizes[weight.rank - 1];
  if (!(rows && weight.count())) return Way::kInTorch;
  const bool can_stay = weight.rank == 2 && weight.is_contiguous(), is_float32 = weight.dtype == Dtype::kFloat32;
  // Rearranging the weight pays only if many rows use it.
  const bool has_many_rows = rows > (kernels.has_tile_unit && !is_float32 ? 16 : 127);
  if (is_float32 && features >= kFewestFeatures && (can_stay ? has_many_rows : rows >= kFewestRows))
    return Way::kInBlocks;
  const bool has_words = weight.rank == 2 && weight.dtype == Dtype::kBfloat16 && depth % 2 == 0;
  if (has_words && has_many_rows && features >= kFewestFeaturesToPack) return Way::kOnPanels;
  return can_stay ? Way::kAsTheyLie : Way::kInTorch;
}

// The operands fit each other, and `y` is contiguous.
void multiply(Frame& frame, const Tensor& left, const Tensor& right, const Tensor* bias, const Tensor& y) {
  const Tensor weight = permuted(right, y.rank == 3 ? Dims{0, 2, 1} : Dims{1, 0});
  switch (way_to_multiply(*frame.kernels, y.sizes[y.rank - 2], weight)) {
    case Way::kInBlocks:
      return multiply_in_blocks(frame, left, right, bias, y);
    case Way::kOnPanels:
      return multiply_on_panels(frame, left, weight, bias, y);
    case Way::kAsTheyLie: {
      const Tensor dense_bias = bias ? contiguous(frame, *bias) : Tensor();
      return frame.kernels->linear(contiguous(frame, left), weight, bias ? &dense_bias : nullptr, y);
    }
    case Way::kInTorch:
      return multiply_in_torch(frame, left, right, bias, y);
  }
}

Tensor new_product(const Frame& frame, Slot result, const Tensor& left, const Tensor& right) {
  require(left.sizes[left.rank - 1] == right.sizes[right.rank - 2], kMatricesDoNotFit);
  require(is_float(left.dtype) && right.dtype == left.dtype, "the matrices are not of one float dtype");
  Dims shape = left.shape();
  shape[left.rank - 1] = right.sizes[right.rank - 1];
  return frame.new_contiguous(result, left.dtype, shape);
}

Tensor rows_of(Tensor tensor, Index start, Index stop) {
  tensor.data += start * tensor.strides[0] * bytes_of(tensor.dtype), tensor.sizes[0] = stop - start;
  return tensor;
}

}  // namespace

Action read_product(Line& line) {
  const Slot result = line.result(), given_left = line.value(), given_right = line.value(),
             given_bias = line.optional_value();
  return [=](Frame& frame) {
    const Tensor &left = frame[given_left], &right = frame[given_right], *const bias = frame.optional(given_bias);
    const bool is_batched = left.rank == 3 && left.sizes[0] == right.sizes[0] && !bias;
    require((left.rank == 2 || is_batched) && right.rank == left.rank, kMatricesDoNotFit);
    require(!bias || (bias->dtype == left.dtype && bias->rank == 1 && bias->sizes[0] == right.sizes[1]),
            "the bias does not fit");
    multiply(frame, left, right, bias, frame.values[result] = new_product(frame, result, left, right));
  };
}

// Each of the right matrices takes the rows up to its offset, as the experts of a mixture do. Later rows are zeros.
Action read_grouped_product(Line& line) {
  const Slot result = line.result(), given_left = line.value(), given_right = line.value(),
             given_offsets = line.value();
  return [=](Frame& frame) {
    const Tensor &left = frame[given_left], &right = frame[given_right], &offsets = frame[given_offsets];
    require(left.rank == 2 && right.rank == 3 && offsets.rank == 1 && offsets.dtype == Dtype::kInt32 &&
                offsets.sizes[0] == right.sizes[0],
            kMatricesDoNotFit);
    const Tensor& y = frame.values[result] = new_product(frame, result, left, right);
    Index start = 0;
    for (Index group = 0; group < right.sizes[0]; ++group) {
      const Index stop = offsets.as<std::int32_t>()[group * offsets.strides[0]];
      require(stop >= start && stop <= left.sizes[0], "the offsets do not fit the rows");
      const Tensor own = reshaped(frame, rows_of(right, group, group + 1), Dims(right.sizes + 1, 2));
      if (stop > start) multiply(frame, rows_of(left, start, stop), own, nullptr, rows_of(y, start, stop));
      start = stop;
    }
    const Tensor rest = rows_of(y, start, y.sizes[0]);
    std::fill_n(rest.data, rest.count() * bytes_of(y.dtype), 0);
  };
}

}  // namespace modcache::native
