// Products of matrices that may both change from call to call.
#include "steps/layers.h"

namespace modcache::native {
namespace {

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
Tensor multiply_on_panels(const Frame& frame, Slot result, const Tensor& left, const Tensor& weight,
                          const Tensor* bias) {
  Tensor words = contiguous(frame, weight);
  words.dtype = Dtype::kInt32, words.sizes[1] /= 2, words.strides[0] = words.sizes[1];
  const Tensor panels = panels_of(frame, kNoSlot, reshaped(frame, words, {words.sizes[0], 1, words.sizes[1]}), nullptr);
  return run_layer(frame, result, {&left, &panels, nullptr, bias, nullptr},
                   {LayerKind::kBfloat16, words.sizes[0], {}, Activation::kNone, left.dtype});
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

Tensor multiply(Frame& frame, Slot result, const Tensor& left, const Tensor& right, const Tensor* bias) {
  const int rank = left.rank;
  const bool is_batched = rank == 3 && left.sizes[0] == right.sizes[0] && !bias;
  require((rank == 2 || is_batched) && right.rank == rank && left.sizes[rank - 1] == right.sizes[rank - 2],
          "the matrices do not fit each other");
  const Dtype dtype = left.dtype;
  Dims shape = left.shape();
  const Index features = shape[rank - 1] = right.sizes[rank - 1];
  require(is_float(dtype) && right.dtype == dtype, "the matrices are not of one float dtype");
  require(!bias || (bias->dtype == dtype && bias->rank == 1 && bias->sizes[0] == features), "the bias does not fit");
  const Tensor weight = permuted(right, is_batched ? Dims{0, 2, 1} : Dims{1, 0});
  const Way way = way_to_multiply(*frame.kernels, shape[rank - 2], weight);
  if (way == Way::kOnPanels) return multiply_on_panels(frame, result, left, weight, bias);
  Tensor y = frame.new_contiguous(result, dtype, shape);
  if (way == Way::kInBlocks) {
    multiply_in_blocks(frame, left, right, bias, y);
  } else if (way == Way::kAsTheyLie) {
    const Tensor dense_bias = bias ? contiguous(frame, *bias) : Tensor();
    frame.kernels->linear(contiguous(frame, left), weight, bias ? &dense_bias : nullptr, y);
  } else {
    multiply_in_torch(frame, left, right, bias, y);
  }
  return y;
}

}  // namespace

Action read_product(Line& line) {
  const Slot result = line.result(), left = line.value(), right = line.value(), bias = line.optional_value();
  return [=](Frame& frame) {
    frame.values[result] = multiply(frame, result, frame[left], frame[right], frame.optional(bias));
  };
}

}  // namespace modcache::native
