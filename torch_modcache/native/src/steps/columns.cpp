// Sums and moments over neighbouring dimensions that are not the last.
#include <algorithm>

#include "steps/steps.h"

namespace modcache::native {
namespace {

// The dimensions that are summed over.
struct Summed {
  int first, last;

  static Summed read(Line& line) {
    const int first = read_dim(line);
    return {first, static_cast<int>(line.integer(first, kMostDims - 1))};
  }

  Dims left_of(const Tensor& x) const {
    require(last < x.rank && x.dtype == Dtype::kFloat32, "the tensor has no such columns");
    Dims shape(x.sizes, first);
    for (int dim = last + 1; dim < x.rank; ++dim) shape.push_back(x.sizes[dim]);
    return shape;
  }

  // Of a tensor that `left_of` has accepted.
  Tensor as_columns(const Frame& frame, const Tensor& x) const {
    Dims shape{1, 1, 1};
    for (int dim = 0; dim < x.rank; ++dim) shape[dim < first ? 0 : dim <= last ? 1 : 2] *= x.sizes[dim];
    return reshaped(frame, contiguous(frame, x), shape);
  }
};

float* new_floats(Frame& frame, Slot slot, const Dims& shape) {
  return (frame.values[slot] = frame.new_contiguous(slot, Dtype::kFloat32, shape)).as<float>();
}

}  // namespace

// It gives how many numbers each sum has, the sums of x, and with `other` the sums of x * (other - centre).
Action read_sums(Line& line) {
  const Slot given = line.value(), given_other = line.optional_value(), given_centre = line.optional_value();
  const bool has_other = given_other != kNoSlot;
  require(has_other == (given_centre != kNoSlot) && line.writes.size() == 2u + has_other,
          "the sums have other results");
  return [=, results = line.writes, summed = Summed::read(line)](Frame& frame) {
    const Dims shape = summed.left_of(frame[given]);
    const Tensor x = summed.as_columns(frame, frame[given]);
    *new_floats(frame, results[0], {}) = x.sizes[1];
    ColumnsCall call{&x, nullptr, nullptr, new_floats(frame, results[1], shape)};
    if (!has_other && !x.count()) return void(std::fill_n(call.first, frame[results[1]].count(), 0.f));
    if (!has_other) return frame.kernels->column_sums(call);
    require(x.count() && have_same_shape(frame[given_other], frame[given]) &&
                have_same_shape(frame[given_centre], frame[results[1]]),
            "the operands of the sums do not fit each other");
    const Tensor other = contiguous(frame, converted(frame, frame[given_other], Dtype::kFloat32));
    const Tensor centres = contiguous(frame, converted(frame, frame[given_centre], Dtype::kFloat32));
    call.other = other.as<float>(), call.centres = centres.as<float>(),
    call.second = new_floats(frame, results[2], shape);
    frame.kernels->column_sums(call);
  };
}

// It gives how many numbers each mean has, the means, and the variances without Bessel's correction.
Action read_moments(Line& line) {
  const Slot given = line.value();
  const Summed summed = Summed::read(line);
  const Index group = line.integer(1, kMostElements);
  require(line.writes.size() == 3, "the moments are three results");
  return [=, results = line.writes](Frame& frame) {
    const Dims shape = summed.left_of(frame[given]);
    const Tensor x = summed.as_columns(frame, frame[given]);
    require(x.count() && x.sizes[2] % group == 0, "the columns are no whole number of groups");
    *new_floats(frame, results[0], {}) = x.sizes[1] * group;
    frame.kernels->column_moments(
        {&x, nullptr, nullptr, new_floats(frame, results[1], shape), new_floats(frame, results[2], shape)}, group);
  };
}

}  // namespace modcache::native
