// A chain of elementwise operators and row reductions, as one step.
#include <algorithm>

#include "prefetch.h"
#include "steps/steps.h"

namespace modcache::native {
namespace {

struct Signature {
  Operation operation;
  std::string_view name, operands;
  char result;
};

#define MODCACHE_SIGNATURE(operation, name, operands, result) {Operation::operation, name, operands, result},
constexpr Signature kSignatures[] = {MODCACHE_COMPUTING_OPERATIONS(MODCACHE_SIGNATURE)};
#undef MODCACHE_SIGNATURE

char kind_of(Dtype dtype) {
  require(is_float(dtype) || is_integer(dtype) || dtype == Dtype::kBool, "a fused step cannot take this dtype");
  return is_integer(dtype) ? 'i' : 'f';
}

class Fused {
 public:
  explicit Fused(Line& line) : results_(line.writes) {
    do read_instruction(line);
    while (line.skip(";"));
    require(outputs_.size() == results_.size() && !outputs_.empty(), "a fused step must store each of its results");
    place_in_registers();
  }

  void operator()(Frame& frame) const {
    prefetch(inputs_), prefetch(demands_), prefetch(outputs_), prefetch(results_), prefetch(code_);
    const View* inputs[kMostFusedInputs];
    for (std::size_t n = 0; n < inputs_.size(); ++n) {
      inputs[n] = &frame[inputs_[n].slot];
      require(inputs[n]->dtype == inputs_[n].dtype, "an operand has another dtype than was planned");
    }
    const Dims shape = broadcast_shape(inputs);
    require_planned_shapes(shape, inputs);
    const Order order = order_for(shape, inputs);
    const View* outputs[kMostFusedOutputs];
    for (std::size_t n = 0; n < outputs_.size(); ++n) {
      Dims own = shape;
      if (outputs_[n].has_one_per_row) own[shape.rank - 1] = 1;
      const Slot slot = results_[n];
      outputs[n] = &(frame.values[slot] = new_tensor(frame.arena_for(slot), outputs_[n].dtype, own,  //
                                                     dense_strides(own, order)));
    }
    if (!outputs[0]->count()) return;
    const Loops loops = loops_over(shape.numbers, shape.rank, order, inputs, inputs_.size(), has_reductions_);
    if (sizes_.empty()) return run(frame, code_, loops, inputs, outputs);
    std::vector<Instruction> code = code_;
    for (const auto& [position, size] : sizes_) code[position].integer = size.value(frame.symbols.data());
    run(frame, code, loops, inputs, outputs);
  }

 private:
  struct Input {
    Slot slot;
    Dtype dtype;
  };
  struct Output {
    Dtype dtype;
    bool has_one_per_row;
  };
  struct Value {
    char kind = 0;
    int operand_count = 0;
    unsigned inputs = 0;      // a bit for each that it depends on
    unsigned row_inputs = 0;  // and for those on which it depends other than through a reduction
  };

  // On the shape of a value that is stored or reduced.
  struct Demand {
    Value value;
    bool has_one_per_row;
  };

  void read_instruction(Line& line) {
    require(code_.size() < kMostInstructions, "a fused step is too long");
    Instruction next{Operation::kLoad};
    Value value;
    const auto read_operand = [&](char kind) {
      const int operand = next.operands[value.operand_count++] = line.integer(0, Index(code_.size()) - 1);
      require(values_[operand].kind == kind, "an instruction's operand is of another kind");
      value.inputs |= values_[operand].inputs, value.row_inputs |= values_[operand].row_inputs;
    };
    const std::string_view name = line.word();
    if (name == "load") {
      require(inputs_.size() < kMostFusedInputs, "a fused step has too many inputs");
      next.tensor = inputs_.size();
      inputs_.push_back({line.value(), line.dtype()});
      value = {kind_of(inputs_.back().dtype), 0, 1u << next.tensor, 1u << next.tensor};
    } else if (name == "store" || name == "store_per_row") {
      require(outputs_.size() < kMostFusedOutputs, "a fused step has too many results");
      next.operation = name == "store" ? Operation::kStore : Operation::kStoreOnePerRow, next.tensor = outputs_.size();
      const Output& output = outputs_.emplace_back(Output{line.dtype(), name != "store"});
      read_operand(kind_of(output.dtype));
      has_reductions_ |= output.has_one_per_row;
      demands_.push_back({values_[next.operands[0]], output.has_one_per_row});
      if (output.dtype == Dtype::kFloat32 && !output.has_one_per_row) code_[next.operands[0]].output = next.tensor;
    } else if (name == "float") {
      next.operation = Operation::kConstant, next.number = line.real(), value.kind = 'f';
    } else if (name == "integer") {
      next.operation = Operation::kIntegerConstant, value.kind = 'i';
      const Size size = line.size();
      next.integer = size.number;
      if (size.kind != Size::Kind::kConstant) sizes_.emplace_back(code_.size(), size);
    } else {
      const auto has_the_name = [&](const Signature& signature) { return signature.name == name; };
      const Signature* const signature = std::find_if(std::begin(kSignatures), std::end(kSignatures), has_the_name);
      require(signature != std::end(kSignatures), "an instruction is unknown");
      next.operation = signature->operation, value.kind = signature->result;
      for (const char kind : signature->operands) read_operand(kind);
      if (is_reduction(next.operation)) {
        has_reductions_ = true, value.row_inputs = 0;
        demands_.push_back({values_[next.operands[0]], false});
      }
    }
    code_.push_back(next), values_.push_back(value);
  }

  // No instruction shares a register with its own operands.
  void place_in_registers() {
    std::vector<std::size_t> last_use(code_.size()), taken_until;
    for (std::size_t n = 0; n < code_.size(); ++n) {
      last_use[n] = n;
      for (int k = 0; k < values_[n].operand_count; ++k) last_use[code_[n].operands[k]] = n;
    }
    for (std::size_t n = 0; n < code_.size(); ++n) {
      auto free = std::find_if(taken_until.begin(), taken_until.end(), [&](std::size_t until) { return until < n; });
      if (free == taken_until.end()) free = taken_until.insert(free, 0);
      *free = last_use[n], code_[n].place = free - taken_until.begin();
    }
    registers_ = taken_until.size();
  }

  Dims broadcast_shape(const View* const* inputs) const {
    Dims shape;
    for (std::size_t n = 0; n < inputs_.size(); ++n) shape.rank = std::max(shape.rank, inputs[n]->rank);
    std::fill_n(shape.numbers, shape.rank, 1);
    for (std::size_t n = 0; n < inputs_.size(); ++n) {
      for (int own = 0, dim = shape.rank - inputs[n]->rank; dim < shape.rank; ++own, ++dim) {
        const Index size = inputs[n]->sizes[own];
        require(size == 1 || shape[dim] == 1 || size == shape[dim], "the operands' shapes do not broadcast");
        if (size != 1) shape[dim] = size;
      }
    }
    require_valid_shape(shape.numbers, shape.rank);
    require(!has_reductions_ || (shape.rank && shape[shape.rank - 1]), "there is no row to reduce");
    return shape;
  }

  // The step was planned for values that all have one shape, or one element for each row of it.
  void require_planned_shapes(const Dims& shape, const View* const* inputs) const {
    unsigned filling[kMostDims] = {};  // for each dimension, a bit for each input that has all of it
    for (std::size_t n = 0; n < inputs_.size(); ++n) {
      for (int own = 0, dim = shape.rank - inputs[n]->rank; dim < shape.rank; ++own, ++dim)
        filling[dim] |= (inputs[n]->sizes[own] == shape[dim]) << n;
    }
    for (const auto& [value, is_per_row] : demands_) {
      for (int dim = 0; dim < shape.rank; ++dim) {
        const bool is_last = dim == shape.rank - 1;
        const bool is_filled = filling[dim] & (is_last ? value.row_inputs : value.inputs);
        require(shape[dim] == 1 || is_filled != (is_last && is_per_row), "a value has another shape than was planned");
      }
    }
  }

  // That of the input with the most elements in memory, which is then read in the quickest way.
  Order order_for(const Dims& shape, const View* const* inputs) const {
    View leader;
    leader.rank = shape.rank;
    Index most = 0;
    for (std::size_t n = 0; n < inputs_.size(); ++n) {
      const View& input = *inputs[n];
      Index count = 1;
      for (int dim = 0; dim < input.rank; ++dim) count *= input.strides[dim] ? input.sizes[dim] : 1;
      if (input.rank == shape.rank && count > most) leader = input, most = count;
    }
    Order order = order_of(leader);
    if (has_reductions_) {
      int* const last = std::find(order.dims, order.dims + shape.rank, shape.rank - 1);
      std::rotate(order.dims, last, last + 1);
    }
    return order;
  }

  void run(const Frame& frame, const std::vector<Instruction>& code, const Loops& loops, const View* const* inputs,
           const View* const* outputs) const {
    frame.kernels->fused({code.data(), static_cast<int>(code.size()), registers_, has_reductions_, loops, inputs,  //
                          outputs});
  }

  std::vector<Slot> results_;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  std::vector<Instruction> code_;
  std::vector<Value> values_;
  std::vector<Demand> demands_;
  std::vector<std::pair<std::size_t, Size>> sizes_;  // the constants that depend on the call
  int registers_ = 0;
  bool has_reductions_ = false;
};

}  // namespace

Action read_fused(Line& line) { return Fused(line); }

}  // namespace modcache::native
