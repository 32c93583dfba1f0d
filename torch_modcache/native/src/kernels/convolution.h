// A layer as one product: the weights are the panels, and the pixels of the output are the rows.
#pragma once

#include "kernels/clamped_tiles.h"
#include "kernels/unit_tiles.h"

namespace modcache::native {
namespace {

constexpr Index kMostInBlock = 16 * kRows;

// Weights that are stored in the format of the product. `extra` of an int8 layer has each feature's scale, and then
// the sum of its weights.
template <class ProductFormat>
struct Panels {
  using Format = ProductFormat;
  static constexpr bool kHasScales = std::is_same_v<typename Format::Number, std::uint8_t>, kIsExpanded = false;

  static Index run_words(const Layer& layer) { return layer.stored_words; }
  static const void* panel(const Layer& layer, Index number, Word*) {
    return layer.weights.as<Word>() + number * layer.window_height * layer.stored_words * kWidth;
  }
};

template <class Weights>
class Convolution {
  using Format = typename Weights::Format;
  using Number = typename Format::Number;
  static constexpr bool kIsInt8 = std::is_same_v<Number, std::uint8_t>, kUsesUnit = kIsOnTileUnit<Format>;
  using Clamped = ClampedTile<kIsInt8, Weights::kHasScales>;

 public:
  explicit Convolution(const Layer& layer) : layer_(layer) {}

  void run() const {
    // A pixel's bytes need the range of all its features.
    const Index panels = pieces(layer_.features, kWidth), blocks = count_blocks(panels),
                parts = gives_bytes_ ? 1 : panels;
    const Tasks tasks(blocks * parts, threads_);
    in_parallel(threads_, [&] {
      if (stages_images_) layer_.x.with_numbers([&](auto x) { stage_images(x); });
      [[maybe_unused]] const typename Format::ThreadSetup setup;
      Pixels block;
      tasks.share_out([&](Index task) {
        const Index number = task / parts, start = start_of_block(number, blocks),
                    stop = start_of_block(number + 1, blocks);
        if (start == stop) return;
        if (start != block.start) {
          block.start = start, block.count = stop - start;
          takes_bytes_ ? find_rows_of_bytes(block) : layer_.x.with_numbers([&](auto x) { find_rows(x, block); });
        }
        for (Index panel = task % parts; panel < panels; panel += parts) compute(block, panel);
        if (gives_bytes_) write_bytes(block);
      });
    });
  }

 private:
  struct Pixels {
    Index start = -1, count = 0;
    const void* rows[kMostInBlock];
    Steps steps[kMostInBlock];
  };

  // The threads divide the pixels among them, unless the weights are by far the larger operand.
  Index count_blocks(Index panels) const {
    const Index blocks = pieces(layer_.pixels, kMostInBlock);
    const bool has_few_pixels =
        layer_.pixels < Format::kHeight * threads_ || (panels >= 4 * threads_ && layer_.pixels < run_ / 2);
    return has_few_pixels && !gives_bytes_ ? blocks : rounded_up(blocks, threads_);
  }

  // A tile unit takes as long for one row as for a whole block of them.
  Index start_of_block(Index number, Index blocks) const {
    constexpr Index kStep = kUsesUnit ? kUnitSide : 1;
    return std::min(pieces(layer_.pixels, kStep) * number / blocks * kStep, layer_.pixels);
  }

  // With their padding, and with one range for each image.
  template <class From>
  __attribute__((noinline)) void stage_images(const From* x) const {
    const Layer& l = layer_;
    const Index line = l.width * l.channels, padded_line = l.padded_width * l.channels;
    if constexpr (kIsInt8) {
      for_own_share(l.batch * l.height, [&](Index n) { line_extremes_.part()[n] = extremes_of(x + n * line, line); });
      wait_for_team();
      for_own_share(l.batch, [&](Index image) {
        Extremes all;
        for (Index n = 0; n < l.height; ++n) all.include(line_extremes_.part()[image * l.height + n]);
        find_steps(
            1, [&](Index) { return all; }, image_steps_.part() + image);
      });
      wait_for_team();
    }
    for_own_share(l.batch * l.padded_height, [&](Index n) {
      const Index image = n / l.padded_height, row = n % l.padded_height - l.top;
      const Steps steps = kIsInt8 ? image_steps_.part()[image] : Steps();
      Number* const to = images_.part() + n * padded_line + image * kGap;
      if (row + l.top == l.padded_height - 1) stage_zeros(to + padded_line, kGap, {});
      if (row < 0 || row >= l.height) return stage_zeros(to, padded_line, steps);
      stage_zeros(to, l.left * l.channels, steps);
      stage(x + (image * l.height + row) * line, to + l.left * l.channels, line, steps);
      stage_zeros(to + l.left * l.channels + line, l.right * l.channels, steps);
    });
    wait_for_team();
  }

  // Single pixels are staged only now, so that they stay in the cache, and each has a range of its own.
  template <class From>
  __attribute__((noinline)) void find_rows(const From* x, Pixels& block) const {
    const Layer& l = layer_;
    Pixel pixel(block.start, l.out_height, l.out_width);
    for (Index n = 0; n < block.count; ++n, pixel.advance()) {
      const Index image = pixel.image, row = image * l.padded_height + pixel.row * l.down;
      const Index at = (row * l.padded_width + pixel.column * l.across) * l.channels;
      if (stages_images_) {
        block.rows[n] = images_.part() + at + image * kGap;
        if (kIsInt8) block.steps[n] = image_steps_.part()[image];
      } else {
        block.rows[n] = x + at;
      }
    }
    if (!stages_rows_) return gathers_rows_ ? gather_rows(block) : void();
    for (Index n = 0; n < block.count; ++n) {
      const auto extremes = [&](Index later) {
        return extremes_of(static_cast<const From*>(block.rows[n + later]), l.channels);
      };
      if (kIsInt8 && n % kLanes == 0) find_steps(block.count - n, extremes, block.steps + n);
      Number* const to = rows_.part(this_thread()) + n * row_stride_;
      stage(static_cast<const From*>(block.rows[n]), to, l.channels, block.steps[n]);
      stage_zeros(to + l.channels, padded_row_ - l.channels, {});
      block.rows[n] = to;
    }
  }

  __attribute__((noinline)) void find_rows_of_bytes(Pixels& block) const {
    const Layer& l = layer_;
    Pixel pixel(block.start, l.out_height, l.out_width);
    for (Index n = 0; n < block.count; ++n, pixel.advance()) {
      const Index number = (pixel.image * l.height + pixel.row * l.down) * l.width + pixel.column * l.across;
      const BytePixel read{l.x, number};
      block.rows[n] = read.bytes(), block.steps[n] = read.steps();
    }
    if (gathers_rows_) gather_rows(block);
  }

  __attribute__((noinline)) void write_bytes(const Pixels& block) const {
    const Index features = layer_.features;
    for (Index first = 0; first < block.count; first += kLanes) {
      const Bf16* const rows = unrounded_.part(this_thread()) + first * features;
      Steps steps[kLanes];
      find_steps(
          block.count - first, [=](Index n) { return extremes_of(rows + n * features, features); }, steps);
      for (Index n = 0; n < std::min<Index>(kLanes, block.count - first); ++n)
        BytePixel{layer_.y, block.start + first + n}.write(rows + n * features, steps[n]);
    }
  }

  // Each window becomes one row.
  void gather_rows(Pixels& block) const {
    const Layer& l = layer_;
    const Index line = l.row_spacing * l.padded_width * l.channels, height = l.window_height, run = run_;
    const Index taps = l.column_spacing == 1 ? 1 : l.window_width, tap_bytes = l.channels * sizeof(Number);
    Number* to = rows_.part(this_thread());
    for (Index n = 0; n < block.count; ++n, to += row_stride_) {
      const Number* const from = static_cast<const Number*>(block.rows[n]);
      if (kUsesUnit) store(reinterpret_cast<float*>(to + padded_row_) - kLanes, Vector{});
      for (Index row = 0; row < height; ++row) {
        convert(reinterpret_cast<const float*>(from + row * line), reinterpret_cast<float*>(to + row * run),
                run_words_);
        for (Index tap = 1; tap < taps; ++tap)
          std::memcpy(to + row * run + tap * l.channels, from + row * line + tap * l.column_spacing * l.channels,
                      tap_bytes);
      }
      block.rows[n] = to;
    }
  }

  void compute(const Pixels& block, Index panel) const {
    const Layer& l = layer_;
    const Index feature = panel * kWidth, columns = std::min<Index>(kWidth, l.features - feature);
    const void* const weights = Weights::panel(l, panel, expanded_.part(this_thread()));
    // What the next task will write and add is fetched during this one. So is a share of what the next block takes
    // whole.
    const Index panels = pieces(l.features, kWidth), next_block = block.start + block.count;
    const Index next = panel == panels - 1 ? next_block * l.features : block.start * l.features + feature + kWidth;
    const auto start = [&](Index first, Index height, Prefetches& ahead) {
      if (!fetches_ahead_) return;
      const auto fetch_share = [&](const Operand& image) {
        const Index share = pieces(image.sizes[3], panels),
                    at = next_block * image.sizes[3] + (panel * block.count + first) * share;
        ahead.add(image.from(at).data, height * share * image.element_bytes());
      };
      for (const Operand* image : {&l.y, &l.residual})
        image->is_bytes ? fetch_share(*image)
                        : image->fetch_later(ahead, next + first * l.features, height, columns, l.features);
      if (l.is_linear() && (stages_rows_ || takes_bytes_)) fetch_share(l.x);
    };
    const Result result = result_of(block);
    const auto finish_tile = [&](Index first, Index height, const float* sums) {
      finish(result, block, first, height, feature, columns, sums);
    };
    if constexpr (kUsesUnit) {
      const UnitTile tile{rows_.part(this_thread()), Index(row_stride_ * sizeof(Number)), block.count,
                          static_cast<const Word*>(weights), row_words_};
      const bool has_cached_weights = block.start && row_words_ * l.features <= kCachedWords;
      multiply_rows_on_unit<Format>(tile, last_lines_.part(this_thread()), columns, !has_cached_weights, start,
                                    finish_tile);
    } else {
      const Index run_stride = gathers_rows_ ? run_ : l.padded_width * l.channels;
      const Tile tile{{}, weights, run_words_, l.window_height, Index(run_stride * sizeof(Number))};
      const bool only_clamps = Clamp::is(l.activation);
      for_each_tile(tile, block.rows, block.count, [&](const Tile& own, Index first, Index height) {
        Prefetches ahead(1);
        start(first, height, ahead);
        ahead.step();
        if (only_clamps && Clamped::suits(height, columns))
          return clamped(result, block, first, height, feature).template multiply_by<Format>(own, columns);
        alignas(64) float sums[kRows * kWidth];
        multiply_tile<Format>(own, height, columns, sums);
        finish_tile(first, height, sums);
      });
    }
  }

  INLINE Clamped clamped(const Result& result, const Pixels& block, Index row, Index height, Index feature) const {
    const Layer& l = layer_;
    const Index first = row * l.features + feature, first_of_bytes = (block.start + row) * (l.features + kPixelTrailer);
    const float* const scales = Weights::kHasScales ? l.extra.as<float>() + feature : nullptr;
    const bool adds_bytes = kIsInt8 && l.residual.is_bytes;
    return {l.bias.as<float>() + feature,
            scales,
            kIsInt8 ? scales + rounded_up(l.features, kFeaturesInPanel) : nullptr,
            block.steps + row,
            Clamp(l.activation),
            adds_bytes ? l.residual.from(first_of_bytes + feature) : result.residual.from(first),
            result.y.from(first),
            adds_bytes ? l.residual.as<std::uint8_t>() + first_of_bytes + l.features : nullptr,
            l.features,
            height - 1};
  }

  // From the block's first pixel on, and without anything that is of bytes.
  Result result_of(const Pixels& block) const {
    const Index first = block.start * layer_.features;
    const View unrounded{reinterpret_cast<char*>(unrounded_.part(this_thread())), Dtype::kBfloat16};
    return {layer_.bias, layer_.residual.is_bytes ? Operand(nullptr) : layer_.residual.from(first),
            gives_bytes_ ? Operand(&unrounded) : layer_.y.from(first), layer_.activation};
  }

  __attribute__((noinline)) void finish(const Result& result, const Pixels& block, Index row, Index height,
                                        Index feature, Index columns, const float* sums) const {
    const Index features = layer_.features, first = row * features + feature;
    const float *const biases = layer_.bias.as<float>() + feature, *const extra = layer_.extra.as<float>();
    const Index extra_stride = rounded_up(features, kFeaturesInPanel), added_stride = features + kPixelTrailer;
    const Steps* const steps = block.steps + row;
    const std::uint8_t* const added =
        kIsInt8 && layer_.residual.is_bytes ? BytePixel{layer_.residual, block.start + row}.bytes() : nullptr;
    result.with_writer([&](auto write) __attribute__((always_inline)) {
      const auto write_column = [&](Index f, Index count) __attribute__((always_inline)) {
        const Vector bias = load(biases + f), scale = Weights::kHasScales ? load(extra + feature + f) : Vector{};
        const Vector total = kIsInt8 ? load(extra + extra_stride + feature + f) : Vector{};
        for (Index r = 0; r < height; ++r) {
          Vector sum = load(sums + r * kWidth + f);
          if constexpr (kIsInt8)
            sum = (to_floats((Integers)sum) - (steps[r].zero - Int8::kOffset) * total) * steps[r].step;
          sum = Weights::kHasScales ? sum * scale + bias : sum + bias;
          if (added)
            sum += BytePixel::values(added + r * added_stride + feature + f, added + r * added_stride + features);
          write(first + r * features + f, sum, count);
        }
      };
      Index f = 0;
      for (; f + kLanes <= columns; f += kLanes) write_column(f, kLanes);
      if (f < columns) write_column(f, columns - f);
    });
  }

  // A run is a whole number of words, so an image's last one reads a little beyond it, where no NaN must lie.
  static constexpr Index kGap = 64;
  static constexpr Index kCachedNumbers = 1 << 17;  // a smaller result is likely to be in the cache already
  static constexpr Index kCachedWords = 1 << 18;    // of weights, which an earlier block has brought in
  const Layer& layer_;
  const Index run_words_ = Weights::run_words(layer_), run_ = run_words_ * kPerWord<Format>;
  const Index threads_ = threads_for(layer_.pixels * layer_.window_height * run_ * layer_.features);
  const bool is_ready_ = !kIsInt8 && layer_.x.is_bf16 == std::is_same_v<Number, Bf16> && !layer_.is_padded() &&
                         run_ == layer_.window_width * layer_.channels;
  const bool takes_bytes_ = kIsInt8 && layer_.x.is_bytes, gives_bytes_ = kIsInt8 && layer_.y.is_bytes;
  const bool stages_rows_ = !is_ready_ && !takes_bytes_ && layer_.is_pointwise();
  const bool stages_images_ = !is_ready_ && !layer_.is_pointwise();
  // The processors with a tile unit wait long for their third-level cache. On AMD's, fetching costs more than it saves.
  const bool fetches_ahead_ = kHasTileUnit && !layer_.is_in_cache &&
                              layer_.pixels * std::max(layer_.features, layer_.channels) >= kCachedNumbers;
  const bool gathers_rows_ = kUsesUnit || layer_.is_dilated();
  const Index row_words_ = layer_.window_height * run_words_;
  const Index padded_row_ = rounded_up(row_words_, Format::kWordStep) * kPerWord<Format>;
  const Index row_stride_ = (pieces(row_words_, 16) | 1) * 16 * kPerWord<Format>;  // an odd number of cache lines
  const Index most_rows_ = rounded_up(std::min(kMostInBlock, layer_.pixels), Format::kHeight);
  const Scratch<Number> rows_{stages_rows_ || gathers_rows_ ? most_rows_ * row_stride_ : 0, threads_};
  const Scratch<Number> images_{
      stages_images_ ? layer_.batch * (layer_.padded_height * layer_.padded_width * layer_.channels + kGap) : 0};
  const Scratch<Word> last_lines_{kUsesUnit ? kUnitSide * kWidth : 0, threads_};  // a core dump has the stacks
  const Scratch<Bf16> unrounded_{gives_bytes_ ? most_rows_ * layer_.features : 0, threads_};
  const Scratch<Steps> image_steps_{layer_.batch};
  const Scratch<Extremes> line_extremes_{kIsInt8 && stages_images_ ? layer_.batch * layer_.height : 0};
  const Scratch<Word> expanded_{Weights::kIsExpanded ? layer_.window_height * run_words_ * kWidth : 0, threads_};
};

}  // namespace
}  // namespace modcache::native
