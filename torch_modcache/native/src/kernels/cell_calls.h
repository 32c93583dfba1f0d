// One step in time of a recurrent layer, as the kernels get it. Each pointer is to contiguous rows of float32.
#pragma once

#include "view.h"

namespace modcache::native {

enum class Cell { kTanh, kRelu, kGru, kLstm };

// These three count parts, each as wide as the layer.
constexpr Index gates_of(Cell cell) { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }
constexpr Index state_parts_of(Cell cell) { return cell == Cell::kLstm ? 2 : 1; }
constexpr Index saved_parts_of(Cell cell) { return state_parts_of(cell) + (gates_of(cell) > 1 ? 4 : 1); }

struct CellsCall {
  Cell cell;
  Index rows, width;
  const float *given, *products;  // the input's and the state's share of each gate
  float *hidden, *memory;         // the state, which is updated. Only an LSTM has a memory.
  float *output, *saved;          // `saved` may be null
};

struct CellGradientsCall {
  Cell cell;
  Index rows, width;
  const float *of_output, *saved;
  float *of_hidden, *of_memory;   // they become those of the earlier state, apart from what the product adds
  float *of_products, *of_fresh;  // only a GRU has the second, for the third part of `given`
};

}  // namespace modcache::native
