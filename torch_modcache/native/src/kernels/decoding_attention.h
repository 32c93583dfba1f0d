// Attention for the few queries of decoding. It reads keys and values once, where they lie: a
// cache and its new rows need not be joined, and a head that several queries share need not be repeated.
//
// The keys are divided into stretches, each with a softmax of its own. Those are weighed against each other at the end.
#pragma once

#include <cmath>

#include "kernels/functions.h"
#include "kernels/operands.h"

namespace modcache::native {
namespace {

constexpr Index kStretch = 128, kKeysAhead = 12;
constexpr int kMostRows = 4, kColumnVectors = kRegisters / 8;

// Every operand is [batch, head, position, feature]. The mask is float32, and its features are the keys.
struct Decoding {
  Operand query, key, value, new_key, new_value, mask;
  float scale;
  Index batch = query.sizes[0], heads = query.sizes[1], queries = query.sizes[2], depth = query.sizes[3];
  Index key_heads = key.sizes[1], old_keys = key.sizes[2], keys = old_keys + (new_key.data ? new_key.sizes[2] : 0);
  Index width = value.sizes[3], padded_depth = rounded_up(depth, kLanes), padded_width = rounded_up(width, kLanes);
  Index rows = heads / key_heads * queries;  // that read one head of keys
  Index stretches = pieces(keys, kStretch);
  Index part_size = padded_width + kLanes;  // the weighted sum of values, then the largest score and the shares' sum

  template <class Element>
  static const Element* at(const Operand& of, Index sequence, Index head, Index position) {
    const auto step = [&](int dim) { return of.sizes[dim] == 1 ? 0 : of.strides[dim]; };
    return of.as<Element>() + sequence * step(0) + head * step(1) + position * step(2);
  }
};

template <class Number>
INLINE void prefetch(const Number* numbers, Index count) {
  for (Index n = 0; n < count; n += 64 / sizeof(Number)) __builtin_prefetch(numbers + n, 0, 3);
}

template <class Number>
class Stretch {
 public:
  Stretch(const Decoding& d, Index sequence, Index key_head, Index number)
      : d_(d), sequence_(sequence), key_head_(key_head), first_(number * kStretch) {
    find_rows(d.key, d.new_key, keys_);
    find_rows(d.value, d.new_value, values_);
  }

  template <int Rows>
  void attend(Index first_row, float* queries, float* parts) const {
    alignas(64) float scores[Rows][kStretch];
    for (Index r = 0; r < Rows; ++r) {
      const Number* const query =
          d_.at<Number>(d_.query, sequence_, head_of(first_row + r), position_of(first_row + r));
      for (Index k = 0; k < d_.depth; k += kLanes)
        store(queries + r * d_.padded_depth + k, load(query + k, d_.depth - k) * d_.scale);
    }
    score<Rows>(queries, scores);
    for (Index r = 0; r < Rows; ++r) exponentiate(scores[r], first_row + r, parts + r * d_.part_size + d_.padded_width);
    Index column = 0;
    for (; column + kColumnVectors * kLanes <= d_.width; column += kColumnVectors * kLanes)
      weigh<Rows, kColumnVectors>(scores, column, kLanes, parts);
    for (; column < d_.width; column += kLanes) weigh<Rows, 1>(scores, column, d_.width - column, parts);
  }

 private:
  Index head_of(Index row) const { return key_head_ * (d_.heads / d_.key_heads) + row / d_.queries; }
  Index position_of(Index row) const { return row % d_.queries; }

  // Those beyond the last key repeat it.
  void find_rows(const Operand& old, const Operand& added, const Number** rows) const {
    const Number* const start = d_.at<Number>(old, sequence_, key_head_, 0);
    for (Index n = 0; n < rounded_up(count_, kLanes) + kKeysAhead; ++n) {
      const Index key = std::min(first_ + n, d_.keys - 1);
      rows[n] = key < d_.old_keys ? start + key * old.strides[2]
                                  : d_.at<Number>(added, sequence_, key_head_, key - d_.old_keys);
    }
  }

  template <int Rows>
  INLINE void score(const float* queries, float (&scores)[Rows][kStretch]) const {
    const Index depth = d_.depth, padded_depth = d_.padded_depth, width = d_.width;
    for (Index first = 0; first < count_; first += kLanes) {
      Vector products[Rows][kLanes];
      for (Index n = 0; n < kLanes; ++n) {
        prefetch(keys_[first + n + kKeysAhead], depth), prefetch(values_[first + n], width);
        Vector sums[Rows] = {};
        const auto add = [&](Index k, Index count) __attribute__((always_inline)) {
          const Vector key = load(keys_[first + n] + k, count);
          UNROLLED for (int r = 0; r < Rows; ++r) sums[r] += key * load(queries + r * padded_depth + k);
        };
        Index k = 0;
        for (; k + 2 * kLanes <= depth; k += 2 * kLanes) add(k, kLanes), add(k + kLanes, kLanes);
        for (; k < depth; k += kLanes) add(k, depth - k);
        UNROLLED for (int r = 0; r < Rows; ++r) products[r][n] = sums[r];
      }
      for (Index r = 0; r < Rows; ++r)
        store(scores[r] + first, each_combined(products[r], [](Vector a, Vector b) { return a + b; }));
    }
  }

  __attribute__((noinline)) void exponentiate(float* scores, Index row, float* statistics) const {
    const float* const mask =
        d_.mask.data ? d_.at<float>(d_.mask, sequence_, head_of(row), position_of(row)) + first_ : nullptr;
    Vector largest = all_of(-kInfinity), sums = {};
    for (Index n = 0; n < count_; n += kLanes) {
      Vector score = load(scores + n);
      if (mask) score += load(mask + n, count_ - n);
      score = lane_numbers() < static_cast<float>(count_ - n) ? score : -kInfinity;
      store(scores + n, score);
      largest = at_least(largest, score);
    }
    statistics[0] = largest_of(largest);
    const float shift = statistics[0] == -kInfinity ? 0 : statistics[0];
    for (Index n = 0; n < count_; n += kLanes) {
      const Vector share = exp_of(load(scores + n) - shift);
      store(scores + n, share), sums += share;
    }
    statistics[1] = sum_of(sums);
  }

  template <int Rows, int Vectors>
  INLINE void weigh(const float (&shares)[Rows][kStretch], Index column, Index count, float* parts) const {
    Vector sums[Rows][Vectors] = {};
    for (Index n = 0; n < count_; ++n) {
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        const Vector value = load(values_[n] + column + v * kLanes, count);
        UNROLLED for (int r = 0; r < Rows; ++r) sums[r][v] += shares[r][n] * value;
      }
    }
    UNROLLED for (int r = 0; r < Rows; ++r) {
      UNROLLED for (int v = 0; v < Vectors; ++v) store(parts + r * d_.part_size + column + v * kLanes, sums[r][v]);
    }
  }

  const Decoding& d_;
  const Index sequence_, key_head_, first_, count_ = std::min(kStretch, d_.keys - first_);
  const Number *keys_[kStretch + kKeysAhead], *values_[kStretch + kKeysAhead];
};

// `parts` is of the first stretch. A row that is all hidden gives zeros, as in torch.
template <class Number>
void join(const Decoding& d, float* parts, Number* out) {
  const Index stride = d.heads * d.queries * d.part_size;
  float largest = -kInfinity, total = 0;
  for (Index n = 0; n < d.stretches; ++n) largest = std::max(largest, parts[n * stride + d.padded_width]);
  for (Index n = 0; n < d.stretches; ++n) {
    float* const statistics = parts + n * stride + d.padded_width;
    statistics[0] = statistics[0] == -kInfinity ? 0 : std::exp(statistics[0] - largest);
    total += statistics[0] * statistics[1];
  }
  for (Index column = 0; column < d.width; column += kLanes) {
    Vector sum = {};
    for (Index n = 0; n < d.stretches; ++n)
      sum += load(parts + n * stride + column) * parts[n * stride + d.padded_width];
    store(out + column, total == 0 ? sum : sum / total, d.width - column);
  }
}

template <class Number>
void decode(const Decoding& d, Number* out) {
  const Index count = d.batch * d.stretches * d.key_heads, rows = d.heads * d.queries;
  const Index threads = threads_for(d.batch * rows * d.keys * d.depth);
  const Scratch<float> parts(count * d.rows * d.part_size), queries(kMostRows * d.padded_depth, threads);
  const Tasks tasks(count, threads);
  tasks.run([&](Index task) {
    const Stretch<Number> stretch(d, task / d.key_heads / d.stretches, task % d.key_heads,
                                  task / d.key_heads % d.stretches);
    for (Index row = 0; row < d.rows; row += kMostRows) {
      with_constant<kMostRows>(d.rows - row, [&](auto height) {
        stretch.template attend<height>(row, queries.part(this_thread()),
                                        parts.part() + (task * d.rows + row) * d.part_size);
      });
    }
  });
  for (Index sequence = 0; sequence < d.batch; ++sequence) {
    for (Index row = 0; row < rows; ++row) {
      Number* const to = out + ((sequence * d.queries + row % d.queries) * d.heads + row / d.queries) * d.width;
      join(d, parts.part() + (sequence * d.stretches * rows + row) * d.part_size, to);
    }
  }
}

void decoding_attention(const AttentionCall& call) {
  const Decoding decoding{Operand(call.query),     Operand(call.key),  Operand(call.value), Operand(call.new_key),
                          Operand(call.new_value), Operand(call.mask), call.scale};
  with_float_type(call.y->dtype, [&](auto* type) { decode(decoding, reinterpret_cast<decltype(type)>(call.y->data)); });
}

}  // namespace
}  // namespace modcache::native
