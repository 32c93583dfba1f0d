// Sums and moments down the columns of matrices, in one pass through memory. No result depends on the threads.
#pragma once

#include "kernels/operands.h"

namespace modcache::native {
namespace {

// Each task has results of its own, which are combined afterwards. So the error does not grow with the rows.
struct ColumnTasks {
  static constexpr Index kHeight = 256, kColumns = 1024;
  static constexpr int kRowsAtOnce = 8;

  const View& x;
  Index batch = x.sizes[0], rows = x.sizes[1], columns = x.sizes[2];
  Index down = pieces(rows, kHeight), across = pieces(columns, kColumns);

  // A few rows of one vector of columns.
  struct Piece {
    Index at, result_at, matrix_at;  // in `x`, in the task's results, and in the whole matrix's
    Index rows_before, height, count;
  };

  template <class Function>
  INLINE void run(const Function& function) const {
    parallel_for(threads_for(x.count()), batch * down * across, [&](Index task) {
      const Index stretch = task / across, matrix = stretch / down, first = stretch % down * kHeight;
      const Index start = task % across * kColumns, stop = std::min(start + kColumns, columns);
      const Index height = std::min(kHeight, rows - first);
      for (Index row = 0; row < height; row += kRowsAtOnce) {
        for (Index column = start; column < stop; column += kLanes) {
          function(Piece{(matrix * rows + first + row) * columns + column, stretch * columns + column,
                         matrix * columns + column, row, std::min<Index>(kRowsAtOnce, height - row), stop - column});
        }
      }
    });
  }
};

INLINE Vector so_far(const float* results, const ColumnTasks::Piece& piece) {
  return piece.rows_before ? load(results + piece.result_at, piece.count) : Vector{};
}

void column_sums(const ColumnsCall& call) {
  const ColumnTasks tasks{*call.x};
  const Index columns = tasks.columns;
  const bool is_last = tasks.down == 1;
  const Scratch<float> partial(is_last ? 0 : tasks.batch * tasks.down * columns, 2);
  float *const sums = is_last ? call.first : partial.part(0), *const products = is_last ? call.second : partial.part(1);
  const float *const x = call.x->as<float>(), *const other = call.other, *const centres = call.centres;
  tasks.run([=](const ColumnTasks::Piece& piece) __attribute__((always_inline)) {
    const Vector centre = other ? load(centres + piece.matrix_at, piece.count) : Vector{};
    Vector sum = {}, product = {};
    for (Index row = 0, at = piece.at; row < piece.height; ++row, at += columns) {
      const Vector own = load(x + at, piece.count);
      sum += own;
      if (other) product += own * (load(other + at, piece.count) - centre);
    }
    store(sums + piece.result_at, so_far(sums, piece) + sum, piece.count);
    if (other) store(products + piece.result_at, so_far(products, piece) + product, piece.count);
  });
  for (Index n = 0; !is_last && n < (other ? 2 : 1); ++n) {
    const View stretches{
        reinterpret_cast<char*>(partial.part(n)), Dtype::kFloat32, 3, {tasks.batch, tasks.down, columns}};
    column_sums({&stretches, nullptr, nullptr, n ? call.second : call.first});
  }
}

// Each task sums distances from its first row, so equal numbers have an exact mean. Squares are taken about the mean of
// a few rows, and the distances between those means are added. Nothing cancels.
void column_moments(const ColumnsCall& call, Index group) {
  const ColumnTasks tasks{*call.x};
  const Index columns = tasks.columns;
  const Scratch<float> partial(tasks.batch * tasks.down * columns, 3);
  float *const origins = partial.part(0), *const sums = partial.part(1), *const squares = partial.part(2);
  const float* const x = call.x->as<float>();
  tasks.run([=](const ColumnTasks::Piece& piece) __attribute__((always_inline)) {
    const float before = piece.rows_before, height = piece.height;
    const auto row_at = [&](Index row) { return load(x + piece.at + row * columns, piece.count); };
    if (!before) store(origins + piece.result_at, size_of(row_at(0)) < kInfinity ? row_at(0) : 0.f, piece.count);
    const Vector origin = load(origins + piece.result_at, piece.count), earlier = so_far(sums, piece);
    Vector sum = {}, square = {};
    for (Index row = 0; row < piece.height; ++row) sum += row_at(row) - origin;
    const Vector mean = sum * (1 / height);
    for (Index row = 0; row < piece.height; ++row) {
      const Vector distance = row_at(row) - origin - mean;
      square += distance * distance;
    }
    const Vector shift = before ? mean - earlier * (1 / before) : Vector{};
    square += shift * shift * (before * height / (before + height));
    store(sums + piece.result_at, earlier + sum, piece.count);
    store(squares + piece.result_at, so_far(squares, piece) + square, piece.count);
  });
  parallel_for(threads_for(8 * tasks.batch * tasks.down * columns), tasks.batch * columns / group, [&](Index number) {
    const Index first = number * group / columns * tasks.down * columns + number * group % columns;
    const auto for_each_part = [&](const auto& function) {
      for (Index stretch = 0; stretch < tasks.down; ++stretch) {
        const double height = std::min(ColumnTasks::kHeight, tasks.rows - stretch * ColumnTasks::kHeight);
        for (Index n = 0, at = first + stretch * columns; n < group; ++n, ++at)
          function(height, origins[at] + sums[at] / height, squares[at]);
      }
    };
    double total = 0, square = 0;
    for_each_part([&](double height, double own_mean, double) { total += own_mean * height; });
    const double mean = total / (tasks.rows * group);
    for_each_part([&](double height, double own_mean, double own_square) {
      square += own_square + (own_mean - mean) * (own_mean - mean) * height;
    });
    std::fill_n(call.first + number * group, group, mean);
    std::fill_n(call.second + number * group, group, square / (tasks.rows * group));
  });
}

}  // namespace
}  // namespace modcache::native
