// The instructions of a fused step. Each makes one value, of which the interpreter holds a tile at a time.
//
// A value is float32 or int64. Truth values are the floats 0 and 1, and narrower floats are rounded where torch would.
#pragma once

#include "loops.h"

namespace modcache::native {

constexpr int kMostInstructions = 96, kMostFusedInputs = kMostLoopOperands, kMostFusedOutputs = 8;

// X(operation, its name in a program, the kinds of its operands, the kind of its result). f is a float, i an integer.
#define MODCACHE_COMPUTING_OPERATIONS(X)            \
  X(kAdd, "add", "ff", 'f')                         \
  X(kSubtract, "sub", "ff", 'f')                    \
  X(kMultiply, "mul", "ff", 'f')                    \
  X(kDivide, "div", "ff", 'f')                      \
  X(kMultiplyAdd, "mul_add", "fff", 'f')            \
  X(kMinimum, "min", "ff", 'f')                     \
  X(kMaximum, "max", "ff", 'f')                     \
  X(kLess, "lt", "ff", 'f')                         \
  X(kLessOrEqual, "le", "ff", 'f')                  \
  X(kEqual, "eq", "ff", 'f')                        \
  X(kUnequal, "ne", "ff", 'f')                      \
  X(kWhere, "where", "fff", 'f')                    \
  X(kNegate, "neg", "f", 'f')                       \
  X(kAbsolute, "abs", "f", 'f')                     \
  X(kRoot, "sqrt", "f", 'f')                        \
  X(kExp, "exp", "f", 'f')                          \
  X(kLog, "log", "f", 'f')                          \
  X(kTanh, "tanh", "f", 'f')                        \
  X(kSigmoid, "sigmoid", "f", 'f')                  \
  X(kSilu, "silu", "f", 'f')                        \
  X(kGelu, "gelu", "f", 'f')                        \
  X(kGeluByTanh, "gelu_by_tanh", "f", 'f')          \
  X(kGeluSlope, "gelu_slope", "f", 'f')             \
  X(kToBfloat16, "to_bfloat16", "f", 'f')           \
  X(kToFloat16, "to_float16", "f", 'f')             \
  X(kToFloat, "to_float", "i", 'f')                 \
  X(kTruthToInteger, "truth_to_integer", "f", 'i')  \
  X(kIntegerAdd, "integer_add", "ii", 'i')          \
  X(kIntegerSubtract, "integer_sub", "ii", 'i')     \
  X(kIntegerMultiply, "integer_mul", "ii", 'i')     \
  X(kIntegerMinimum, "integer_min", "ii", 'i')      \
  X(kIntegerMaximum, "integer_max", "ii", 'i')      \
  X(kIntegerAnd, "integer_and", "ii", 'i')          \
  X(kIntegerOr, "integer_or", "ii", 'i')            \
  X(kIntegerXor, "integer_xor", "ii", 'i')          \
  X(kIntegerLess, "integer_lt", "ii", 'f')          \
  X(kIntegerLessOrEqual, "integer_le", "ii", 'f')   \
  X(kIntegerEqual, "integer_eq", "ii", 'f')         \
  X(kIntegerUnequal, "integer_ne", "ii", 'f')       \
  X(kIntegerWhere, "integer_where", "fii", 'i')     \
  X(kRowSum, "row_sum", "f", 'f')                   \
  X(kRowMean, "row_mean", "f", 'f')                 \
  X(kRowMeanOfSquares, "row_mean_square", "f", 'f') \
  X(kRowCentre, "row_centre", "f", 'f')             \
  X(kRowMaximum, "row_max", "f", 'f')

enum class Operation : std::uint8_t {
  kLoad,
  kStore,
  kStoreOnePerRow,
  kConstant,
  kIntegerConstant,
#define MODCACHE_ENUMERATOR(operation, name, operands, result) operation,
  MODCACHE_COMPUTING_OPERATIONS(MODCACHE_ENUMERATOR)
#undef MODCACHE_ENUMERATOR
};

// It reduces along the last dimension. kRowCentre is a mean that is exact for a row of equal numbers.
constexpr bool is_reduction(Operation operation) { return operation >= Operation::kRowSum; }

struct Instruction {
  Operation operation;
  std::uint8_t operands[3] = {};  // earlier instructions
  std::uint8_t tensor = 0;        // which input is loaded, or which output is stored
  std::uint8_t place = 0;         // the register that holds its tile
  std::int8_t output = -1;        // one of float32 that gets its value, so that it can be computed there
  float number = 0;
  Index integer = 0;
};

struct FusedCall {
  const Instruction* code;
  int length, registers;
  bool has_reductions;  // then the innermost loop is the last dimension
  const Loops& loops;   // with the strides of the inputs. The outputs are dense, in the order of the loops.
  const View* const* inputs;
  const View* const* outputs;
};

}  // namespace modcache::native
