// A few rows of x times transposed 8-bit weights: each output is a dot product along a row of codes, with
// the scale factored out of each group.
#pragma once

#include "matmul/float32/routines.h"
#include "matmul/weights.h"

namespace abele::matmul::float32 {
namespace {

template <class V>
class Int8Dot {
  using Floats = typename V::Floats;

  static constexpr int kWeightRows = kDotAlignment;
  static constexpr int kMaxXRows = 2;

 public:
  static void run(const Product& product, Range outputs) {
    for (int64_t row = outputs.begin; row < outputs.end; row += kWeightRows) {
      for (int64_t x_row = 0; x_row < product.rows; x_row += kMaxXRows) {
        with_constant<kMaxXRows>(smaller(kMaxXRows, product.rows - x_row), [&](auto x_rows) {
          if (row + kWeightRows <= outputs.end)
            return multiply_tile<kWeightRows, x_rows.value>(product, row, x_row);
          for (int64_t last = row; last < outputs.end; ++last)
            multiply_tile<1, x_rows.value>(product, last, x_row);
        });
      }
    }
  }

 private:
  template <int kRows, int kXRows>
  static void multiply_tile(const Product& product, int64_t row, int64_t x_row) {
    const Weights weights = product.weights;
    const auto* codes = reinterpret_cast<const int8_t*>(weights.codes) + row * weights.columns;
    const float* x = product.x + x_row * weights.columns;
    const int64_t ahead = kRows * weights.columns + kPrefetchBytes;

    Floats totals[kRows][kXRows] = {};
    for (int64_t first = 0, column = 0; first < weights.groups; first += V::kLanes) {
      alignas(Floats) float scales[kRows][V::kLanes];
      ABELE_UNROLL
      for (int w = 0; w < kRows; ++w) {
        store(scales[w], load_parameters<V>(weights, weights.scale, (row + w) * weights.groups + first));
      }
      for (int64_t group = 0; group < smaller(V::kLanes, weights.groups - first); ++group) {
        Floats sums[kRows][kXRows] = {};
        for (const int64_t end = column + weights.group_size; column < end; column += V::kLanes) {
          prefetch(codes, ahead + kRows * column);
          ABELE_UNROLL
          for (int w = 0; w < kRows; ++w) {
            const Floats code = V::load_bytes(codes + w * weights.columns + column);
            ABELE_UNROLL
            for (int m = 0; m < kXRows; ++m) {
              sums[w][m] = V::multiply_add(code, load<Floats>(x + m * weights.columns + column), sums[w][m]);
            }
          }
        }
        ABELE_UNROLL
        for (int w = 0; w < kRows; ++w) {
          ABELE_UNROLL
          for (int m = 0; m < kXRows; ++m) {
            totals[w][m] = V::multiply_add(V::broadcast(scales[w][group]), sums[w][m], totals[w][m]);
          }
        }
      }
    }

    ABELE_UNROLL
    for (int i = 0; i < kRows * kXRows; ++i) {
      product.y[(x_row + i / kRows) * weights.rows + row + i % kRows] =
          sum_lanes<V>(totals[i % kRows][i / kRows]);
    }
  }
};

}  // namespace
}  // namespace abele::matmul::float32
