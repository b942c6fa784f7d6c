// Reading the codes, scales and biases of a 4-bit matrix into vectors.
#pragma once

#include "int4_matmul/product.h"
#include "simd/vector.h"

namespace abele::int4 {
namespace {

constexpr int kCodesPerWord = 4;

ABELE_INLINE const uint16_t* codes_at(const Weights& weights, int64_t row, int64_t column) {
  return weights.codes + (row * weights.columns + column) / kCodesPerWord;
}

// The code in column `place` of each lane's eight, times `place_value(place)`. Leaving a nibble where it
// lies saves a shift; only the top one has to move, out of the sign bit.
template <class V>
ABELE_INLINE typename V::Floats codes_in_place(typename V::Bits lanes, int place) {
  const int nibble = place ^ 3;
  return to_floats<V>(nibble == 7 ? lanes >> 28 : lanes & (15u << 4 * nibble));
}

constexpr float place_value(int place) {
  const int nibble = place ^ 3;
  return nibble == 7 ? 1.0f : static_cast<float>(1 << 4 * nibble);
}

// The groups that some columns of a row fall in.
ABELE_INLINE Range groups_of(const Weights& weights, Range columns) {
  return {columns.begin / weights.group_size, divide_up(columns.end, weights.group_size)};
}

template <class V>
__attribute__((noinline)) typename V::Floats load_last_parameters(const Weights& weights, const void* array,
                                                                  int64_t index) {
  const int64_t size = weights.half_precision ? 2 : 4;
  uint16_t padded[2 * V::kLanes] = {};
  __builtin_memcpy(padded, static_cast<const char*>(array) + index * size,
                   (weights.rows * weights.groups - index) * size);
  return weights.half_precision ? V::load_halves(padded) : load<typename V::Floats>(padded);
}

// A vector of scales or biases from `index` on. It runs into the next row, but not past the array.
template <class V>
ABELE_INLINE typename V::Floats load_parameters(const Weights& weights, const void* array, int64_t index) {
  if (index + V::kLanes > weights.rows * weights.groups)
    return load_last_parameters<V>(weights, array, index);
  return weights.half_precision ? V::load_halves(static_cast<const uint16_t*>(array) + index)
                                : load<typename V::Floats>(static_cast<const float*>(array) + index);
}

// The scales and biases of up to kGroups groups of one row, as float32.
template <class V, int kGroups>
struct RowParameters {
  // Whole vectors are written, and `pick` may read a vector from the last group on.
  static constexpr int kSize = (divide_up(kGroups, V::kLanes) + 1) * V::kLanes;
  alignas(typename V::Floats) float scale[kSize];
  alignas(typename V::Floats) float bias[kSize];

  ABELE_INLINE void read(const Weights& weights, int64_t row, Range groups) {
    const int64_t first = row * weights.groups + groups.begin;
    for (int64_t group = 0; group < groups.end - groups.begin; group += V::kLanes) {
      store(scale + group, load_parameters<V>(weights, weights.scale, first + group));
      store(bias + group, load_parameters<V>(weights, weights.bias, first + group));
    }
  }
};

ABELE_INLINE void prefetch_parameters(const Weights& weights, int64_t row, Range groups) {
  const int64_t size = weights.half_precision ? 2 : 4;
  const int64_t end = (row * weights.groups + groups.end) * size;
  for (int64_t byte = (row * weights.groups + groups.begin) * size; byte < end; byte += kCacheLine) {
    prefetch(weights.scale, byte);
    prefetch(weights.bias, byte);
  }
}

// Which group each lane belongs to, where up to kColumns columns of a row are cut into vectors of
// kLaneWidth columns a lane. It is the same for every row. kMixed may be false if `mixes_groups` is.
template <class V, int kLaneWidth, int kColumns, bool kMixed>
class LaneGroups {
 public:
  LaneGroups(const Weights& weights, Range columns) {
    int32_t group = 0;
    int64_t group_end = (columns.begin / weights.group_size + 1) * weights.group_size;
    // Lanes past the last column stay in the last group.
    const auto group_at = [&](int64_t column) {
      if (column >= group_end && column < columns.end) ++group, group_end += weights.group_size;
      return group;
    };
    for (int64_t vector = 0, column = columns.begin; column < columns.end; ++vector, column += kVectorWidth) {
      first_[vector] = group_at(column);
      for (int lane = 0; kMixed && lane < V::kLanes; ++lane) {
        offset_[vector][lane] = group_at(column + lane * kLaneWidth) - first_[vector];
      }
    }
  }

  // Each lane's entry of `values`, which holds one for each of `groups_of(weights, columns)`.
  ABELE_INLINE typename V::Floats spread(const float* values, int64_t vector) const {
    if constexpr (kMixed) return V::pick(values + first_[vector], load<typename V::Ints>(offset_[vector]));
    return V::broadcast(values[first_[vector]]);
  }

 private:
  static constexpr int kVectorWidth = kLaneWidth * V::kLanes;
  int32_t first_[kColumns / kVectorWidth];
  alignas(typename V::Ints) int32_t offset_[kMixed ? kColumns / kVectorWidth : 1][V::kLanes];
};

// Whether some run of `width` columns, starting at a multiple of `width`, spans two groups.
ABELE_INLINE bool mixes_groups(const Weights& weights, int width) { return weights.group_size % width != 0; }

}  // namespace
}  // namespace abele::int4
