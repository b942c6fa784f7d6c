// The parts of a softmax. Scores are kept in base 2, whose exponential is the cheapest.
#pragma once

#include "simd/vector.h"

namespace abele::attention {
namespace {

constexpr float kHidden = -__builtin_inff();

// Where a search for the highest score starts. It is finite, so that a hidden score less it is not NaN.
constexpr float kLowestPeak = -__FLT_MAX__;

constexpr float kLog2E = 1.4426950408889634f;

// 2^x for x up to 0, or NaN. The series for the fraction is good to about one float32 rounding.
template <class V>
ABELE_INLINE typename V::Floats power_of_two(typename V::Floats x) {
  using Floats = typename V::Floats;
  Floats lowest = V::broadcast(-127);  // Its exponent field is zero, and so is the result.
  lowest =
      Floats(V::keep(typename V::Bits(lowest)));  // A known constant is compared and blended in two steps.
  x = larger(lowest, x);
  // The sum leaves the exponent field in the last bits.
  const Floats rounder = V::broadcast(0x1.8p23f + 127), rounded = x + rounder;
  const Floats fraction = x - (rounded - rounder);
  constexpr float kTerms[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1};
  Floats series = V::broadcast(1.5403530e-4f);  // ln(2)^n / n!, from n = 6 down.
  ABELE_UNROLL
  for (const float term : kTerms) series = V::multiply_add(series, fraction, V::broadcast(term));
  return series * Floats(typename V::Bits(rounded) << 23);
}

// cap * tanh(x / cap)
template <class V>
ABELE_INLINE typename V::Floats capped(typename V::Floats x, float cap) {
  const typename V::Floats decay = power_of_two<V>(larger(x, -x) * (-2 * kLog2E / cap));
  const typename V::Floats magnitude = cap * (1 - decay) / (1 + decay);
  return x < 0 ? -magnitude : magnitude;
}

}  // namespace
}  // namespace abele::attention
