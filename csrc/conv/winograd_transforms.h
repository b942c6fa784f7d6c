// The changes of basis of Winograd's F(2, 3), along one axis or two, for vectors of positions.
#pragma once

#include "conv/routines.h"
#include "simd/vector.h"

namespace abele::conv {
namespace {

template <class V>
class WinogradTransforms {
  using Floats = typename V::Floats;

 public:
  static void of_data(const Transform& transform) {
    (transform.is_tall ? of_data_in<4> : of_data_in<1>)(transform);
  }

  static bool of_sums(const Transform& transform) {
    return (transform.is_tall ? of_sums_in<4> : of_sums_in<1>)(transform);
  }

  static bool of_weights(const Transform& transform) {
    return (transform.is_tall ? of_weights_in<3> : of_weights_in<1>)(transform);
  }

 private:
  static ABELE_INLINE void spread_taps(Floats* x, int step) {
    const Floats ends = 0.5f * (x[0] + x[2 * step]), middle = 0.5f * x[step];
    x[3 * step] = x[2 * step], x[step] = ends + middle, x[2 * step] = ends - middle;
  }

  template <int kHeight>
  static bool of_weights_in(const Transform transform) {
    constexpr int kTaps = 3 * kHeight, kPoints = kHeight > 1 ? 16 : 4;
    typename V::Ints zeros = {};
    for (int64_t position = 0; position < transform.vectors * V::kLanes; position += V::kLanes) {
      Floats x[kPoints];
      ABELE_UNROLL
      for (int row = 0; row < kHeight; ++row) {
        typename V::Bits taps[4];
        V::load_columns(reinterpret_cast<const char*>(transform.source + position * kTaps + 3 * row),
                        kTaps * sizeof(float), taps);
        ABELE_UNROLL
        for (int tap = 0; tap < 3; ++tap) zeros |= (x[4 * row + tap] = Floats(taps[tap])) == 0;
        spread_taps(x + 4 * row, 1);
      }
      if constexpr (kHeight > 1) {
        ABELE_UNROLL
        for (int column = 0; column < 4; ++column) spread_taps(x + column, 4);
      }
      ABELE_UNROLL
      for (int i = 0; i < kPoints; ++i) store(transform.target + i * transform.target_pitch + position, x[i]);
    }
    return largest_lane<V>(-zeros) == 0;
  }

  static ABELE_INLINE void spread(Floats* x, int step) {
    const Floats a = x[0], b = x[step], c = x[2 * step], d = x[3 * step];
    x[0] = a - c, x[step] = b + c, x[2 * step] = c - b, x[3 * step] = b - d;
  }

  static ABELE_INLINE void gather(Floats* x, int step) {
    const Floats a = x[0], b = x[step], c = x[2 * step], d = x[3 * step];
    x[0] = a + b + c, x[step] = b - c - d;
  }

  template <int kHeight>
  static ABELE_INLINE void read(const Transform& transform, int64_t position, Floats* x) {
    ABELE_UNROLL
    for (int i = 0; i < 4 * kHeight; ++i)
      x[i] = load<Floats>(transform.source + transform.offsets[i] + position);
  }

  template <int kHeight>
  static void of_data_in(const Transform transform) {
    for (int64_t position = 0; position < transform.vectors * V::kLanes; position += V::kLanes) {
      Floats x[4 * kHeight];
      read<kHeight>(transform, position, x);
      ABELE_UNROLL
      for (int row = 0; row < kHeight; ++row) spread(x + 4 * row, 1);
      if constexpr (kHeight > 1) {
        ABELE_UNROLL
        for (int column = 0; column < 4; ++column) spread(x + column, 4);
      }
      ABELE_UNROLL
      for (int i = 0; i < 4 * kHeight; ++i)
        store(transform.target + i * transform.target_pitch + position, x[i]);
    }
  }

  template <int kHeight>
  static bool of_sums_in(const Transform transform) {
    Floats zeros = {};
    for (int64_t position = 0; position < transform.vectors * V::kLanes; position += V::kLanes) {
      Floats x[4 * kHeight];
      read<kHeight>(transform, position, x);
      ABELE_UNROLL
      for (int row = 0; row < kHeight; ++row) gather(x + 4 * row, 1);
      if constexpr (kHeight > 1) gather(x, 4), gather(x + 1, 4);
      ABELE_UNROLL
      for (int i = 0; i < (kHeight > 1 ? 4 : 2); ++i) {
        const Floats result = x[i / 2 * 4 + i % 2];
        store(transform.target + i * transform.target_pitch + position, result);
        zeros += result * 0;
      }
    }
    return sum_lanes<V>(zeros) == 0;
  }
};

}  // namespace
}  // namespace abele::conv
