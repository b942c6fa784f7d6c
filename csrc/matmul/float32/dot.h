// A few rows of x times the transposed weights: each output is a dot product along a row of codes.
//
// Scale and bias are factored out of each lane's eight codes:
//
//   sum(x * (code * scale + bias)) = scale * sum(x * code) + bias * sum(x)
//
// which leaves a mask, a conversion and a multiply-add for each vector of weights. The two terms mostly
// cancel, so they meet in one accumulator after every chunk rather than at the end of the row.
#pragma once

#include "matmul/float32/routines.h"
#include "matmul/weights.h"

namespace abele::matmul::float32 {
namespace {

template <class V>
class Dot {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;

  static constexpr int kChunk = kCodesPerLane * V::kLanes;
  static constexpr int kPreparedChunk = kChunk + V::kLanes;
  static constexpr int kMaxXRows = 4;

  // Dividing x by the place values alone would flush small inputs to zero. Overflow is the lesser
  // evil, because it shows in the result.
  static constexpr float kHeadroom = 0x1p24f;

 public:
  // Lays each chunk of x out as eight vectors that match `codes_in_place`, and their sum.
  static void prepare(const Product& product, float* prepared) {
    for (int64_t row = 0; row < product.rows; ++row) {
      for (int64_t column = 0; column < product.depth; column += kChunk, prepared += kPreparedChunk) {
        const float* x = product.x + row * product.depth + column;
        if (column + kChunk <= product.depth) {
          prepare_chunk(x, prepared);
        } else {
          float padded[kChunk] = {};
          __builtin_memcpy(padded, x, (product.depth - column) * sizeof(float));
          prepare_chunk(padded, prepared);
        }
      }
    }
  }

  static void run(const Product& product, const float* prepared, Range outputs) {
    for (int64_t row = 0; row < product.rows; row += kMaxXRows) {
      with_constant<kMaxXRows>(smaller(kMaxXRows, product.rows - row), [&](auto x_rows) {
        if (mixes_groups(product.weights, kChunk)) {
          multiply_rows<x_rows.value, true>(product, prepared, row, outputs);
        } else {
          multiply_rows<x_rows.value, false>(product, prepared, row, outputs);
        }
      });
    }
  }

 private:
  static ABELE_INLINE void prepare_chunk(const float* x, float* prepared) {
    Floats sum = {};
    ABELE_UNROLL
    for (int place = 0; place < kCodesPerLane; ++place) {
      Floats values = {};
      ABELE_UNROLL
      for (int lane = 0; lane < V::kLanes; ++lane) values[lane] = x[lane * kCodesPerLane + place];
      store(prepared + place * V::kLanes, values * (kHeadroom / place_value(place)));
      sum += values;
    }
    store(prepared + kChunk, sum * kHeadroom);
  }

  // Some columns of kXRows rows of x, few enough to stay in the first-level cache.
  template <int kXRows, bool kMixed>
  struct Segment {
    static constexpr int kColumns = kXRows == 1 ? 4096 : kXRows == 2 ? 2048 : 1536;
    Range columns;
    Range groups;
    LaneGroups<V, kCodesPerLane, kColumns, kMixed> lane_groups;
    const float* x;
    int64_t x_stride;
    float* y;
    int64_t rows_ahead;  // How far down the weights to prefetch.
  };

  template <int kXRows, bool kMixed>
  static void multiply_rows(const Product& product, const float* prepared, int64_t x_row, Range outputs) {
    // Enough independent sums to hide the latency of a multiply-add, within the registers.
    constexpr int kWeightRows = kXRows == 1 || (kXRows == 2 && V::kRegisters > 16) ? 4 : 2;
    static_assert(kDotAlignment % kWeightRows == 0);
    constexpr int kColumns = Segment<kXRows, kMixed>::kColumns;
    const int64_t x_stride = divide_up(product.depth, kChunk) * kPreparedChunk;

    for (int64_t column = 0; column < product.depth; column += kColumns) {
      const Range columns = {column, smaller(column + kColumns, product.depth)};
      const int64_t tile_bytes = kWeightRows * (columns.end - columns.begin) / 2;
      const Segment<kXRows, kMixed> segment = {columns,
                                               groups_of(product.weights, columns),
                                               {product.weights, columns},
                                               prepared + x_row * x_stride + column / kChunk * kPreparedChunk,
                                               x_stride,
                                               product.y + x_row * product.width,
                                               kWeightRows * divide_up(kPrefetchBytes, tile_bytes)};
      int64_t row = outputs.begin;
      for (; row + kWeightRows <= outputs.end; row += kWeightRows) {
        multiply_tile<kWeightRows>(product.weights, segment, row);
      }
      for (; row < outputs.end; ++row) multiply_tile<1>(product.weights, segment, row);
    }
  }

  template <int kWeightRows, int kXRows, bool kMixed>
  static ABELE_INLINE void multiply_tile(const Weights weights, const Segment<kXRows, kMixed>& segment,
                                         int64_t row) {
    RowParameters<V, Segment<kXRows, kMixed>::kColumns / kMinStreamedGroupSize + 1> parameters[kWeightRows];
    for (int w = 0; w < kWeightRows; ++w) {
      parameters[w].read(weights, row + w, segment.groups);
      prefetch_parameters(weights, row + w + segment.rows_ahead, segment.groups);
    }

    Floats totals[kWeightRows][kXRows] = {};
    const auto add_chunk = [&](int64_t chunk, const Bits* codes) __attribute__((always_inline)) {
      Floats x[kXRows];
      const auto load_x = [&](int vector) {
        ABELE_UNROLL
        for (int m = 0; m < kXRows; ++m) {
          // Volatile, or GCC loads it again for each row of weights and runs out of load ports.
          x[m] = *reinterpret_cast<const volatile Floats*>(segment.x + m * segment.x_stride +
                                                           chunk * kPreparedChunk + vector * V::kLanes);
        }
      };
      Floats sums[kWeightRows][kXRows];
      ABELE_UNROLL
      for (int place = 0; place < kCodesPerLane; ++place) {
        load_x(place);
        ABELE_UNROLL
        for (int w = 0; w < kWeightRows; ++w) {
          const Floats code = codes_in_place<V>(codes[w], place);
          ABELE_UNROLL
          for (int m = 0; m < kXRows; ++m) {
            sums[w][m] = place == 0 ? code * x[m] : V::multiply_add(code, x[m], sums[w][m]);
          }
        }
      }
      load_x(kCodesPerLane);
      ABELE_UNROLL
      for (int w = 0; w < kWeightRows; ++w) {
        const Floats scale = segment.lane_groups.spread(parameters[w].scale, chunk);
        const Floats bias = segment.lane_groups.spread(parameters[w].bias, chunk);
        ABELE_UNROLL
        for (int m = 0; m < kXRows; ++m) {
          totals[w][m] = V::multiply_add(scale, sums[w][m], V::multiply_add(bias, x[m], totals[w][m]));
        }
      }
    };

    const int64_t lanes = (segment.columns.end - segment.columns.begin) / kCodesPerLane;
    const int64_t row_words = weights.columns / kCodesPerWord;
    const uint16_t* words = codes_at(weights, row, segment.columns.begin);
    Bits codes[kWeightRows];
    for (int64_t chunk = 0; chunk < lanes / V::kLanes; ++chunk, words += kChunk / kCodesPerWord) {
      ABELE_UNROLL
      for (int w = 0; w < kWeightRows; ++w) {
        codes[w] = load<Bits>(words + w * row_words);
        prefetch(words + w * row_words, segment.rows_ahead * row_words * 2);
      }
      add_chunk(chunk, codes);
    }
    if (lanes % V::kLanes != 0) {
      ABELE_UNROLL
      for (int w = 0; w < kWeightRows; ++w)
        codes[w] = V::load_first(words + w * row_words, lanes % V::kLanes);
      add_chunk(lanes / V::kLanes, codes);
    }

    ABELE_UNROLL
    for (int m = 0; m < kXRows; ++m) {
      ABELE_UNROLL
      for (int w = 0; w < kWeightRows; ++w) {
        float& y = segment.y[m * weights.rows + row + w];
        y = (segment.columns.begin == 0 ? 0 : y) + sum_lanes<V>(totals[w][m]) / kHeadroom;
      }
    }
  }
};

}  // namespace
}  // namespace abele::matmul::float32
