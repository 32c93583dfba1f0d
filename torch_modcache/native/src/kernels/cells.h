// The gates of a recurrent layer for one step in time, and their gradient. operators/recurrence.py has the same.
#pragma once

#include "kernels/cell_calls.h"
#include "kernels/functions.h"
#include "threads.h"

namespace modcache::native {
namespace {

// Up to a vector's worth of columns of one row, in matrices whose rows are made of parts of one width.
struct CellColumns {
  Index row, first, count, width;

  INLINE Vector read(const float* matrix, Index parts = 1, Index part = 0) const {
    return load(matrix + (row * parts + part) * width + first, count);
  }
  template <class... Parts>
  INLINE void write(float* matrix, Parts... parts) const {
    float* to = matrix + row * Index{sizeof...(Parts)} * width + first;
    ((store(to, parts, count), to += width), ...);
  }
};

template <class Function>
void for_cell_columns(Index rows, Index width, const Function& function) {
  constexpr Index kWorkOfAnElement = 16;
  parallel_for(threads_for(rows * width * kWorkOfAnElement), rows, [&](Index row) {
    for (Index first = 0; first < width; first += kLanes) function(CellColumns{row, first, width - first, width});
  });
}

INLINE Vector gate_of(Vector x) { return 1.f / (1.f + exp_of(-x)); }

void advance_cells(const CellsCall& call) {
  for_cell_columns(call.rows, call.width, [&](const CellColumns& at) {
    const Index gates = gates_of(call.cell);
    const auto given = [&](Index gate) { return at.read(call.given, gates, gate); };
    const auto recurrent = [&](Index gate) { return at.read(call.products, gates, gate); };
    const Vector before = at.read(call.hidden), first_sum = given(0) + recurrent(0);
    Vector hidden;
    if (call.cell == Cell::kGru) {
      const Vector reset = gate_of(first_sum), update = gate_of(given(1) + recurrent(1)), hidden_new = recurrent(2);
      const Vector fresh = tanh_of(given(2) + reset * hidden_new);
      hidden = (before - fresh) * update + fresh;
      if (call.saved) at.write(call.saved, before, reset, update, fresh, hidden_new);
    } else if (call.cell == Cell::kLstm) {
      const Vector admit = gate_of(first_sum), keep = gate_of(given(1) + recurrent(1));
      const Vector fresh = tanh_of(given(2) + recurrent(2)), show = gate_of(given(3) + recurrent(3));
      const Vector earlier = at.read(call.memory), memory = keep * earlier + admit * fresh;
      hidden = show * tanh_of(memory);
      at.write(call.memory, memory);
      if (call.saved) at.write(call.saved, before, earlier, admit, keep, fresh, show);
    } else {
      hidden = call.cell == Cell::kTanh ? tanh_of(first_sum) : at_least(first_sum, Vector{});
      if (call.saved) at.write(call.saved, before, hidden);
    }
    at.write(call.hidden, hidden), at.write(call.output, hidden);
  });
}

void retreat_cells(const CellGradientsCall& call) {
  for_cell_columns(call.rows, call.width, [&](const CellColumns& at) {
    const auto saved = [&](Index part) { return at.read(call.saved, saved_parts_of(call.cell), part); };
    const Vector of_hidden = at.read(call.of_hidden) + at.read(call.of_output);
    Vector of_before = {};
    if (call.cell == Cell::kGru) {
      const Vector before = saved(0), reset = saved(1), update = saved(2), fresh = saved(3), hidden_new = saved(4);
      const Vector of_fresh = of_hidden * (1.f - update) * (1.f - fresh * fresh);
      at.write(call.of_products, of_fresh * hidden_new * (1.f - reset) * reset,
               of_hidden * (before - fresh) * (1.f - update) * update, of_fresh * reset);
      at.write(call.of_fresh, of_fresh);
      of_before = of_hidden * update;
    } else if (call.cell == Cell::kLstm) {
      const Vector earlier = saved(1), admit = saved(2), keep = saved(3), fresh = saved(4), show = saved(5);
      const Vector shown = tanh_of(keep * earlier + admit * fresh);
      const Vector of_memory = at.read(call.of_memory) + of_hidden * show * (1.f - shown * shown);
      at.write(call.of_products, of_memory * fresh * (1.f - admit) * admit, of_memory * earlier * (1.f - keep) * keep,
               of_memory * admit * (1.f - fresh * fresh), of_hidden * shown * (1.f - show) * show);
      at.write(call.of_memory, of_memory * keep);
    } else if (const Vector hidden = saved(1); call.cell == Cell::kTanh) {
      at.write(call.of_products, of_hidden * (1.f - hidden * hidden));
    } else {
      at.write(call.of_products, hidden <= 0.f ? Vector{} : of_hidden);
    }
    at.write(call.of_hidden, of_before);
  });
}

}  // namespace
}  // namespace modcache::native
