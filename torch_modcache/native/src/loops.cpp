#include "loops.h"

#include <utility>

namespace modcache::native {

Order order_of(const View& view) {
  Order order;
  int places[kMostDims], count = 0;  // of the dimensions that move the address
  for (int place = 0; place < view.rank; ++place) {
    const int dim = order.dims[place] = view.rank - 1 - place;
    if (view.sizes[dim] > 1 && view.strides[dim]) places[count++] = place;
  }
  const auto dim_at = [&](int n) -> int& { return order.dims[places[n]]; };
  for (int next = 1; next < count; ++next) {
    for (int n = next; n && view.strides[dim_at(n)] < view.strides[dim_at(n - 1)]; --n)
      std::swap(dim_at(n), dim_at(n - 1));
  }
  return order;
}

Loops loops_over(const Index* shape, int rank, const Order& order, const View* const* operands, int operand_count,
                 bool keeps_innermost) {
  Loops loops;
  for (int place = 0; place < rank; ++place) {
    const int dim = order.dims[place], loop = loops.rank;
    if (shape[dim] == 1 && !(keeps_innermost && place == 0)) continue;
    bool continues_the_last = loop > keeps_innermost;
    for (int n = 0; n < operand_count; ++n) {
      const View& operand = *operands[n];
      const int own = dim - (rank - operand.rank);
      Index* const strides = loops.strides[n];
      strides[loop] = own < 0 || operand.sizes[own] == 1 ? 0 : operand.strides[own];
      continues_the_last = continues_the_last && strides[loop] == strides[loop - 1] * loops.sizes[loop - 1];
    }
    continues_the_last ? loops.sizes[loop - 1] *= shape[dim] : loops.sizes[loops.rank++] = shape[dim];
  }
  for (; loops.rank < 2; ++loops.rank) {
    loops.sizes[loops.rank] = 1;
    for (int n = 0; n < operand_count; ++n) loops.strides[n][loops.rank] = 0;
  }
  return loops;
}

}  // namespace modcache::native
