// Decompressing one cache-sized block of the right-hand side of a product.
#pragma once

#include "matmul/float32/routines.h"
#include "matmul/weights.h"

namespace abele::matmul::float32 {
namespace {

// kDepth by kWidth float32 weights, in panels two vectors wide that are each read from top to bottom.
// Columns past the edge of the matrix hold values that mean nothing.
template <class V, bool kTransposed>
class Block {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Bits = typename V::Bits;

 public:
  // Either side spans whole cache lines of codes. Each block fetches x again, so wide ones are cheaper.
  static constexpr int kWidth = kBlockWidth;
  static constexpr int kDepth = kTransposed ? 256 : 128;
  static constexpr int kStoredRows = kTransposed ? kWidth : kDepth;
  static constexpr int kStoredColumns = kTransposed ? kDepth : kWidth;
  static constexpr int kPanelVectors = 2;
  static constexpr int kPanelWidth = kPanelVectors * V::kLanes;
  using PanelRow = Floats[kPanelVectors];

  const PanelRow* panel(int64_t index) const { return panels_[index]; }

  // Fills the block from the given rows (`depth`) and columns of the right-hand side.
  void unpack(const Weights& weights, Range depth, Range columns) {
    const int64_t vectors = divide_up(columns.end - columns.begin, V::kLanes);
    if constexpr (kTransposed) {
      for (int64_t vector = 0; vector < vectors; ++vector) {
        const int64_t row = columns.begin + vector * V::kLanes;
        if (weights.bits == 4) {
          unpack_across_rows<4>(weights, row, depth, vector);
        } else {
          unpack_across_rows<8>(weights, row, depth, vector);
        }
      }
    } else if (mixes_groups(weights, V::kLanes)) {
      unpack_along_rows<true>(weights, depth, columns);
    } else {
      unpack_along_rows<false>(weights, depth, columns);
    }
    for (int64_t vector = vectors; vector % kPanelVectors != 0; ++vector) {
      for (int64_t k = 0; k < depth.end - depth.begin; ++k) at(k, vector) = Floats{};
    }
  }

 private:
  ABELE_INLINE Floats& at(int64_t k, uint64_t vector) {
    return panels_[vector / kPanelVectors][k][vector % kPanelVectors];
  }

  // Lanes are consecutive columns of the stored matrix.
  template <bool kMixed>
  void unpack_along_rows(const Weights weights, Range rows, Range columns) {
    constexpr int kVectorWords = V::kLanes / kCodesPerWord;
    constexpr int kRowsAhead = 4;
    const Range groups = groups_of(weights, columns);
    const LaneGroups<V, 1, kWidth, kMixed> lane_groups(weights, columns);
    const int64_t words = (columns.end - columns.begin) / kCodesPerWord;
    RowParameters<V, kWidth / kCodesPerWord> parameters;

    for (int64_t row = rows.begin; row < rows.end; ++row) {
      parameters.read(weights, row, groups);
      prefetch_parameters(weights, row + kRowsAhead, groups);
      const uint16_t* codes = codes_at(weights, row, columns.begin);
      prefetch(codes, kRowsAhead * row_bytes(weights));

      const auto unpack_vector = [&](int64_t vector, const uint16_t* source) {
        at(row - rows.begin, vector) =
            V::multiply_add(V::load_codes(source), lane_groups.spread(parameters.scale, vector),
                            lane_groups.spread(parameters.bias, vector));
      };
      ABELE_UNROLL
      for (int vector = 0; vector < kWidth / V::kLanes; ++vector) {
        if (vector < words / kVectorWords) unpack_vector(vector, codes + vector * kVectorWords);
      }
      if (const int64_t rest = words % kVectorWords) {
        uint16_t padded[kVectorWords] = {};
        __builtin_memcpy(padded, codes + words - rest, rest * sizeof *codes);
        unpack_vector(words / kVectorWords, padded);
      }
    }
  }

  // Lanes are consecutive rows of the stored matrix. The codes are transposed while still packed,
  // which moves a fraction of the data.
  template <int kBits>
  void unpack_across_rows(const Weights weights, int64_t row, Range columns, int64_t vector) {
    constexpr int kLaneCodes = 32 / kBits;
    const int64_t stride = row_bytes(weights), bytes = (columns.end - columns.begin) * kBits / 8;
    const char* codes = weights.codes + row * stride + columns.begin * kBits / 8;
    Bits lanes[kDepth / kLaneCodes];
    for (int64_t byte = 0; byte < bytes; byte += 16) {
      load_columns<V>(codes + byte, stride, weights.rows - row, bytes - byte, lanes + byte / 4);
    }

    const Range groups = groups_of(weights, columns);
    ColumnParameters<V, kDepth / 4 + 1> parameters;
    parameters.read(weights, row, groups);
    int64_t k = 0;
    for (int64_t group = groups.begin; group < groups.end; ++group) {
      const Floats scale = parameters.scale[group - groups.begin];
      const Floats bias = kBits == 4 ? parameters.bias[group - groups.begin] : Floats{};
      for (const int64_t end = smaller(columns.end, (group + 1) * weights.group_size) - columns.begin;
           k < end; k += 4) {
        const Bits four = lanes[k / kLaneCodes] >> static_cast<int>(k % kLaneCodes * kBits);
        ABELE_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Ints code = kBits == 4 ? Ints((four >> (12 - 4 * i)) & 15) : Ints(four << (24 - 8 * i)) >> 24;
          at(k + i, vector) = V::multiply_add(to_floats<V>(code), scale, bias);
        }
      }
    }
  }

  // The spare row keeps the panels from competing for the same cache sets.
  PanelRow panels_[kWidth / kPanelWidth][kDepth + 1];
};

}  // namespace
}  // namespace abele::matmul::float32
