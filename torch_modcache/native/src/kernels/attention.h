// Attention, one head at a time and a few queries at a time, so that the scores never leave the cache.
#pragma once

#include "kernels/functions.h"
#include "kernels/operands.h"
#include "kernels/staging.h"

namespace modcache::native {
namespace {

// Every operand is [batch, head, position, feature]. The mask's features are the keys.
template <class Format>
struct Attention {
  static constexpr Index kInWord = kPerWord<Format>;

  Operand query, key, value, mask, y;
  float scale;
  bool is_causal;
  Index batch = query.sizes[0], heads = query.sizes[1], queries = query.sizes[2], depth = query.sizes[3];
  Index keys = key.sizes[2], width = value.sizes[3];
  Index depth_words = pieces(depth, kInWord), key_words = pieces(keys, kInWord), padded_keys = rounded_up(keys, kWidth);

  // A dimension of size 1 is repeated, and a group of query heads may share one head of keys and values.
  Index start(const Operand& of, Index sequence, Index head, Index position) const {
    const auto step = [&](int dim) { return of.sizes[dim] == 1 ? 0 : of.strides[dim]; };
    return sequence * step(0) + head * of.sizes[1] / heads * step(1) + position * step(2);
  }
};

// Its two products are in this format.
template <class Format>
class Head {
  using Number = typename Format::Number;
  static constexpr Index kInWord = kPerWord<Format>;

 public:
  static Index words_needed(const Attention<Format>& a) {
    const Index panels = a.padded_keys * a.depth_words + rounded_up(a.width, kWidth) * a.key_words;
    return panels + kRows * (2 * score_stride(a) + rounded_up(a.depth_words, kLanes));
  }

  Head(const Attention<Format>& attention, Word* memory) : a_(attention), keys_(memory) {}

  void select(Index sequence, Index head) {
    sequence_ = sequence, head_ = head;
    pack_keys();
    pack_values();
  }

  void attend(Index first) const {
    const Index height = std::min<Index>(kRows, a_.queries - first), stride = score_stride(a_);
    // Torch multiplies a hidden value by zero, so one that is not finite must not be skipped.
    const Index seen = a_.is_causal && values_are_finite_ ? std::min(a_.keys, first + height) : a_.keys;
    Tile tile{{}, keys_, a_.depth_words};
    for (Index r = 0; r < kRows; ++r) tile.rows[r] = r < height ? staged(a_.query, first + r, r) : tile.rows[0];
    for (Index key = 0; key < seen; key += kWidth) {
      tile.panel = keys_ + key * a_.depth_words;
      multiply_columns<Format>(tile, seen - key, scores_ + key, stride);
    }
    float largest[kRows], factors[kRows];
    for (Index r = 0; r < height; ++r) largest[r] = apply_mask(scores_ + r * stride, first + r, seen);
    for (Index r = 0; r < height; ++r)
      factors[r] = exponentiate(scores_ + r * stride, largest[r], seen, shares_ + r * stride * kInWord);
    for (Index r = 0; r < kRows; ++r) tile.rows[r] = shares_ + std::min(r, height - 1) * stride * kInWord;
    tile.depth = pieces(seen, kInWord);
    for (Index column = 0; column < a_.width; column += kWidth) {
      alignas(64) float sums[kRows * kWidth];
      tile.panel = values_ + column * a_.key_words;
      multiply_columns<Format>(tile, a_.width - column, sums);
      for (Index r = 0; r < height; ++r) {
        const Index at = ((sequence_ * a_.queries + first + r) * a_.heads + head_) * a_.width + column;
        for (Index f = 0; f < std::min<Index>(kWidth, a_.width - column); f += kLanes) {
          a_.y.store_at(at + f, load(sums + r * kWidth + f) * factors[r], a_.width - column - f);
        }
      }
    }
  }

 private:
  static Index score_stride(const Attention<Format>& a) { return a.padded_keys + 16; }

  // One query or key in the format of the product. If that takes a copy, it goes to this row's place.
  const void* staged(const Operand& from, Index position, Index row) const {
    const Index at = a_.start(from, sequence_, head_, position);
    from.prefetch(at + 2 * kRows * from.strides[2], a_.depth);
    if (from.is_bf16 == (kInWord == 2) && a_.depth % kInWord == 0) return from.as<Number>() + at;
    Number* const to = rows_ + row * rounded_up(a_.depth_words, kLanes) * kInWord;
    for (Index k = 0; k < a_.depth; k += kLanes) store(to + k, from.load_at(at + k, a_.depth - k));
    return to;
  }

  void pack_keys() const {
    const Index words = a_.depth_words;
    for (Index key = 0; key < rounded_up(a_.keys, kLanes); ++key) {
      const Word* const from = static_cast<const Word*>(staged(a_.key, std::min(key, a_.keys - 1), 0));
      Word* const to = keys_ + key / kWidth * words * kWidth + key % kWidth;
      _Pragma("GCC unroll 8") for (Index k = 0; k < words; ++k) to[k * kWidth] = word_at(from + k);
    }
  }

  void pack_values() {
    Vector spoilt = {};
    const Index first = a_.start(a_.value, sequence_, head_, 0), stride = a_.value.strides[2];
    for (Index word = 0; word < a_.key_words; ++word) {
      for (Index n = 0; n < kInWord; ++n) a_.value.prefetch(first + (word * kInWord + n + 16) * stride, a_.width);
      for (Index f = 0; f < a_.width; f += kLanes) {
        Vector lines[kInWord] = {};
        for (Index n = 0; n < kInWord && word * kInWord + n < a_.keys; ++n) {
          lines[n] = a_.value.load_at(first + (word * kInWord + n) * stride + f, a_.width - f);
          spoilt += lines[n] * 0.f;
        }
        if constexpr (kInWord == 2)
          lines[0] = (Vector)(widened(to_bf16(lines[0])) | widened(to_bf16(lines[kInWord - 1])) << 16);
        store(reinterpret_cast<float*>(values_ + (f / kWidth * a_.key_words + word) * kWidth + f % kWidth), lines[0]);
      }
    }
    values_are_finite_ = sum_of(spoilt) == 0;
  }

  // Returns the largest score.
  INLINE float apply_mask(float* scores, Index query, Index seen) const {
    const Operand mask = a_.mask;
    const Index visible = a_.is_causal ? std::min(seen, query + 1) : seen,
                at = mask.data ? a_.start(mask, sequence_, head_, query) : 0;
    const float scale = a_.scale;
    Vector largest = all_of(-kInfinity);
    for (Index key = 0; key < seen; key += kLanes) {
      Vector score = load(scores + key) * scale;
      if (key + kLanes > visible) score = lane_numbers() < static_cast<float>(visible - key) ? score : -kInfinity;
      if (mask.data) score += mask.load_at(at + key, seen - key);
      store(scores + key, score);
      largest = at_least(largest, score);
    }
    return largest_of(largest);
  }

  // Returns what the shares must be multiplied by. A row that is all hidden gives zeros, as in torch.
  static INLINE float exponentiate(const float* scores, float largest, Index seen, Number* shares) {
    const float shift = largest == -kInfinity ? 0 : largest;
    Vector sums = {};
    for (Index key = 0; key < seen; key += kLanes) {
      const Vector share = exp_of(load(scores + key) - shift);
      sums += share;
      store(shares + key, share);
    }
    const float sum = sum_of(sums);
    return sum == 0 ? 1 : 1 / sum;
  }

  const Attention<Format>& a_;
  Word *const keys_, *const values_ = keys_ + a_.padded_keys * a_.depth_words;
  float* const scores_ = reinterpret_cast<float*>(values_ + rounded_up(a_.width, kWidth) * a_.key_words);
  Number* const shares_ = reinterpret_cast<Number*>(scores_ + kRows * score_stride(a_));
  Number* const rows_ = shares_ + kRows * score_stride(a_) * kInWord;
  Index sequence_ = 0, head_ = 0;
  bool values_are_finite_ = true;
};

template <class Format>
void attend(const AttentionCall& call) {
  const Attention<Format> a{Operand(call.query), Operand(call.key), Operand(call.value), Operand(call.mask),
                            Operand(call.y),     call.scale,        call.is_causal};
  const Index heads = a.batch * a.heads, threads = threads_for(heads * a.queries * a.keys * a.depth);
  // If there are few heads, the threads share each one's queries.
  const Index tiles = pieces(a.queries, kRows),
              parts = heads >= 4 * threads || heads % threads == 0 ? 1 : std::min(threads, tiles);
  const Scratch<Word> memory(Head<Format>::words_needed(a), threads);
  const Tasks tasks(heads * parts, threads);
  in_parallel(threads, [&] {
    Head<Format> head(a, memory.part(this_thread()));
    tasks.share_out([&](Index task) {
      head.select(task / parts / a.heads, task / parts % a.heads);
      for (Index tile = task % parts; tile < tiles; tile += parts) head.attend(tile * kRows);
    });
  });
}

void attention(const AttentionCall& call) { call.may_round ? attend<FastestFloat>(call) : attend<Float32>(call); }

}  // namespace
}  // namespace modcache::native
