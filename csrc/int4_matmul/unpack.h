// Decompressing one cache-sized block of the right-hand side of a product.
#pragma once

#include "int4_matmul/weights.h"

namespace abele::int4 {
namespace {

// kDepth by kWidth float32 weights, in panels two vectors wide that are each read from top to bottom.
// Columns past the edge of the matrix hold values that mean nothing.
template <class V, bool kTransposed>
class Block {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;

 public:
  // The longer side lies along the stored rows, so that whole cache lines of codes are used.
  static constexpr int kWidth = kTransposed ? kTransposedBlockWidth : kUntransposedBlockWidth;
  static constexpr int kDepth = 16384 / kWidth;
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
        unpack_across_rows(weights, {row, smaller(row + V::kLanes, columns.end)}, depth, vector);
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
    constexpr int kRowsAhead = 16;
    const Range groups = groups_of(weights, columns);
    const LaneGroups<V, 1, kWidth, kMixed> lane_groups(weights, columns);
    const int64_t words = (columns.end - columns.begin) / kCodesPerWord;
    const int64_t row_bytes = weights.columns / 2;
    RowParameters<V, kWidth / kCodesPerWord> parameters;

    for (int64_t row = rows.begin; row < rows.end; ++row) {
      parameters.read(weights, row, groups);
      prefetch_parameters(weights, row + kRowsAhead, groups);
      const uint16_t* codes = codes_at(weights, row, columns.begin);
      prefetch(codes, kRowsAhead * row_bytes);
      prefetch(codes, kRowsAhead * row_bytes + words * 2 - 1);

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
  // which moves an eighth of the data.
  void unpack_across_rows(const Weights weights, Range rows, Range columns, int64_t vector) {
    constexpr int kWords = kDepth / kCodesPerWord;
    const Range groups = groups_of(weights, columns);
    const int64_t words = (columns.end - columns.begin) / kCodesPerWord;
    alignas(Bits) uint32_t word_pairs[kWords / 2][V::kLanes];
    alignas(Floats) float scales[kWords][V::kLanes];
    alignas(Floats) float biases[kWords][V::kLanes];

    for (int lane = 0; lane < V::kLanes; ++lane) {
      const int64_t row = smaller(rows.begin + lane, rows.end - 1);
      const uint16_t* codes = codes_at(weights, row, columns.begin);
      for (int line = 0; line < kWords * 2 / kCacheLine; ++line)
        prefetch(codes, kWords * 2 + line * kCacheLine);
      ABELE_UNROLL
      for (int64_t pair = 0; pair < words / 2; ++pair)
        word_pairs[pair][lane] = load<uint32_t>(codes + 2 * pair);
      if (words % 2 != 0) word_pairs[words / 2][lane] = codes[words - 1];

      RowParameters<V, kWords> parameters;
      parameters.read(weights, row, groups);
      for (int64_t group = 0; group < groups.end - groups.begin; ++group) {
        scales[group][lane] = parameters.scale[group];
        biases[group][lane] = parameters.bias[group];
      }
    }

    int64_t word = 0;
    for (int64_t group = groups.begin; group < groups.end; ++group) {
      const Floats scale = load<Floats>(scales[group - groups.begin]);
      const Floats bias = load<Floats>(biases[group - groups.begin]);
      const int64_t end = smaller(words, ((group + 1) * weights.group_size - columns.begin) / kCodesPerWord);
      for (; word < end; ++word) {
        const Bits codes = load<Bits>(word_pairs[word >> 1]) >> 16 * static_cast<int>(word & 1);
        ABELE_UNROLL
        for (int i = 0; i < kCodesPerWord; ++i) {
          const Floats code = to_floats<V>((codes >> (12 - 4 * i)) & 15);
          at(word * kCodesPerWord + i, vector) = V::multiply_add(code, scale, bias);
        }
      }
    }
  }

  // The spare row keeps the panels from competing for the same cache sets.
  PanelRow panels_[kWidth / kPanelWidth][kDepth + 1];
};

}  // namespace
}  // namespace abele::int4
