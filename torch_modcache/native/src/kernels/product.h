// Large products of float32, with factors that lie in any way. A block of the right factor is packed into panels that
// fit the second-level cache, and the left one passes by it, a band of rows at a time.
#pragma once

#include "kernels/vector_products.h"
#ifdef HAS_TILE_UNIT
#include "kernels/unit_products.h"
#endif

namespace modcache::native {
namespace {

// The result is contiguous, and may have no bias.
struct Product {
  const Matrices& left;
  const Factor& right;
  Index batch, rows, depth, columns;
  const float* bias;
  float* y;
};

// Each round adds one block of the depth. Its tasks are small, since one thread can be much slower than another.
template <class Engine>
class BlockedProduct {
 public:
  explicit BlockedProduct(const Product& product) : p_(product) {}

  // Returns whether all sums are finite, or true if the engine does not need that.
  bool run() const {
    bool is_finite = true;
    for (Index round = 0; round < rounds_; ++round) {
      const Tasks tasks(p_.batch * parts_ * stacks_ * bands_, threads_);
      in_parallel(threads_, [&] {
        [[maybe_unused]] const typename Engine::ThreadSetup setup;
        Index packed = -1;
        tasks.share_out([&](Index task) {
          if (!run_task(round, task / bands_, task % bands_, packed))
            __atomic_store_n(&is_finite, false, __ATOMIC_RELAXED);
        });
      });
    }
    if (parts_ > 1) add_up_parts();
    return is_finite;
  }

 private:
  static constexpr Index kTasksForEachThread = 4;

  // A small result has few tasks. If its sums are long, as those of a weight's gradient are, they are made in parts.
  Index count_parts() const {
    const Index tasks = p_.batch * bands_ * pieces(p_.columns, 4 * kWidth), blocks = pieces(p_.depth, Engine::kDeepest);
    return threads_ > 1 && p_.batch == 1 && tasks <= 2 * kTasksForEachThread * threads_
               ? std::clamp<Index>(blocks / 2, 1, 2 * threads_)
               : 1;
  }

  // The bands of one *stack* share a right block, which each thread packs for itself.
  Index count_stacks() const {
    const Index widest = std::min(Engine::kNumbersInRightBlock / deepest_ / kWidth * kWidth, kLongestStretch);
    const Index needed = pieces(p_.columns, widest), others = p_.batch * parts_;
    const Index for_own_stacks = p_.columns >= p_.rows ? rounded_up(needed * others, threads_) / others : 0;
    const Index for_enough_tasks = pieces(threads_ > 1 ? kTasksForEachThread * threads_ : 1, others * bands_);
    return std::min(std::max({needed, for_own_stacks, for_enough_tasks}), pieces(p_.columns, kWidth));
  }

  bool run_task(Index round, Index stack, Index number, Index& packed) const {
    const Index matrix = stack / stacks_ / parts_, part = stack / stacks_ % parts_, thread = this_thread();
    const Span columns = part_of({0, p_.columns}, stack % stacks_, stacks_, kWidth);
    const Span depth = part_of({0, p_.depth}, part * rounds_ + round, parts_ * rounds_, Engine::kDepthStep);
    const auto band = [&](Index n) {
      return Block{p_.left, matrix, Span{0, p_.rows}.part(n * Engine::kBand, Engine::kBand), depth};
    };
    if (packed != stack)
      Engine::pack_right({p_.right, matrix, columns, depth}, right_.part(thread), spare_.part(thread));
    packed = stack;
    float* const y =
        (part ? partial_.part(part - 1) : p_.y) + (matrix * p_.rows + band(number).outer.start) * p_.columns;
    const float* const bias = !part && p_.bias ? p_.bias + columns.start : kZeros;
    return multiply_band(band(number), band(number + 1), columns, round ? nullptr : bias, y + columns.start);
  }

  // Without a bias, it adds to what the result has.
  __attribute__((noinline)) bool multiply_band(const Block& band, const Block& next, Span columns, const float* bias,
                                               float* y) const {
    constexpr bool kIsScaled = Engine::kScale != 1;
    const Index height = band.outer.count, width = p_.columns, thread = this_thread();
    const Index steps = Engine::steps_in_tile(band.depth.count),
                tiles = pieces(height, Engine::kHeight) * pieces(columns.count, kWidth);
    const Engine engine(p_.left, band, left_.part(thread), spare_.part(thread));
    const Index lines_for_tile = pieces(next.outer.count > 0 ? next.lines().count : 0, tiles);
    Index tile = 0;
    Vector spoilt = {};
    for (Index column = 0; column < columns.count; column += kWidth) {
      for (Index first = 0; first < height; first += Engine::kHeight) {
        const Index rows = std::min(Engine::kHeight, height - first),
                    count = std::min<Index>(kWidth, columns.count - column);
        float* const to = y + first * width + column;
        Prefetches ahead(steps);
        ahead.add(to, rows, count * sizeof(float), width * sizeof(float));
        p_.left.fetch_later(ahead, next, tile++ * lines_for_tile, lines_for_tile);
        alignas(64) float sums[Engine::kHeight * kWidth];
        engine.multiply({first, rows}, right_.part(thread), {column, count}, sums, ahead);
        for (Index r = 0; r < rows; ++r) {
          const float* const added = bias ? bias + column : to + r * width;
          for (Index f = 0; f < count; f += kLanes) {
            const Vector sum = load(sums + r * kWidth + f);
            if (kIsScaled) spoilt = (Vector)((Words)spoilt | (Words)(sum * 0.f));
            store(to + r * width + f, sum * (1 / (Engine::kScale * Engine::kScale)) + load(added + f, count - f),
                  count - f);
          }
        }
      }
    }
    return sum_of(spoilt) == 0;
  }

  void add_up_parts() const {
    const Index count = p_.rows * p_.columns;
    parallel_for(threads_, pieces(count, kLanes), [&](Index number) {
      const Index at = number * kLanes;
      Vector sum = load(p_.y + at, count - at);
      for (Index part = 1; part < parts_; ++part) sum += load(partial_.part(part - 1) + at, count - at);
      store(p_.y + at, sum, count - at);
    });
  }

  const Product& p_;
  const Index threads_ = threads_for(p_.batch * p_.rows * p_.depth * p_.columns);
  const Index bands_ = pieces(p_.rows, Engine::kBand), parts_ = count_parts();
  const Index rounds_ = pieces(p_.depth, parts_* Engine::kDeepest);
  const Index deepest_ = rounded_up(pieces(p_.depth, parts_*rounds_), Engine::kDepthStep), stacks_ = count_stacks();
  const Scratch<float> left_{Engine::words_for(Engine::kBand, deepest_), threads_};
  const Scratch<float> right_{Engine::words_for(pieces(pieces(p_.columns, kWidth), stacks_) * kWidth, deepest_),
                              threads_};
  const Scratch<float> spare_{2 * kLanes * kLongestStretch, threads_};
  const Scratch<float> partial_{parts_ > 1 ? p_.rows* p_.columns : 0, parts_ - 1};
};

void multiply(const Product& p) {
#ifdef HAS_TILE_UNIT
  // With less, splitting the numbers takes longer than the unit saves.
  if (p.rows >= 512 && p.depth >= 256 && p.columns >= 256 && BlockedProduct<UnitProducts>(p).run()) return;
#endif
  BlockedProduct<VectorProducts>(p).run();
}

void product(const View& left, const View& right, const View* bias, const View& y) {
  const Matrices rows(left.as<float>(), left.strides[0], left.strides[1], left.strides[2]);
  const Matrices columns(right.as<float>(), right.strides[0], right.strides[2], right.strides[1]);
  multiply({rows, columns, y.sizes[0], y.sizes[1], left.sizes[2], y.sizes[2], bias ? bias->as<float>() : nullptr,
            y.as<float>()});
}

void weight_gradient(const View& x, const View& tangent, const Window& window, const View& y) {
  const Index features = y.sizes[0];
  const Matrices tangents(tangent.as<float>(), 0, 1, features), pixels(x.as<float>(), 0, 1, x.sizes[3]);
  const Windows windows(x, window, tangent);
  const Factor& right = window.is_linear() ? static_cast<const Factor&>(pixels) : windows;
  multiply({tangents, right, 1, features, tangent.count() / features, y.count() / features, nullptr, y.as<float>()});
}

}  // namespace
}  // namespace modcache::native
