// Attention. Keys and values each come as one tensor, or as a cache and its new rows.
#include <algorithm>
#include <cmath>
#include <optional>

#include "steps/steps.h"

namespace modcache::native {
namespace {

constexpr Index kMostQueriesOfDecoding = 4;
constexpr char kOperandsDoNotFit[] = "attention's operands do not fit each other";

struct AttentionOperands {
  Tensor query, key, value, new_key, new_value, mask;  // the last three may have no memory

  Index keys() const { return key.sizes[2] + (new_key.memory ? new_key.sizes[2] : 0); }
};

void require_fitting_rows(const Tensor& query, const Tensor& first_value, const Tensor& key, const Tensor& value) {
  const Index heads = first_value.sizes[1], width = first_value.sizes[3];
  require(key.rank == 4 && value.rank == 4 && key.sizes[3] == query.sizes[3] && value.sizes[3] == width &&
              key.sizes[0] == query.sizes[0] && value.sizes[0] == query.sizes[0] && key.sizes[1] == heads &&
              value.sizes[1] == heads && key.sizes[2] == value.sizes[2],
          kOperandsDoNotFit);
}

void require_fitting_operands(const AttentionOperands& given) {
  const Tensor &query = given.query, &value = given.value;
  require(query.rank == 4 && !given.new_key.memory == !given.new_value.memory, kOperandsDoNotFit);
  require_fitting_rows(query, value, given.key, value);
  if (given.new_key.memory) require_fitting_rows(query, value, given.new_key, given.new_value);
  require(value.sizes[1] && query.sizes[1] % value.sizes[1] == 0 && query.sizes[3] && value.sizes[3] && given.keys(),
          kOperandsDoNotFit);
  const Index work[] = {query.sizes[0], query.sizes[1], query.sizes[2], given.keys(), query.sizes[3] + value.sizes[3]};
  require_valid_shape(work, 5);
}

// The tensor is left with contiguous features, and the result is what a kernel takes.
const View* prepared(const Frame& frame, Tensor& tensor, Dtype dtype) {
  if (!tensor.memory) return nullptr;
  tensor = converted(frame, tensor, dtype);
  if (tensor.sizes[3] > 1 && tensor.strides[3] != 1) tensor = contiguous(frame, tensor);
  return &tensor;
}

// With four dimensions and every key. What it only repeats has one element, so that converting it costs little.
Tensor smallest_mask(const Tensor& mask, const Tensor& query, Index keys) {
  Tensor whole = expanded(mask, {query.sizes[0], query.sizes[1], query.sizes[2], keys});
  for (int dim = 0; dim < 3; ++dim) {
    if (whole.sizes[dim] && !whole.strides[dim]) whole.sizes[dim] = 1;
  }
  return whole;
}

struct AttentionSettings {
  std::optional<float> scale;  // by default it follows from the depth
  bool is_causal, may_round;
  Dtype dtype;

  float scale_for(const Tensor& query) const {
    return scale.value_or(1 / std::sqrt(static_cast<double>(query.sizes[3])));
  }
};

std::optional<float> read_scale(Line& line) {
  return line.skip("_") ? std::nullopt : std::optional<float>(line.real());
}

Tensor or_none(const Frame& frame, Slot slot) { return slot == kNoSlot ? Tensor() : frame[slot]; }

// For an operand that is [batch, head, position, feature]. The heads of one position lie side by side.
Tensor new_heads(const Frame& frame, Slot result, Dtype dtype, const Tensor& like, Index features) {
  return frame.new_contiguous(result, dtype, {like.sizes[0], like.sizes[2], like.sizes[1], features});
}

// `statistics` may be a slot for what the backward pass needs.
Tensor attend(Frame& frame, Slot result, Slot statistics, AttentionOperands given, const AttentionSettings& settings) {
  require_fitting_operands(given);
  const Tensor& query = given.query;
  if (given.mask.memory) given.mask = smallest_mask(given.mask, query, given.keys());
  const bool is_decoding = query.sizes[2] <= kMostQueriesOfDecoding && !settings.is_causal && statistics == kNoSlot;
  if (given.new_key.memory && !is_decoding) {
    given.key = joined(frame, {given.key, given.new_key}, 2);
    given.value = joined(frame, {given.value, given.new_value}, 2);
    given.new_key = given.new_value = {};
  }
  // Decoding computes in the dtype of the cache, which is by far its largest operand.
  const auto dtype_for = [&](Dtype own) {
    return is_decoding ? given.key.dtype : own == Dtype::kBfloat16 ? own : Dtype::kFloat32;
  };
  const auto operand = [&](Tensor& tensor) { return prepared(frame, tensor, dtype_for(tensor.dtype)); };
  const Dtype dtype = dtype_for(settings.dtype);
  const Tensor y = new_heads(frame, dtype == settings.dtype ? result : kNoSlot, dtype, query, given.value.sizes[3]);
  if (statistics != kNoSlot)
    frame.values[statistics] = permuted(frame.new_contiguous(statistics, Dtype::kFloat32, Dims(y.sizes, 3)), {0, 2, 1});
  const AttentionCall call{operand(given.query),
                           operand(given.key),
                           operand(given.value),
                           operand(given.new_key),
                           operand(given.new_value),
                           is_decoding ? prepared(frame, given.mask, Dtype::kFloat32) : operand(given.mask),
                           &y,
                           settings.scale_for(query),
                           settings.is_causal,
                           settings.may_round,
                           statistics == kNoSlot ? nullptr : frame[statistics].as<float>()};
  if (y.count()) (is_decoding ? frame.kernels->decoding_attention : frame.kernels->attention)(call);
  return converted(frame, permuted(y, {0, 2, 1, 3}), settings.dtype, result);
}

}  // namespace

Action read_attention(Line& line) {
  require(line.writes.size() == 1 || line.writes.size() == 2, "attention has one or two results");
  const Slot result = line.writes[0], statistics = line.writes.size() == 2 ? line.writes[1] : kNoSlot;
  const Slot query = line.value(), key = line.value(), value = line.value();
  const Slot new_key = line.optional_value(), new_value = line.optional_value(), mask = line.optional_value();
  const AttentionSettings settings{read_scale(line), line.flag(), line.flag(), line.dtype()};
  return [=](Frame& frame) {
    const AttentionOperands given{
        frame[query],        frame[key], frame[value], or_none(frame, new_key), or_none(frame, new_value),
        or_none(frame, mask)};
    frame.values[result] = attend(frame, result, statistics, given, settings);
  };
}

// Those of the query, the key and the value.
Action read_attention_gradients(Line& line) {
  require(line.writes.size() == 3, "attention has three gradients");
  const Slot query = line.value(), key = line.value(), value = line.value(), mask = line.optional_value();
  const Slot given_result = line.value(), given_statistics = line.value(), given_tangent = line.value();
  const AttentionSettings settings{read_scale(line), line.flag(), false, Dtype::kFloat32};
  return [=, results = line.writes](Frame& frame) {
    AttentionOperands given{frame[query], frame[key], frame[value], {}, {}, or_none(frame, mask)};
    require_fitting_operands(given);
    if (given.mask.memory) given.mask = smallest_mask(given.mask, given.query, given.keys());
    Tensor y = frame[given_result], tangent = frame[given_tangent];
    const Tensor& own = frame[given_statistics];
    require(y.rank == 4 && y.count() && own.rank == 3 && have_same_shape(y, tangent) &&
                y.sizes[3] == given.value.sizes[3] && std::equal(y.sizes, y.sizes + 3, given.query.sizes) &&
                std::equal(y.sizes, y.sizes + 3, own.sizes),
            kOperandsDoNotFit);
    const Tensor statistics = contiguous(frame, converted(frame, permuted(own, {0, 2, 1}), Dtype::kFloat32));
    const Tensor* const sources[] = {&given.query, &given.key, &given.value};
    Tensor made[3];
    for (int n = 0; n < 3; ++n)
      made[n] = new_heads(frame, results[n], Dtype::kFloat32, *sources[n], sources[n]->sizes[3]);
    const auto operand = [&](Tensor& tensor) { return prepared(frame, tensor, Dtype::kFloat32); };
    frame.kernels->attention_gradients({operand(given.query), operand(given.key), operand(given.value),
                                        operand(given.mask), operand(y), operand(tangent), statistics.as<float>(), made,
                                        made + 1, made + 2, settings.scale_for(given.query), settings.is_causal});
    for (int n = 0; n < 3; ++n) frame.values[results[n]] = permuted(made[n], {0, 2, 1, 3});
  };
}

}  // namespace modcache::native
