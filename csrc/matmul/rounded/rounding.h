// Rounding runs of activations to int8. Each lane has a run of its own, so nothing crosses lanes.
#pragma once

#include "matmul/rounded/routines.h"
#include "simd/vector.h"

namespace abele::matmul::rounded {
namespace {

// The even and the odd nibbles of each lane, as bytes.
template <class Bits>
ABELE_INLINE Bits nibbles(Bits codes, int odd) {
  return (codes >> 4 * odd) & 0x0F0F0F0F;
}

// kLanes runs of `length` floats that lie `stride` floats apart, as a vector for each position. Only the
// first `runs` are read.
template <class V>
ABELE_INLINE void load_runs(const float* x, int64_t stride, int64_t runs, int64_t length,
                            typename V::Floats* values) {
  typename V::Bits four[4];
  if (runs >= V::kLanes) {
    for (int64_t i = 0; i < length; i += 4) {
      V::load_columns(reinterpret_cast<const char*>(x + i), stride * sizeof(float), four);
      ABELE_UNROLL
      for (int c = 0; c < 4; ++c) values[i + c] = typename V::Floats(four[c]);
    }
    return;
  }
  __builtin_memset(values, 0, length * sizeof *values);
  for (int64_t run = 0; run < runs; ++run) {
    for (int64_t i = 0; i < length; ++i) values[i][run] = x[run * stride + i];
  }
}

// Each run becomes whole multiples of a step, `top` of which make its largest magnitude, or `least`.
template <class V>
class Rounder {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;

 public:
  ABELE_INLINE Rounder(const Floats* values, int64_t length, float top = 127, Floats least = Floats{})
      : values_(values) {
    // Compared as integers, so that NaN wins. The floor of 2^-100 keeps the inverse finite.
    Ints largest = larger(Ints(V::broadcast(0x1p-100f)), Ints(least));
    for (int64_t i = 0; i < length; i += 4) {
      const auto magnitude = [&](int j) { return Ints(values[i + j]) & 0x7FFFFFFF; };
      largest =
          larger(largest, larger(larger(magnitude(0), magnitude(1)), larger(magnitude(2), magnitude(3))));
    }
    step_ = Floats(largest) / top;
    inverse_ = top / Floats(largest);
  }

  // Not finite for a run that is not.
  ABELE_INLINE Floats step() const { return step_; }

  // The index-th four values, as the bytes of each lane.
  ABELE_INLINE typename V::Bits word(int64_t index) const {
    return V::pack_bytes(at(4 * index), at(4 * index + 1), at(4 * index + 2), at(4 * index + 3));
  }

  // The four values that meet `nibbles(codes, index % 2)`, where the codes are the (index / 2)-th eight.
  ABELE_INLINE typename V::Bits word_for_nibbles(int64_t index) const {
    const int64_t first = index / 2 * 8 + 1 - index % 2;
    return V::pack_bytes(at(first + 2), at(first), at(first + 6), at(first + 4));
  }

  // What rounding leaves out of a value.
  ABELE_INLINE Floats remainder(int64_t index) const {
    return V::multiply_add(to_floats<V>(at(index)), -step_, values_[index]);
  }

 private:
  ABELE_INLINE Ints at(int64_t index) const { return V::round(values_[index] * inverse_); }

  const Floats* values_;
  Floats step_, inverse_;
};

}  // namespace
}  // namespace abele::matmul::rounded
