// The fewest nested loops that visit the elements of several tensors together.
#pragma once

#include "view.h"

namespace modcache::native {

constexpr int kMostLoopOperands = 16;

// The innermost comes first. There are always two or more.
struct Loops {
  int rank = 0;
  Index sizes[kMostDims + 2];
  Index strides[kMostLoopOperands][kMostDims + 2];  // in elements, for each operand
};

// The dimensions from the innermost to the outermost.
struct Order {
  int dims[kMostDims];
};

// As the tensor has them in memory. Those that it only repeats, or that have one element, keep their usual place.
Order order_of(const View& view);

// The operands are broadcast to the shape. With `keeps_innermost`, the first loop is the first dimension of the order.
Loops loops_over(const Index* shape, int rank, const Order& order, const View* const* operands, int operand_count,
                 bool keeps_innermost = false);

// A position in all loops from the `first` outwards.
class Position {
 public:
  Position(const Loops& loops, int first, Index number) : loops_(loops), first_(first) {
    for (int loop = first; loop < loops.rank; number /= loops.sizes[loop++]) counts_[loop] = number % loops.sizes[loop];
  }

  void advance() {
    for (int loop = first_; loop < loops_.rank && ++counts_[loop] == loops_.sizes[loop]; ++loop) counts_[loop] = 0;
  }

  Index offset(int operand) const {
    Index offset = 0;
    for (int loop = first_; loop < loops_.rank; ++loop) offset += counts_[loop] * loops_.strides[operand][loop];
    return offset;
  }

 private:
  const Loops& loops_;
  int first_;
  Index counts_[kMostDims + 2];
};

}  // namespace modcache::native
