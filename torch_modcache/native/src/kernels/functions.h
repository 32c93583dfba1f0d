// Exponentials and activation functions, on vectors.
#pragma once

#include "isa/vectors.h"
#include "kernels/table.h"

namespace modcache::native {
namespace {

template <std::size_t Count>
INLINE Vector polynomial(Vector x, const float (&highest_first)[Count]) {
  Vector sum = all_of(highest_first[0]);
  UNROLLED for (std::size_t n = 1; n < Count; ++n) sum = sum * x + highest_first[n];
  return sum;
}

// With x = n ln 2 + r, it is 2^n exp(r). It is zero below -88, and infinite above 88.4.
INLINE Vector exp_of(Vector x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves n + 127 in the lowest bits
  x = at_most(at_least(x, all_of(-88.f)), all_of(88.7f));
  const Vector rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
  return polynomial(r, {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) * (Vector)((Words)rounded << 23);
}

// Over the whole range of float32, with the power of two applied in two halves.
INLINE Vector exact_exp_of(Vector x) {
  constexpr float kRounder = 0x1.8p23f;
  x = at_most(at_least(x, all_of(-104.f)), all_of(89.f));
  const Vector rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const Integers power = (Integers)((Words)rounded - (Words)all_of(kRounder)), half = power >> 1;
  return polynomial(r, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) *
         (Vector)((Words)(half + 127) << 23) * (Vector)((Words)(power - half + 127) << 23);
}

// With x = 2^n m and s = (m - 1) / (m + 1), it is n ln 2 + 2 atanh(s).
INLINE Vector log_of(Vector x) {
  const Integers is_tiny = x < 0x1p-126f;
  const Words bits = (Words)(is_tiny ? x * 0x1p24f : x) - 0x3f3504f3;  // so that m is within a factor √2 of one
  const Vector m = (Vector)((bits & 0x7fffff) + 0x3f3504f3), n = to_floats(((Integers)bits >> 23) + (is_tiny & -24));
  const Vector s = (m - 1.f) / (m + 1.f);
  const Vector result = n * 0.693147181f + s * polynomial(s * s, {2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f});
  const Vector of_others = x == 0 ? all_of(-kInfinity) : x < 0 ? all_of(std::numeric_limits<float>::quiet_NaN()) : x;
  return ((x > 0) & (x < kInfinity)) ? result : of_others;
}

// Near zero it is a series, which keeps a tiny x.
INLINE Vector tanh_of(Vector x) {
  const Vector size = size_of(x), far = 1.f - 2.f / (exp_of(size + size) + 1.f);
  const Vector near = size * polynomial(x * x, {62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1.f});
  return (Vector)((Words)(size < 0.25f ? near : far) | ((Words)x & 0x80000000));
}

// The share of the normal distribution that lies below x. The polynomial is a fit of the logarithm of its tail, and is
// off by under 1e-7.
INLINE Vector normal_share_below(Vector x) {
  const Vector size = at_most(size_of(x), all_of(14));
  const Vector fitted = at_most(size, all_of(6));
  const Vector tail =
      exp_of(polynomial(fitted, {-7.77232025e-07f, 1.32682582e-05f, -6.47202514e-05f, -0.000241871713f, 0.00507386557f,
                                 -0.0364993948f, -0.318265811f, -0.797888925f, -0.693147113f}) -
             (size - fitted) * 9.f);
  return x < 0 ? tail : 1.f - tail;
}

template <Activation Kind>
INLINE Vector activated(Vector x) {
  if constexpr (Kind == Activation::kRelu) return at_least(x, Vector{});
  if constexpr (Kind == Activation::kRelu6) return at_most(at_least(x, Vector{}), all_of(6));
  if constexpr (Kind == Activation::kSilu) return x / (1.f + exp_of(-x));
  if constexpr (Kind == Activation::kHardswish) return x * activated<Activation::kRelu6>(x + 3.f) * (1.f / 6);
  if constexpr (Kind == Activation::kGeluByTanh) return x / (1.f + exp_of(x * (x * x * -0.0713548163f - 1.59576912f)));
  if constexpr (Kind == Activation::kGelu) return x * normal_share_below(x);
  if constexpr (Kind == Activation::kRoughGelu) {
    // For lowered precisions. The fit is off by under 2e-4, and reaches 0 and 1 at the ends of its range.
    const Vector near = at_most(at_least(x, all_of(-4)), all_of(4));
    const Vector share =
        near * polynomial(near * near, {2.77488288e-08f, -1.87239778e-06f, 5.38395576e-05f, -0.00087598873f,
                                        0.00910074816f, -0.0653674789f, 0.398517003f}) +
        0.5f;
    return x * at_most(at_least(share, Vector{}), all_of(1));
  }
  return x;
}

// Calls the function with another, which applies the activation.
template <class Function>
INLINE void with_activation(Activation kind, const Function& function) {
  with_constant<static_cast<int>(Activation::kRoughGelu) + 1>(
      static_cast<int>(kind) + 1, [&](auto number) __attribute__((always_inline)) {
        function([](Vector x)
                     __attribute__((always_inline)) { return activated<Activation(decltype(number)::value - 1)>(x); });
      });
}

}  // namespace
}  // namespace modcache::native
