// Attention, one head at a time and a few queries at a time, so that the scores never leave the cache.
#pragma once

#include <cmath>

#include "kernels/functions.h"
#include "kernels/operands.h"
#include "kernels/packing.h"
#include "kernels/unit_tiles.h"

namespace modcache::native {
namespace {

// Every operand is [batch, head, position, feature]. The mask's features are the keys.
template <class Format>
struct Attention {
  static constexpr Index kInWord = kPerWord<Format>;

  Operand query, key, value, mask, y;
  float scale;
  bool is_causal;
  float* statistics = nullptr;
  Index batch = query.sizes[0], heads = query.sizes[1], queries = query.sizes[2], depth = query.sizes[3];
  Index keys = key.sizes[2], width = value.sizes[3];
  Index depth_words = words_for(depth), key_words = words_for(keys), padded_keys = rounded_up(keys, kWidth);

  static Index words_for(Index numbers) { return rounded_up(pieces(numbers, kInWord), Format::kWordStep); }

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
  static constexpr Index kInWord = kPerWord<Format>, kHeight = Format::kHeight;

 public:
  static Index words_needed(const Attention<Format>& a) {
    const Index panels = a.padded_keys * a.depth_words + rounded_up(a.width, kWidth) * a.key_words;
    return panels + 2 * kHeight * score_stride(a) + std::max<Index>(kHeight, kLanes) * row_words(a);
  }

  Head(const Attention<Format>& attention, Word* memory) : a_(attention), keys_(memory) {}

  void select(Index sequence, Index head) {
    sequence_ = sequence, head_ = head;
    pack_keys();
    pack_values();
  }

  void attend(Index first) const {
    const Index height = std::min(kHeight, a_.queries - first), stride = score_stride(a_);
    // Torch multiplies a hidden value by zero, so one that is not finite must not be skipped.
    const Index seen = a_.is_causal && values_are_finite_ ? std::min(a_.keys, first + height) : a_.keys;
    const Rows queries = staged(a_.query, first, height, kIsOnTileUnit<Format>);
    for (Index key = 0; key < seen; key += kWidth)
      multiply(queries, keys_ + key * a_.depth_words, a_.depth_words, seen - key, scores_ + key, stride);
    float largest[kHeight], factors[kHeight];
    for (Index r = 0; r < height; ++r) largest[r] = apply_mask(scores_ + r * stride, first + r, seen);
    for (Index r = 0; r < height; ++r)
      factors[r] = exponentiate(scores_ + r * stride, largest[r], seen, shares_ + r * stride * kInWord);
    for (Index r = 0; a_.statistics && r < height; ++r) {
      const float shift = largest[r] == -kInfinity ? 0 : largest[r];
      a_.statistics[(sequence_ * a_.queries + first + r) * a_.heads + head_] = shift - std::log(factors[r]);
    }
    const Rows shares{shares_, stride * kInWord, height};
    for (Index column = 0; column < a_.width; column += kWidth) {
      alignas(64) float sums[kHeight * kWidth];
      multiply(shares, values_ + column * a_.key_words, a_.words_for(seen), a_.width - column, sums, kWidth);
      for (Index r = 0; r < height; ++r) {
        const Index at = ((sequence_ * a_.queries + first + r) * a_.heads + head_) * a_.width + column;
        for (Index f = 0; f < std::min<Index>(kWidth, a_.width - column); f += kLanes) {
          a_.y.store_at(at + f, load(sums + r * kWidth + f) * factors[r], a_.width - column - f);
        }
      }
    }
  }

 private:
  struct Rows {
    const Number* first;
    Index stride, count;

    const Number* at(Index row) const { return first + std::min(row, count - 1) * stride; }
  };

  static Index score_stride(const Attention<Format>& a) { return a.padded_keys + 16; }
  static Index row_words(const Attention<Format>& a) { return rounded_up(a.depth_words, kLanes); }

  static INLINE void multiply(Rows rows, const Word* panel, Index words, Index columns, float* out, Index out_stride) {
    if constexpr (kIsOnTileUnit<Format>) {
      const UnitTile tile{rows.first, Index(rows.stride * sizeof(Number)), rows.count, panel, words};
      multiply_on_unit<Format>(tile, columns, out, out_stride);
    } else {
      Tile tile{{}, panel, words};
      for (Index r = 0; r < kRows; ++r) tile.rows[r] = rows.at(r);
      multiply_columns<Format>(tile, columns, out, out_stride);
    }
  }

  // Some queries or keys in the format of the product.
  Rows staged(const Operand& from, Index position, Index count, bool must_copy) const {
    const Index first = a_.start(from, sequence_, head_, position), step = from.strides[2];
    const Index length = a_.depth_words * kInWord, stride = row_words(a_) * kInWord;
    for (Index row = 0; row < count; ++row) from.prefetch(first + (count + row) * step, a_.depth);
    if (!must_copy && from.is_bf16 == (kInWord == 2) && a_.depth == length)
      return {from.as<Number>() + first, step, count};
    for (Index row = 0; row < count; ++row) {
      for (Index k = 0; k < length; k += kLanes)
        store(rows_ + row * stride + k, k < a_.depth ? from.load_at(first + row * step + k, a_.depth - k) : Vector{});
    }
    return {rows_, stride, count};
  }

  void pack_keys() const {
    const Index words = a_.depth_words;
    for (Index key = 0; key < a_.keys; key += kLanes) {
      const Rows rows = staged(a_.key, key, std::min<Index>(kLanes, a_.keys - key), false);
      float* const to = reinterpret_cast<float*>(keys_) + key / kWidth * words * kWidth + key % kWidth;
      for (Index word = 0; word < words; word += kLanes) {
        Vector block[kLanes];
        load_transposed(reinterpret_cast<const float*>(rows.first) + word, rows.stride * sizeof(Number), rows.count,
                        words - word, block);
        for (Index n = 0; n < std::min<Index>(kLanes, words - word); ++n) store(to + (word + n) * kWidth, block[n]);
      }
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
    if (kIsOnTileUnit<Format>) store(shares + rounded_up(seen, kLanes), Vector{});  // to the end of its step
    const float sum = sum_of(sums);
    return sum == 0 ? 1 : 1 / sum;
  }

  const Attention<Format>& a_;
  Word *const keys_, *const values_ = keys_ + a_.padded_keys * a_.depth_words;
  float* const scores_ = reinterpret_cast<float*>(values_ + rounded_up(a_.width, kWidth) * a_.key_words);
  Number* const shares_ = reinterpret_cast<Number*>(scores_ + kHeight * score_stride(a_));
  Number* const rows_ = shares_ + kHeight * score_stride(a_) * kInWord;
  Index sequence_ = 0, head_ = 0;
  bool values_are_finite_ = true;
};

template <class Format>
void attend(const AttentionCall& call) {
  const Attention<Format> a{Operand(call.query), Operand(call.key), Operand(call.value), Operand(call.mask),
                            Operand(call.y),     call.scale,        call.is_causal,      call.statistics};
  const Index heads = a.batch * a.heads, threads = threads_for(heads * a.queries * a.keys * a.depth);
  // If there are few heads, the threads share each one's queries.
  const Index tiles = pieces(a.queries, Format::kHeight),
              parts = heads >= 4 * threads || heads % threads == 0 ? 1 : std::min(threads, tiles);
  const Scratch<Word> memory(Head<Format>::words_needed(a), threads);
  const Tasks tasks(heads * parts, threads);
  in_parallel(threads, [&] {
    [[maybe_unused]] const typename Format::ThreadSetup setup;
    Head<Format> head(a, memory.part(this_thread()));
    tasks.share_out([&](Index task) {
      head.select(task / parts / a.heads, task / parts % a.heads);
      for (Index tile = task % parts; tile < tiles; tile += parts) head.attend(tile * Format::kHeight);
    });
  });
}

void attention(const AttentionCall& call) {
#ifdef HAS_TILE_UNIT
  using Rounding = OnTileUnit<Bfloat16>;
#else
  using Rounding = FastestFloat;
#endif
  call.may_round ? attend<Rounding>(call) : attend<Float32>(call);
}

}  // namespace
}  // namespace modcache::native
