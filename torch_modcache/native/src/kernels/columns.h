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

// Squares are taken about the mean of a few rows, and the distances between those means are added. Nothing cancels.
void column_moments(const ColumnsCall& call, Index group) {
  const ColumnTasks tasks{*call.x};
  const Index columns = tasks.columns;
  const Scratch<float> partial(tasks.batch * tasks.down * columns, 2);
  float *const sums = partial.part(0), *const squares = partial.part(1);
  const float* const x = call.x->as<float>();
  tasks.run([=](const ColumnTasks::Piece& piece) __attribute__((always_inline)) {
    const float before = piece.rows_before, height = piece.height;
    Vector sum = {}, square = {};
    for (Index row = 0; row < piece.height; ++row) sum += load(x + piece.at + row * columns, piece.count);
    const Vector mean = sum * (1 / height), earlier = so_far(sums, piece);
    for (Index row = 0; row < piece.height; ++row) {
      const Vector distance = load(x + piece.at + row * columns, piece.count) - mean;
      square += distance * distance;
    }
    const Vector shift = before ? mean - earlier * (1 / before) : Vector{};
    square += shift * shift * (before * height / (before + height));
    store(sums + piece.result_at, earlier + sum, piece.count);
    store(squares + piece.result_at, so_far(squares, piece) + square, piece.count);
  });
  parallel_for(threads_for(8 * tasks.batch * tasks.down * columns), tasks.batch * columns / group, [&](Index number) {
    const Index first = number * group / columns * tasks.down * columns + number * group % columns;
    double total = 0, square = 0;
    for (Index stretch = 0; stretch < tasks.down; ++stretch) {
      for (Index n = 0; n < group; ++n) total += sums[first + stretch * columns + n];
    }
    const double mean = total / (tasks.rows * group);
    for (Index stretch = 0; stretch < tasks.down; ++stretch) {
      const double height = std::min(ColumnTasks::kHeight, tasks.rows - stretch * ColumnTasks::kHeight);
      for (Index n = 0, at = first + stretch * columns; n < group; ++n, ++at) {
        const double shift = sums[at] / height - mean;
        square += squares[at] + shift * shift * height;
      }
    }
    std::fill_n(call.first + number * group, group, mean);
    std::fill_n(call.second + number * group, group, square / (tasks.rows * group));
  });
}

}  // namespace
}  // namespace modcache::native
