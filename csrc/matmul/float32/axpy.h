// A few rows of x times the untransposed weights: y is a weighted sum of rows of codes.
//
// Scale and bias move to the side of x:
//
//   sum(x * (code * scale + bias)) = sum((x * scale) * code) + sum(x * bias)
//
// which leaves a mask, a conversion and a multiply-add for each vector of weights. The two terms mostly
// cancel, so they meet after every band of a few rows rather than at the bottom of the matrix.
#pragma once

#include "matmul/float32/routines.h"
#include "matmul/weights.h"

namespace abele::matmul::float32 {
namespace {

template <class V>
class Axpy {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;

  static constexpr int kChunk = kCodesPerLane * V::kLanes;
  static constexpr int kMaxXRows = 4;
  static constexpr int kBandRows = 16;
  static constexpr int kStripColumns = 2048;
  static constexpr int kStripGroups = kStripColumns / kMinStreamedGroupSize + 1;
  static constexpr int kPaddedGroups = RowParameters<V, kStripGroups>::kSize;

 public:
  static void run(const Product& product, Range columns) {
    for (int64_t column = columns.begin; column < columns.end; column += kStripColumns) {
      const Range strip = {column, smaller(column + kStripColumns, columns.end)};
      for (int64_t row = 0; row < product.rows; row += kMaxXRows) {
        with_constant<kMaxXRows>(smaller(kMaxXRows, product.rows - row), [&](auto x_rows) {
          if (mixes_groups(product.weights, kChunk)) {
            multiply_strip<x_rows.value, true>(product, row, strip);
          } else {
            multiply_strip<x_rows.value, false>(product, row, strip);
          }
        });
      }
    }
  }

 private:
  // The scales and biases of some rows of the weights, multiplied by x. The biases are already summed.
  template <int kXRows>
  struct Band {
    int64_t rows;
    alignas(Floats) float scale[kBandRows][kXRows][kPaddedGroups];
    alignas(Floats) float bias[kXRows][kPaddedGroups];

    ABELE_INLINE void read(const Weights weights, const float* x, int64_t first_row, Range groups) {
      rows = smaller(kBandRows, weights.rows - first_row);
      for (int64_t group = 0; group < groups.end - groups.begin; group += V::kLanes) {
        Floats bias_sums[kXRows] = {};
        for (int64_t r = 0; r < rows; ++r) {
          const int64_t index = (first_row + r) * weights.groups + groups.begin + group;
          const Floats row_scale = load_parameters<V>(weights, weights.scale, index);
          const Floats row_bias = load_parameters<V>(weights, weights.bias, index);
          ABELE_UNROLL
          for (int m = 0; m < kXRows; ++m) {
            const Floats factor = V::broadcast(x[m * weights.rows + first_row + r]);
            store(scale[r][m] + group, factor * row_scale);
            bias_sums[m] = V::multiply_add(factor, row_bias, bias_sums[m]);
          }
        }
        ABELE_UNROLL
        for (int m = 0; m < kXRows; ++m) store(bias[m] + group, bias_sums[m]);
      }
      for (int r = 0; r < kBandRows; ++r) prefetch_parameters(weights, first_row + kBandRows + r, groups);
    }
  };

  template <int kXRows, bool kMixed>
  static void multiply_strip(const Product& product, int64_t x_row, Range strip) {
    const Weights& weights = product.weights;
    const Range groups = groups_of(weights, strip);
    const LaneGroups<V, kCodesPerLane, kStripColumns, kMixed> lane_groups(weights, strip);
    const int64_t lanes = (strip.end - strip.begin) / kCodesPerLane;
    const int64_t whole_chunks = lanes / V::kLanes;
    const int64_t row_words = weights.columns / kCodesPerWord;

    Floats totals[kStripColumns / kChunk][kXRows][kCodesPerLane];
    __builtin_memset(totals, 0, divide_up(lanes, V::kLanes) * sizeof totals[0]);
    Band<kXRows> band;
    for (int64_t row = 0; row < weights.rows; row += kBandRows) {
      band.read(weights, product.x + x_row * product.depth, row, groups);
      const uint16_t* words = codes_at(weights, row, strip.begin);
      for (int64_t chunk = 0; chunk < whole_chunks; ++chunk, words += kChunk / kCodesPerWord) {
        add_chunk(band, lane_groups, chunk, totals[chunk], [&](int64_t r) {
          prefetch(words + r * row_words, kBandRows * row_words * 2);
          return load<Bits>(words + r * row_words);
        });
      }
      if (lanes % V::kLanes != 0) {
        add_chunk(band, lane_groups, whole_chunks, totals[whole_chunks],
                  [&](int64_t r) { return V::load_first(words + r * row_words, lanes % V::kLanes); });
      }
    }

    for (int m = 0; m < kXRows; ++m) {
      float* y = product.y + (x_row + m) * product.width + strip.begin;
      for (int64_t lane = 0; lane < lanes; ++lane) {
        for (int place = 0; place < kCodesPerLane; ++place) {
          *y++ = totals[lane / V::kLanes][m][place][lane % V::kLanes];
        }
      }
    }
  }

  template <int kXRows, class Groups, class LoadCodes>
  static ABELE_INLINE void add_chunk(const Band<kXRows>& band, const Groups& lane_groups, int64_t chunk,
                                     Floats (*totals)[kCodesPerLane], const LoadCodes& load_codes) {
    // The sums take half of the registers, so more rows of x need more passes over the codes.
    constexpr int kPlaces = smaller(kCodesPerLane, V::kRegisters / 2 / (kXRows == 3 ? 4 : kXRows));
    ABELE_UNROLL
    for (int first_place = 0; first_place < kCodesPerLane; first_place += kPlaces) {
      Floats sums[kXRows][kPlaces] = {};
      for (int64_t r = 0; r < band.rows; ++r) {
        const Bits codes = load_codes(r);
        ABELE_UNROLL
        for (int m = 0; m < kXRows; ++m) {
          const Floats scale = lane_groups.spread(band.scale[r][m], chunk);
          ABELE_UNROLL
          for (int p = 0; p < kPlaces; ++p) {
            sums[m][p] = V::multiply_add(scale, codes_in_place<V>(codes, first_place + p), sums[m][p]);
          }
        }
      }
      ABELE_UNROLL
      for (int m = 0; m < kXRows; ++m) {
        const Floats bias = lane_groups.spread(band.bias[m], chunk);
        ABELE_UNROLL
        for (int p = 0; p < kPlaces; ++p) {
          const int place = first_place + p;
          totals[m][place] += V::multiply_add(sums[m][p], V::broadcast(1 / place_value(place)), bias);
        }
      }
    }
  }
};

}  // namespace
}  // namespace abele::matmul::float32
