// Reading the codes, scales and biases of a matrix into vectors.
#pragma once

#include "matmul/product.h"
#include "simd/vector.h"

namespace abele::matmul {
namespace {

constexpr int kCodesPerWord = 4;

// How far ahead a routine that reads the weights in order asks for them.
constexpr int64_t kPrefetchBytes = 2048;

ABELE_INLINE int64_t row_bytes(const Weights& weights) { return weights.columns * weights.bits / 8; }
ABELE_INLINE int64_t parameter_bytes(const Weights& weights) { return weights.half_precision ? 2 : 4; }

// For 4 bits.
ABELE_INLINE const uint16_t* codes_at(const Weights& weights, int64_t row, int64_t column) {
  return reinterpret_cast<const uint16_t*>(weights.codes) + (row * weights.columns + column) / kCodesPerWord;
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
  const int64_t size = parameter_bytes(weights);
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
      if (weights.bits == 4) store(bias + group, load_parameters<V>(weights, weights.bias, first + group));
    }
  }
};

// The same for kLanes rows, with a vector for each group. Rows past the last count as zeros.
template <class V, int kGroups>
struct ColumnParameters {
  static constexpr int kSize = divide_up(kGroups, V::kLanes) * V::kLanes;
  typename V::Floats scale[kSize];
  typename V::Floats bias[kSize];

  ABELE_INLINE void read(const Weights& weights, int64_t row, Range groups) {
    transpose(weights, weights.scale, row, groups, scale);
    if (weights.bits == 4) transpose(weights, weights.bias, row, groups, bias);
  }

 private:
  static void transpose(const Weights& weights, const void* array, int64_t row, Range groups,
                        typename V::Floats* columns) {
    for (int64_t first = groups.begin; first < groups.end; first += V::kLanes) {
      alignas(typename V::Floats) float square[V::kLanes][V::kLanes];
      ABELE_UNROLL
      for (int r = 0; r < V::kLanes; ++r) {
        const int64_t index = (row + r) * weights.groups + first;
        store(square[r],
              row + r < weights.rows ? load_parameters<V>(weights, array, index) : typename V::Floats{});
      }
      for (int group = 0; group < smaller(V::kLanes, groups.end - first); group += 4) {
        typename V::Bits four[4];
        V::load_columns(reinterpret_cast<const char*>(square[0] + group), sizeof square[0], four);
        ABELE_UNROLL
        for (int c = 0; c < 4; ++c) *columns++ = typename V::Floats(four[c]);
      }
    }
  }
};

ABELE_INLINE void prefetch_parameters(const Weights& weights, int64_t row, Range groups) {
  const int64_t size = parameter_bytes(weights);
  const int64_t end = (row * weights.groups + groups.end) * size;
  for (int64_t byte = (row * weights.groups + groups.begin) * size; byte < end; byte += kCacheLine) {
    prefetch(weights.scale, byte);
    if (weights.bits == 4) prefetch(weights.bias, byte);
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
}  // namespace abele::matmul
