// The steps of a recurrent layer in float32, and of its gradient. operators/recurrence.py has their plain versions.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <stdexcept>
#include <utility>

#include "data_pointers.h"

namespace {

using Index = std::int64_t;
enum Cell : Index { kTanh, kRelu, kGru, kLstm };
constexpr Index kGates[] = {1, 1, 3, 4}, kSavedParts[] = {2, 2, 5, 6};
constexpr Index kWorkForThreads = 1 << 13;

#if defined(__AVX512F__)
constexpr Index kLanes = 16;
#elif defined(__AVX__)
constexpr Index kLanes = 8;
#else
constexpr Index kLanes = 4;
#endif
typedef float Vector __attribute__((vector_size(kLanes * sizeof(float))));
typedef std::int32_t Integers __attribute__((vector_size(kLanes * sizeof(float))));

// exp(x) - 1, which keeps a tiny x. With x = n ln 2 + r, it is 2^n (exp(r) - 1) + 2^n - 1.
inline Vector expm1_of(Vector x) {
  x = x > 87.f ? 87.f : x;
  x = x < -87.f ? -87.f : x;
  const Integers exponent = __builtin_convertvector((x == x ? x : 0.f) * 1.44269504f + 127.5f, Integers);
  const Vector n = __builtin_convertvector(exponent - 127, Vector), power = (Vector)(exponent << 23);
  const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const Vector series = ((((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f;
  return power * (series * r * r + r) + (power - 1.f);
}

inline Vector sigmoid_of(Vector x) { return x < -87.f ? 0.f : 1.f / (2.f + expm1_of(-x)); }

inline Vector tanh_of(Vector x) {
  const Vector grown = expm1_of(2.f * x);
  return grown / (grown + 2.f);
}

// Up to a vector's worth of columns, in rows that are made of parts of one width.
struct Columns {
  Index first, count, width;

  Vector load(const float* row, Index part = 0) const {
    Vector values = {};
    const float* source = row + part * width + first;
    count == kLanes ? std::memcpy(&values, source, sizeof(values))
                    : std::memcpy(&values, source, count * sizeof(float));
    return values;
  }
  void store(float* row, std::initializer_list<Vector> parts) const {
    float* target = row + first;
    for (const Vector& values : parts) {
      count == kLanes ? std::memcpy(target, &values, sizeof(values))
                      : std::memcpy(target, &values, count * sizeof(float));
      target += width;
    }
  }
};

template <class Function>
void for_each_row(Index rows, Index width, const Function& function) {
  const auto visit = [&](Index row) {
    Index first = 0;
    for (; first + kLanes <= width; first += kLanes) function(row, Columns{first, kLanes, width});
    if (first < width) function(row, Columns{first, width - first, width});
  };
  if (rows * width < kWorkForThreads) {
    for (Index row = 0; row < rows; ++row) visit(row);
    return;
  }
#pragma omp parallel for
  for (Index row = 0; row < rows; ++row) visit(row);
}

void require(bool holds) {
  if (!holds) throw std::runtime_error("a recurrence cannot run");
}

template <class Element>
struct Contiguous {
  AtenTensorHandle handle;
  Element* data = nullptr;
  Index* sizes = nullptr;

  explicit Contiguous(AtenTensorHandle tensor) : handle(tensor) {
    bool is_contiguous = false;
    aoti_torch_is_contiguous(tensor, &is_contiguous);
    require(is_contiguous);
    aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&data));
    aoti_torch_get_sizes(tensor, &sizes);
  }
  Element* row(Index number) const { return data + number * sizes[1]; }
};
using Floats = Contiguous<float>;

// A tensor that is freed unless it is handed over.
struct Owned {
  AtenTensorHandle handle = nullptr;

  explicit Owned(std::initializer_list<Index> sizes) {
    Index strides[3], stride = 1;
    for (Index dim = sizes.size(); dim-- > 0; stride *= std::max<Index>(sizes.begin()[dim], 1)) strides[dim] = stride;
    require(!aoti_torch_empty_strided(sizes.size(), sizes.begin(), strides, aoti_torch_dtype_float32(),
                                      aoti_torch_device_type_cpu(), 0, &handle));
  }
  // A matrix in another tensor's memory.
  Owned(AtenTensorHandle base, Index offset, Index rows, Index columns, bool is_transposed = false) {
    const Index sizes[] = {rows, columns}, strides[] = {is_transposed ? 1 : columns, is_transposed ? rows : 1};
    require(!aoti_torch__reinterpret_tensor(base, 2, sizes, strides, offset, &handle));
  }
  Owned(const Owned&) = delete;
  ~Owned() {
    if (handle) aoti_torch_delete_tensor_object(handle);
  }
  AtenTensorHandle hand_over() { return std::exchange(handle, nullptr); }
};

// Calls the function with the first row and the number of rows of each step.
template <class Function>
void for_each_step(Index rows, Index batch, const AtenTensorHandle* batch_sizes, bool reverse,
                   const Function& function) {
  const Index* counts = batch_sizes ? Contiguous<Index>(*batch_sizes).data : nullptr;
  const Index steps = batch_sizes ? Contiguous<Index>(*batch_sizes).sizes[0] : rows / std::max<Index>(batch, 1);
  const auto count_of = [&](Index step) { return counts ? counts[step] : batch; };
  Index total = 0;
  for (Index step = 0; step < steps; total += count_of(step++))
    require(count_of(step) > 0 && (step ? count_of(step) <= count_of(step - 1) : count_of(step) == batch));
  require(total == rows);
  for (Index step = 0, done = 0; step < steps; ++step) {
    const Index count = count_of(reverse ? steps - 1 - step : step);
    function(reverse ? rows - done - count : done, count);
    done += count;
  }
}

void copy_state(const Floats& source, const Floats& target) {
  std::copy_n(source.data, source.sizes[0] * source.sizes[1] * source.sizes[2], target.data);
}

}  // namespace

// Zero means success.

extern "C" AOTITorchError aoti_torch_cpu_modcache_recurrence(
    AtenTensorHandle inputs, AtenTensorHandle weights, AtenTensorHandle biases, AtenTensorHandle initial_state,
    AtenTensorHandle* batch_sizes, Index cell, std::int32_t reverse, std::int32_t saves,
    AtenTensorHandle* output_result, AtenTensorHandle* state_result, AtenTensorHandle* saved_result) try {
  const Floats given(inputs), weight(weights), bias(biases), initial(initial_state);
  const Index rows = given.sizes[0], batch = initial.sizes[1], width = initial.sizes[2], gates = kGates[cell] * width;
  require(given.sizes[1] == gates && weight.sizes[0] == gates && weight.sizes[1] == width && bias.sizes[0] == gates);
  Owned new_output({rows, width}), new_state({initial.sizes[0], batch, width}), new_products({batch, gates});
  Owned new_saved = saves ? Owned({rows, kSavedParts[cell] * width}) : Owned({0});
  const Owned transposed(weights, 0, width, gates, true);
  const Floats output(new_output.handle), state(new_state.handle), saved(new_saved.handle),
      products(new_products.handle);
  copy_state(initial, state);

  for_each_step(rows, batch, batch_sizes, reverse, [&](Index first, Index count) {
    require(!aoti_torch_cpu_mm_out(Owned(products.handle, 0, count, gates).handle,
                                   Owned(state.handle, 0, count, width).handle, transposed.handle));
    for_each_row(count, width, [&](Index row, const Columns& at) {
      const auto recurrent = [&](Index gate) { return at.load(products.row(row), gate) + at.load(bias.data, gate); };
      const auto sum = [&](Index gate) { return at.load(given.row(first + row), gate) + recurrent(gate); };
      float* const hidden_row = state.data + row * width;
      const Vector before = at.load(hidden_row);
      Vector hidden;
      if (cell == kGru) {
        const Vector reset = sigmoid_of(sum(0)), update = sigmoid_of(sum(1)), hidden_new = recurrent(2);
        const Vector fresh = tanh_of(at.load(given.row(first + row), 2) + reset * hidden_new);
        hidden = (before - fresh) * update + fresh;
        if (saves) at.store(saved.row(first + row), {before, reset, update, fresh, hidden_new});
      } else if (cell == kLstm) {
        float* const memory_row = hidden_row + batch * width;
        const Vector admit = sigmoid_of(sum(0)), keep = sigmoid_of(sum(1)), fresh = tanh_of(sum(2));
        const Vector show = sigmoid_of(sum(3)), earlier = at.load(memory_row), memory = keep * earlier + admit * fresh;
        hidden = show * tanh_of(memory);
        at.store(memory_row, {memory});
        if (saves) at.store(saved.row(first + row), {before, earlier, admit, keep, fresh, show});
      } else {
        hidden = sum(0);
        hidden = cell == kTanh ? tanh_of(hidden) : hidden < 0.f ? 0.f : hidden;
        if (saves) at.store(saved.row(first + row), {before, hidden});
      }
      at.store(hidden_row, {hidden});
      at.store(output.row(first + row), {hidden});
    });
  });
  *output_result = new_output.hand_over();
  *state_result = new_state.hand_over();
  *saved_result = new_saved.hand_over();
  return 0;
} catch (const std::exception&) {
  return 1;
}

extern "C" AOTITorchError aoti_torch_cpu_modcache_recurrence_backward(
    AtenTensorHandle output_tangent, AtenTensorHandle state_tangent, AtenTensorHandle saved_rows,
    AtenTensorHandle weights, AtenTensorHandle* batch_sizes, Index cell, std::int32_t reverse,
    AtenTensorHandle* products_result, AtenTensorHandle* state_result, AtenTensorHandle* new_result) try {
  const Floats of_output(output_tangent), of_final(state_tangent), saved(saved_rows);
  const Index rows = saved.sizes[0], batch = of_final.sizes[1], width = of_final.sizes[2], gates = kGates[cell] * width;
  Owned new_products({rows, gates}), new_state({of_final.sizes[0], batch, width});
  Owned new_part = cell == kGru ? Owned({rows, width}) : Owned({0});
  const Floats of_products(new_products.handle), of_state(new_state.handle), of_new(new_part.handle);
  copy_state(of_final, of_state);

  for_each_step(rows, batch, batch_sizes, !reverse, [&](Index first, Index count) {
    for_each_row(count, width, [&](Index row, const Columns& at) {
      const auto part = [&](Index number) { return at.load(saved.row(first + row), number); };
      float *const hidden_row = of_state.data + row * width, *const gates_row = of_products.row(first + row);
      const Vector of_hidden = at.load(hidden_row) + at.load(of_output.row(first + row));
      Vector of_before = {};
      if (cell == kGru) {
        const Vector before = part(0), reset = part(1), update = part(2), fresh = part(3), hidden_new = part(4);
        const Vector of_fresh = of_hidden * (1.f - update) * (1.f - fresh * fresh);
        at.store(gates_row, {of_fresh * hidden_new * (1.f - reset) * reset,
                             of_hidden * (before - fresh) * (1.f - update) * update, of_fresh * reset});
        at.store(of_new.row(first + row), {of_fresh});
        of_before = of_hidden * update;
      } else if (cell == kLstm) {
        float* const memory_row = hidden_row + batch * width;
        const Vector earlier = part(1), admit = part(2), keep = part(3), fresh = part(4), show = part(5);
        const Vector shown = tanh_of(keep * earlier + admit * fresh);
        const Vector of_memory = at.load(memory_row) + of_hidden * show * (1.f - shown * shown);
        at.store(gates_row, {of_memory * fresh * (1.f - admit) * admit, of_memory * earlier * (1.f - keep) * keep,
                             of_memory * admit * (1.f - fresh * fresh), of_hidden * shown * (1.f - show) * show});
        at.store(memory_row, {of_memory * keep});
      } else {
        const Vector hidden = part(1);
        at.store(gates_row, {cell == kTanh ? of_hidden * (1.f - hidden * hidden) : hidden <= 0.f ? 0.f : of_hidden});
      }
      at.store(hidden_row, {of_before});
    });
    const Owned of_hidden(of_state.handle, 0, count, width), of_gates(of_products.handle, first * gates, count, gates);
    require(!aoti_torch_cpu_addmm_out(of_hidden.handle, of_hidden.handle, of_gates.handle, weights, 1, 1));
  });
  *products_result = new_products.hand_over();
  *state_result = new_state.hand_over();
  *new_result = new_part.hand_over();
  return 0;
} catch (const std::exception&) {
  return 1;
}
