// The interpreter of fused steps. It runs all instructions on one tile, which stays in the first-level cache.
#pragma once

#include <cmath>

#include "kernels/functions.h"
#include "kernels/fused_tiles.h"

namespace modcache::native {
namespace {

constexpr Index kTileElements = 512, kShortestOwnRow = 128;

INLINE Vector truth_of(Integers holds) { return (Vector)(holds & (Integers)all_of(1)); }

INLINE Vector rounded_to_fp16(Vector x) {
  Fp16 narrow[kLanes];
  store(narrow, x);
  return load(narrow);
}

// One instruction on one tile.
struct Computation {
  void* place;    // its register
  float* target;  // the same, or the tile's place in an output
  Index count;

  template <class Function, class... Operands>
  INLINE Held floats(const Function& function, Operands... operands) const {
    if (!(operands.step | ...)) return store(static_cast<float*>(place), function(operands.vector(0)...)), uniform();
    float* const to = target;
    for (Index n = 0, vectors = pieces(count, kLanes); n < vectors; ++n)
      store(to + n * kLanes, function(operands.vector(n)...));
    return {to, kLanes};
  }

  // The function takes a position in the tile. Integers are rare and small, so they go one at a time.
  template <class Result, class Function, class... Operands>
  INLINE Held one_by_one(const Function& function, Operands... operands) const {
    const bool varies = (operands.step | ...);
    Result* const to = static_cast<Result*>(place);
    for (Index n = 0, length = varies ? count : kLanes; n < length; ++n) to[n] = function(n);
    return {to, varies ? kLanes : 0};
  }

  template <class Result, class Function>
  INLINE Held of_integers(const Function& function, Held a, Held b) const {
    return one_by_one<Result>([&](Index n) { return function(a.integer(n), b.integer(n)); }, a, b);
  }

  Held uniform() const { return {place, 0}; }
  Held all(float number) const { return store(static_cast<float*>(place), all_of(number)), uniform(); }

  // Long rows are added in stretches, so that the error does not grow with the length.
  template <class Function>
  INLINE double row_sum(Held row, const Function& term) const {
    constexpr Index kVectorsInStretch = 64;
    const Index whole = count / kLanes;
    double total = 0;
    Index n = 0;
    do {
      Vector even = {}, odd = {};
      const Index stop = std::min(n + kVectorsInStretch, whole);
      for (; n + 1 < stop; n += 2) even += term(row.vector(n)), odd += term(row.vector(n + 1));
      if (n < stop) even += term(row.vector(n++));
      if (n == whole && count % kLanes) odd += lane_numbers() < float(count % kLanes) ? term(row.vector(n)) : Vector{};
      total += sum_of(even + odd);
    } while (n < whole);
    return total;
  }

  float row_maximum(Held row) const {
    Vector largest = all_of(-kInfinity);
    Integers has_nan = {};
    for (Index n = 0; n * kLanes < count; ++n) {
      const Vector x = lane_numbers() < float(count - n * kLanes) ? row.vector(n) : largest;
      largest = at_least(largest, x), has_nan |= x != x;
    }
    return sum_of(to_floats(has_nan)) ? std::numeric_limits<float>::quiet_NaN() : largest_of(largest);
  }

  INLINE Held compute(const Instruction& instruction, Held a, Held b, Held c) const {
    using V = Vector;
    using Wrapping = std::uint64_t;
    const auto same = [](V x) { return x; };
    switch (instruction.operation) {
      // clang-format off
      case Operation::kConstant: return all(instruction.number);
      case Operation::kIntegerConstant: return {&instruction.integer, 0};
      case Operation::kAdd: return floats([](V x, V y) { return x + y; }, a, b);
      case Operation::kSubtract: return floats([](V x, V y) { return x - y; }, a, b);
      case Operation::kMultiply: return floats([](V x, V y) { return x * y; }, a, b);
      case Operation::kDivide: return floats([](V x, V y) { return x / y; }, a, b);
      case Operation::kMultiplyAdd: return floats([](V x, V y, V z) { return x * y + z; }, a, b, c);
      case Operation::kMinimum: return floats([](V x, V y) { return smaller_or_nan(x, y); }, a, b);
      case Operation::kMaximum: return floats([](V x, V y) { return larger_or_nan(x, y); }, a, b);
      case Operation::kLess: return floats([](V x, V y) { return truth_of(x < y); }, a, b);
      case Operation::kLessOrEqual: return floats([](V x, V y) { return truth_of(x <= y); }, a, b);
      case Operation::kEqual: return floats([](V x, V y) { return truth_of(x == y); }, a, b);
      case Operation::kUnequal: return floats([](V x, V y) { return truth_of(x != y); }, a, b);
      case Operation::kWhere: return floats([](V holds, V x, V y) { return holds != 0 ? x : y; }, a, b, c);
      case Operation::kNegate: return floats([](V x) { return -x; }, a);
      case Operation::kAbsolute: return floats([](V x) { return size_of(x); }, a);
      case Operation::kRoot: return floats([](V x) { return root_of(x); }, a);
      case Operation::kExp: return floats([](V x) { return exact_exp_of(x); }, a);
      case Operation::kLog: return floats([](V x) { return log_of(x); }, a);
      case Operation::kTanh: return floats([](V x) { return tanh_of(x); }, a);
      case Operation::kSigmoid: return floats([](V x) { return 1.f / (1.f + exact_exp_of(-x)); }, a);
      case Operation::kSilu: return floats([](V x) { return activated<Activation::kSilu>(x); }, a);
      case Operation::kGelu: return floats([](V x) { return activated<Activation::kGelu>(x); }, a);
      case Operation::kGeluByTanh: return floats([](V x) { return activated<Activation::kGeluByTanh>(x); }, a);
      case Operation::kGeluSlope:
        return floats([](V x) { return normal_share_below(x) + x * exp_of(x * x * -0.5f) * 0.398942280f; }, a);
      case Operation::kToBfloat16: return floats([](V x) { return rounded_to_bf16(x); }, a);
      case Operation::kToFloat16: return floats([](V x) { return rounded_to_fp16(x); }, a);
      case Operation::kToFloat: return one_by_one<float>([&](Index n) { return a.integer(n); }, a);
      case Operation::kTruthToInteger: return one_by_one<Index>([&](Index n) { return a.number(n) != 0; }, a);
      case Operation::kIntegerAdd: return of_integers<Index>([](Wrapping x, Wrapping y) { return x + y; }, a, b);
      case Operation::kIntegerSubtract: return of_integers<Index>([](Wrapping x, Wrapping y) { return x - y; }, a, b);
      case Operation::kIntegerMultiply: return of_integers<Index>([](Wrapping x, Wrapping y) { return x * y; }, a, b);
      case Operation::kIntegerMinimum: return of_integers<Index>([](Index x, Index y) { return x < y ? x : y; }, a, b);
      case Operation::kIntegerMaximum: return of_integers<Index>([](Index x, Index y) { return x < y ? y : x; }, a, b);
      case Operation::kIntegerAnd: return of_integers<Index>([](Index x, Index y) { return x & y; }, a, b);
      case Operation::kIntegerOr: return of_integers<Index>([](Index x, Index y) { return x | y; }, a, b);
      case Operation::kIntegerXor: return of_integers<Index>([](Index x, Index y) { return x ^ y; }, a, b);
      case Operation::kIntegerLess: return of_integers<float>([](Index x, Index y) { return x < y; }, a, b);
      case Operation::kIntegerLessOrEqual: return of_integers<float>([](Index x, Index y) { return x <= y; }, a, b);
      case Operation::kIntegerEqual: return of_integers<float>([](Index x, Index y) { return x == y; }, a, b);
      case Operation::kIntegerUnequal: return of_integers<float>([](Index x, Index y) { return x != y; }, a, b);
      case Operation::kIntegerWhere:
        return one_by_one<Index>([&](Index n) { return a.number(n) != 0 ? b.integer(n) : c.integer(n); }, a, b, c);
      case Operation::kRowSum: return all(row_sum(a, same));
      case Operation::kRowMean: return all(float(row_sum(a, same)) / count);
      case Operation::kRowMeanOfSquares: return all(float(row_sum(a, [](V x) { return x * x; })) / count);
      case Operation::kRowCentre:
        return all(a.number(0) + float(row_sum(a, [first = a.number(0)](V x) { return x - first; })) / count);
      case Operation::kRowMaximum: return all(row_maximum(a));
      default: return a;
        // clang-format on
    }
  }
};

class FusedRun {
 public:
  explicit FusedRun(const FusedCall& call) : call_(call) {}

  void run() const {
    in_parallel(threads_, [&] { run_tiles(own_share(tiles_), registers_.part(this_thread())); });
  }

 private:
  // A reduction needs its whole row. Short rows share a tile, if possible as a whole number of vectors.
  TileShape largest_tile() const {
    if (call_.has_reductions) return {1, width_};
    if (width_ >= kShortestOwnRow) return {1, rounded_up(pieces(width_, pieces(width_, kTileElements)), kLanes)};
    const Index rows = kTileElements / width_;
    return {rows >= kLanes ? rows / kLanes * kLanes : rows, width_};
  }

  Index count_outer() const {
    Index count = 1;
    for (int loop = 2; loop < loops_.rank; ++loop) count *= loops_.sizes[loop];
    return count;
  }

  void run_tiles(Share share, Index* registers) const {
    Position outer(loops_, 2, share.start / (across_ * down_));
    Index plane = share.start / (across_ * down_);
    Index row = share.start / across_ % down_ * tile_.rows, column = share.start % across_ * tile_.columns;
    for (Index number = share.start; number < share.stop; ++number) {
      run_tile(outer, plane * height_, row, column, registers);
      if ((column += tile_.columns) < width_) continue;
      column = 0;
      if ((row += tile_.rows) >= height_) row = 0, ++plane, outer.advance();
    }
  }

  INLINE void run_tile(const Position& outer, Index rows_before, Index row, Index column, Index* registers) const {
    const TileShape tile{std::min(tile_.rows, height_ - row), std::min(tile_.columns, width_ - column)};
    const Index count = tile.count(), first = (rows_before + row) * width_ + column;
    Held held[kMostInstructions];
    held[0] = {};
    for (int n = 0; n < call_.length; ++n) {
      const Instruction& instruction = call_.code[n];
      const Held a = held[instruction.operands[0]];
      void* const place = registers + instruction.place * register_size_;
      if (instruction.operation == Operation::kLoad) {
        const Index* const strides = loops_.strides[instruction.tensor];
        const Index offset = outer.offset(instruction.tensor) + row * strides[1] + column * strides[0];
        held[n] = load_tile(*call_.inputs[instruction.tensor], offset, strides, tile, place);
      } else if (instruction.operation == Operation::kStore) {
        store_tile(a, *call_.outputs[instruction.tensor], first, count);
      } else if (instruction.operation == Operation::kStoreOnePerRow) {
        store_tile(a, *call_.outputs[instruction.tensor], rows_before + row, 1);
      } else {
        const bool goes_to_output = instruction.output >= 0 && count % kLanes == 0;
        float* const target =
            goes_to_output ? call_.outputs[instruction.output]->as<float>() + first : static_cast<float*>(place);
        held[n] = Computation{place, target, count}.compute(instruction, a, held[instruction.operands[1]],
                                                            held[instruction.operands[2]]);
      }
    }
  }

  const FusedCall& call_;
  const Loops& loops_ = call_.loops;
  const Index width_ = loops_.sizes[0], height_ = loops_.sizes[1];
  const TileShape tile_ = largest_tile();
  const Index across_ = pieces(width_, tile_.columns), down_ = pieces(height_, tile_.rows);
  const Index tiles_ = count_outer() * across_ * down_;
  const Index threads_ = std::min(tiles_, threads_for(count_outer() * width_ * height_ * call_.length / 2));
  // In integers. An odd number of cache lines, so that the registers do not compete for one cache set.
  const Index register_size_ = (pieces(tile_.count() + kLanes, 8) | 1) * 8;
  const Scratch<Index> registers_{register_size_ * call_.registers, threads_};
};

void fused(const FusedCall& call) { FusedRun(call).run(); }

}  // namespace
}  // namespace modcache::native
