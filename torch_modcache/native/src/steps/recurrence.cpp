// The part of a recurrent layer that goes through time, and its gradient. operators/recurrence.py describes the
// operands.
#include <algorithm>

#include "steps/steps.h"

namespace modcache::native {
namespace {

constexpr char kSequenceDoesNotFit[] = "a recurrence's operands do not fit each other";
constexpr Index kStepsThatPayForPacking = 8;

struct TimeStep {
  Index first_row, rows;
};

// Without `batch_sizes`, each step has the whole batch.
std::vector<TimeStep> time_steps(const Frame& frame, Index rows, Index batch, const Tensor* batch_sizes, bool reverse) {
  require(!batch_sizes || (batch_sizes->dtype == Dtype::kInt64 && batch_sizes->rank == 1), kSequenceDoesNotFit);
  const Tensor counts = batch_sizes ? contiguous(frame, *batch_sizes) : Tensor();
  const Index length = batch_sizes ? counts.sizes[0] : rows / std::max<Index>(batch, 1);
  std::vector<TimeStep> steps;
  Index done = 0;
  for (Index step = 0; step < length; ++step) {
    const Index count = batch_sizes ? counts.as<Index>()[step] : batch;
    require(count > 0 && count <= rows - done && (step ? count <= steps.back().rows : count == batch),
            "the batch sizes do not fit the sequence");
    steps.push_back({done, count});
    done += count;
  }
  require(done == rows, "the batch sizes do not fit the sequence");
  if (reverse) std::reverse(steps.begin(), steps.end());
  return steps;
}

Tensor floats_of_shape(const Frame& frame, const Tensor& tensor, const Dims& shape) {
  require(tensor.dtype == Dtype::kFloat32 &&
              std::equal(shape.numbers, shape.numbers + shape.rank, tensor.sizes, tensor.sizes + tensor.rank),
          kSequenceDoesNotFit);
  return contiguous(frame, tensor);
}

// A copy, for the steps to update. It is [part, batch, width].
Tensor new_state(const Frame& frame, Slot result, Cell cell, const Tensor& given) {
  require(given.dtype == Dtype::kFloat32 && given.rank == 3 && given.sizes[0] == state_parts_of(cell) && given.sizes[2],
          kSequenceDoesNotFit);
  return copy_with(frame, frame.arena_for(result), given, contiguous_strides(given.shape()));
}

float* memory_in(const Tensor& state) { return state.sizes[0] > 1 ? state.as<float>() + state.count() / 2 : nullptr; }

View contiguous_view(float* data, const Dims& shape) {
  View view{reinterpret_cast<char*>(data), Dtype::kFloat32, shape.rank};
  std::copy_n(shape.numbers, shape.rank, view.sizes);
  std::copy_n(contiguous_strides(shape).numbers, shape.rank, view.strides);
  return view;
}

// A linear layer that is applied once for each step. The weight is [feature, depth], and contiguous or a transpose of
// that. `bias` is contiguous.
class RepeatedProduct {
 public:
  RepeatedProduct(const Frame& frame, const Tensor& weight, const Tensor* bias, bool packs)
      : kernels_(*frame.kernels), weight_(weight), bias_(bias) {
    if (!packs) return;
    const Index padded = rounded_up(features_, kFeaturesInPanel);
    panels_ = frame.new_contiguous(kNoSlot, Dtype::kFloat32, {padded, depth_});
    View with_one_tap = contiguous_view(weight.as<float>(), {features_, 1, depth_});
    with_one_tap.strides[0] = weight.strides[0], with_one_tap.strides[2] = weight.strides[1];
    kernels_.panels(with_one_tap, nullptr, panels_);
    padded_bias_ = frame.new_contiguous(kNoSlot, Dtype::kFloat32, {padded});
    std::fill_n(padded_bias_.as<float>(), padded, 0.f);
    if (bias) std::copy_n(bias->as<float>(), features_, padded_bias_.as<float>());
  }

  void write(Index rows, float* x, float* y) const {
    if (panels_.memory) return multiply_by_panels(rows, x, y, false);
    kernels_.linear(contiguous_view(x, {rows, depth_}), weight_, bias_, contiguous_view(y, {rows, features_}));
  }

  // Only with packed weights.
  void add(Index rows, float* x, float* y) const { multiply_by_panels(rows, x, y, true); }

 private:
  void multiply_by_panels(Index rows, float* x, float* y, bool adds) const {
    const View from = contiguous_view(x, {1, 1, rows, depth_}), to = contiguous_view(y, {1, 1, rows, features_});
    kernels_.layer({LayerKind::kFloat32, &from, &panels_, nullptr, &padded_bias_, adds ? &to : nullptr, &to, Window{},
                    depth_, Activation::kNone});
  }

  const Kernels& kernels_;
  const View weight_;
  const View* const bias_;
  const Index features_ = weight_.sizes[0], depth_ = weight_.sizes[1];
  Tensor panels_, padded_bias_;
};

struct Results {
  Slot rows, state, extra;
};

Results three_results(const Line& line) {
  require(line.writes.size() == 3, "this step has three results");
  return {line.writes[0], line.writes[1], line.writes[2]};
}

Cell read_cell(Line& line) { return Cell(line.choice({"tanh", "relu", "gru", "lstm"})); }

}  // namespace

// It gives the output, the final state, and what the gradient needs. That is empty unless it `saves`.
Action read_recurrence(Line& line) {
  const Results results = three_results(line);
  const Slot inputs = line.value(), weights = line.value(), biases = line.optional_value(), initial = line.value();
  const Slot batch_sizes = line.optional_value();
  const Cell cell = read_cell(line);
  const bool reverse = line.flag(), saves = line.flag();
  return [=](Frame& frame) {
    const Tensor state = frame.values[results.state] = new_state(frame, results.state, cell, frame[initial]);
    const Index rows = frame[inputs].sizes[0], batch = state.sizes[1], width = state.sizes[2];
    const Index gates = gates_of(cell) * width, saved_width = saved_parts_of(cell) * width;
    const Tensor given = floats_of_shape(frame, frame[inputs], {rows, gates});
    const Tensor weight = floats_of_shape(frame, frame[weights], {gates, width});
    const Tensor bias = biases == kNoSlot ? Tensor() : floats_of_shape(frame, frame[biases], {gates});
    const std::vector<TimeStep> steps = time_steps(frame, rows, batch, frame.optional(batch_sizes), reverse);
    const Tensor output = frame.values[results.rows] = frame.new_contiguous(results.rows, given.dtype, {rows, width});
    const Tensor saved = frame.values[results.extra] =
        frame.new_contiguous(results.extra, given.dtype, saves ? Dims{rows, saved_width} : Dims{0});
    const Tensor products = frame.new_contiguous(kNoSlot, given.dtype, {batch, gates});
    const bool packs = static_cast<Index>(steps.size()) >= kStepsThatPayForPacking;
    const RepeatedProduct product(frame, weight, bias.memory ? &bias : nullptr, packs);
    for (const auto [first, count] : steps) {
      product.write(count, state.as<float>(), products.as<float>());
      frame.kernels->advance_cells({cell, count, width, given.as<float>() + first * gates, products.as<float>(),
                                    state.as<float>(), memory_in(state), output.as<float>() + first * width,
                                    saves ? saved.as<float>() + first * saved_width : nullptr});
    }
  };
}

// It gives the gradients of the recurrent products, of the initial state, and of a GRU's third given part.
Action read_recurrence_backward(Line& line) {
  const Results results = three_results(line);
  const Slot of_outputs = line.value(), of_final = line.value(), saved_rows = line.value(), weights = line.value();
  const Slot batch_sizes = line.optional_value();
  const Cell cell = read_cell(line);
  const bool reverse = line.flag(), is_gru = cell == Cell::kGru;
  return [=](Frame& frame) {
    const Tensor of_state = frame.values[results.state] = new_state(frame, results.state, cell, frame[of_final]);
    const Index rows = frame[of_outputs].sizes[0], batch = of_state.sizes[1], width = of_state.sizes[2];
    const Index gates = gates_of(cell) * width, saved_width = saved_parts_of(cell) * width;
    const Tensor of_output = floats_of_shape(frame, frame[of_outputs], {rows, width});
    const Tensor saved = floats_of_shape(frame, frame[saved_rows], {rows, saved_width});
    const Tensor weight = floats_of_shape(frame, frame[weights], {gates, width});
    const std::vector<TimeStep> steps = time_steps(frame, rows, batch, frame.optional(batch_sizes), !reverse);
    const Tensor of_products = frame.values[results.rows] =
        frame.new_contiguous(results.rows, saved.dtype, {rows, gates});
    const Tensor of_fresh = frame.values[results.extra] =
        frame.new_contiguous(results.extra, saved.dtype, is_gru ? Dims{rows, width} : Dims{0});
    const RepeatedProduct product(frame, permuted(weight, {1, 0}), nullptr, true);
    for (const auto [first, count] : steps) {
      float* const of_gates = of_products.as<float>() + first * gates;
      frame.kernels->retreat_cells({cell, count, width, of_output.as<float>() + first * width,
                                    saved.as<float>() + first * saved_width, of_state.as<float>(), memory_in(of_state),
                                    of_gates, is_gru ? of_fresh.as<float>() + first * width : nullptr});
      product.add(count, of_gates, of_state.as<float>());
    }
  };
}

// A matrix's rows become the dimensions of another tensor, all but its last.
Action read_unflatten_as(Line& line) {
  const Slot result = line.result(), matrix = line.value(), other = line.value();
  return [=](Frame& frame) {
    Dims shape = frame[other].shape();
    require(frame[matrix].rank == 2 && shape.rank, "only a matrix can be unflattened");
    shape[shape.rank - 1] = frame[matrix].sizes[1];
    frame.values[result] = reshaped(frame, frame[matrix], shape, result);
  };
}

}  // namespace modcache::native
