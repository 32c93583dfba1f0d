// Attention's backward pass. It computes the shares again, for a block of queries at a time, so they stay in the cache.
//
// The gradients of keys and values are summed in transposed form, in which the shares are the panels of a product.
#pragma once

#include "kernels/attention.h"

namespace modcache::native {
namespace {

class HeadGradients {
  static constexpr Index kQueries = 16 * kRows;

 public:
  static Index floats_needed(const Attention<Float32>& a) {
    const Index features = rounded_up(a.depth, kWidth) + rounded_up(a.width, kWidth);
    return a.padded_keys * (3 * features + 2 * kQueries) + features * kQueries;
  }

  HeadGradients(const AttentionGradientsCall& call, const Attention<Float32>& attention, float* memory)
      : call_(call), a_(attention), turned_keys_(memory) {}

  void run(Index sequence, Index key_head) {
    const Index sharing = a_.heads / key_heads_;
    sequence_ = sequence, head_ = key_head * sharing;
    pack(a_.key, a_.depth, turned_keys_), pack(a_.value, a_.width, turned_values_);
    for (Index key = 0; key < a_.padded_keys; ++key) {
      for (Index f = 0; f < a_.depth; f += kLanes) {
        const Vector own = key < a_.keys ? load(row_of(a_.key, key) + f, a_.depth - f) : Vector{};
        store(keys_ + (f / kWidth * a_.padded_keys + key) * kWidth + f % kWidth, own);
      }
    }
    std::fill_n(of_keys_, a_.padded_keys * a_.depth, 0.f), std::fill_n(of_values_, a_.padded_keys * a_.width, 0.f);
    for (; head_ < (key_head + 1) * sharing; ++head_) {
      const Index blocks = pieces(a_.queries, kQueries), height = rounded_up(pieces(a_.queries, blocks), kRows);
      for (Index first = 0; first < a_.queries; first += height) run_block(first, std::min(height, a_.queries - first));
    }
    unpack(of_keys_, a_.depth, *call_.of_key, key_head), unpack(of_values_, a_.width, *call_.of_value, key_head);
  }

 private:
  const float* row_of(const Operand& of, Index position) const {
    return of.as<float>() + a_.start(of, sequence_, head_, position);
  }

  // To [panel of keys, feature, key]. Beyond the last key there are zeros.
  void pack(const Operand& from, Index features, float* to) const {
    std::fill_n(to + (a_.padded_keys - kWidth) * features, kWidth * features, 0.f);
    for (Index key = 0; key < a_.keys; key += kWidth)
      transpose_words(row_of(from, key), from.strides[2], to + key * features, kWidth,
                      std::min<Index>(kWidth, a_.keys - key), features);
  }

  void unpack(const float* from, Index features, const View& to, Index key_head) const {
    for (Index key = 0; key < a_.keys; key += kWidth) {
      float* const first = to.as<float>() + ((sequence_ * a_.keys + key) * key_heads_ + key_head) * features;
      transpose_words(from + key * features, kWidth, first, key_heads_ * features, features,
                      std::min<Index>(kWidth, a_.keys - key));
    }
  }

  // `finish` gets the number of each row of the product, and its sums.
  template <class Finish>
  static INLINE void multiply(const float* rows, Index stride, Index count, Tile tile, Index columns,
                              const Finish& finish) {
    for (Index first = 0; first < count; first += kRows) {
      alignas(64) float sums[kRows * kWidth];
      for (Index r = 0; r < kRows; ++r) tile.rows[r] = rows + std::min(first + r, count - 1) * stride;
      multiply_columns<Float32>(tile, columns, sums);
      for (Index r = 0; r < std::min<Index>(kRows, count - first); ++r) finish(first + r, sums + r * kWidth);
    }
  }

  void run_block(Index first, Index height) const {
    const Operand y(call_.y), tangent(call_.tangent);
    const Index seen = a_.is_causal ? std::min(a_.keys, first + height) : a_.keys;
    float offsets[kQueries];  // what the softmax takes from the gradient of each share
    for (Index r = 0; r < height; ++r) {
      Vector sums = {};
      for (Index f = 0; f < a_.width; f += kLanes)
        sums += load(row_of(y, first + r) + f, a_.width - f) * load(row_of(tangent, first + r) + f, a_.width - f);
      offsets[r] = sum_of(sums);
    }
    const float *const queries = row_of(a_.query, first), *const tangents = row_of(tangent, first);
    transpose_words(queries, a_.query.strides[2], turned_queries_, kQueries, height, a_.depth);
    transpose_words(tangents, tangent.strides[2], turned_tangents_, kQueries, height, a_.width);
    for (Index key = 0; key < seen; key += kWidth) {
      float* const of_scores = of_scores_ + key * kQueries;
      const Index columns = std::min<Index>(kWidth, seen - key);
      multiply(queries, a_.query.strides[2], height, {{}, turned_keys_ + key * a_.depth, a_.depth}, columns,
               [&](Index r, const float* scores) { find_shares(scores, first + r, key, shares_ + r * kWidth); });
      multiply(tangents, tangent.strides[2], height, {{}, turned_values_ + key * a_.width, a_.width}, columns,
               [&](Index r, const float* of_shares) {
                 for (Index n = 0; n < kWidth; n += kLanes) {
                   const Vector own = n < columns ? (load(of_shares + n) - offsets[r]) * a_.scale : Vector{};
                   store(of_scores + r * kWidth + n, own * load(shares_ + r * kWidth + n));
                 }
               });
      add_product(turned_tangents_, a_.width, shares_, height, columns, of_values_ + key * a_.width);
      add_product(turned_queries_, a_.depth, of_scores, height, columns, of_keys_ + key * a_.depth);
    }
    for (Index column = 0; column < a_.depth; column += kWidth) {
      const Tile tile{
          {}, keys_ + column * a_.padded_keys, kWidth, pieces(seen, kWidth), kQueries * kWidth * sizeof(float)};
      const Index columns = std::min<Index>(kWidth, a_.depth - column);
      multiply(of_scores_, kWidth, height, tile, columns, [&](Index r, const float* sums) {
        const Index at = ((sequence_ * a_.queries + first + r) * a_.heads + head_) * a_.depth + column;
        convert(sums, call_.of_query->as<float>() + at, columns);
      });
    }
  }

  // Of one query, for the panel of keys that starts at `key`. None is over 1, even if another kernel, which rounds its
  // scores differently, has made the statistics.
  INLINE void find_shares(const float* scores, Index query, Index key, float* shares) const {
    const float statistic = call_.statistics[(sequence_ * a_.queries + query) * a_.heads + head_];
    const Index visible = (a_.is_causal ? std::min(a_.keys, query + 1) : a_.keys) - key;
    const float* const mask = a_.mask.data ? row_of(a_.mask, query) + key : nullptr;
    for (Index n = 0; n < kWidth; n += kLanes) {
      Vector share = {};
      if (n < visible) {
        const Vector score = load(scores + n) * a_.scale + (mask ? load(mask + n, visible - n) : Vector{});
        share = lane_numbers() < float(visible - n) ? exp_of(at_most(score - statistic, Vector{})) : share;
      }
      store(shares + n, share);
    }
  }

  static INLINE void add_product(const float* rows, Index count, const float* panel, Index depth, Index columns,
                                 float* totals) {
    multiply(rows, kQueries, count, {{}, panel, depth}, columns, [&](Index r, const float* sums) {
      for (Index n = 0; n < columns; n += kLanes)
        store(totals + r * kWidth + n, load(totals + r * kWidth + n) + load(sums + n));
    });
  }

  const AttentionGradientsCall& call_;
  const Attention<Float32>& a_;
  const Index key_heads_ = a_.key.sizes[1];
  float *const turned_keys_, *const turned_values_ = turned_keys_ + a_.padded_keys * a_.depth;
  float* const keys_ = turned_values_ + a_.padded_keys * a_.width;
  float* const of_keys_ = keys_ + a_.padded_keys * rounded_up(a_.depth, kWidth);
  float* const of_values_ = of_keys_ + a_.padded_keys * a_.depth;
  float* const of_scores_ = of_values_ + a_.padded_keys * a_.width;
  float* const shares_ = of_scores_ + a_.padded_keys * kQueries;
  float *const turned_queries_ = shares_ + kWidth * kQueries, *const turned_tangents_ =
                                                                  turned_queries_ + a_.depth * kQueries;
  Index sequence_ = 0, head_ = 0;
};

void attention_gradients(const AttentionGradientsCall& call) {
  const Attention<Float32> a{Operand(call.query), Operand(call.key), Operand(call.value), Operand(call.mask),
                             Operand(call.y),     call.scale,        call.is_causal};
  const Index key_heads = a.key.sizes[1];
  const Index threads = std::min(a.batch * key_heads, threads_for(a.batch * a.heads * a.queries * a.keys * a.depth));
  const Scratch<float> memory(HeadGradients::floats_needed(a), threads);
  Tasks(a.batch * key_heads, threads).run([&](Index task) {
    HeadGradients(call, a, memory.part(this_thread())).run(task / key_heads, task % key_heads);
  });
}

}  // namespace
}  // namespace modcache::native
