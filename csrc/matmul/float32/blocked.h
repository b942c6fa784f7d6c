// Any number of rows of x times the weights or their transpose. Each block of weights is decompressed
// once, and every row passes through it while it is in the cache. Nothing is factored out, so this is
// also the path that treats infinities and NaN as the definition does.
#pragma once

#include "matmul/float32/unpack.h"
#include "simd/prefetcher.h"

namespace abele::matmul::float32 {
namespace {

template <class V>
class Blocked {
  using Floats = typename V::Floats;

  // A tile of y, this many rows of one panel, takes three quarters of the registers.
  static constexpr int kTileRows = V::kRegisters * 3 / 8;
  static_assert(kRowAlignment % kTileRows == 0);

 public:
  static void run(const Product& product, Range rows, Range columns) {
    if (product.transposed) {
      multiply<Block<V, true>>(product, rows, {0, product.weights.columns}, columns);
    } else {
      multiply<Block<V, false>>(product, rows, columns, {0, product.weights.rows});
    }
  }

 private:
  // Blocks follow one another along the stored rows, and the next band of rows is fetched meanwhile.
  template <class B>
  static __attribute__((noinline)) void multiply(const Product& product, Range rows, Range stored_columns,
                                                 Range stored_rows) {
    const Weights& weights = product.weights;
    const int64_t tiles = divide_up(rows.end - rows.begin, kTileRows);
    const int64_t length = stored_columns.end - stored_columns.begin;
    B block;
    for (int64_t first_row = stored_rows.begin; first_row < stored_rows.end; first_row += B::kStoredRows) {
      const Range band = {first_row, smaller(first_row + B::kStoredRows, stored_rows.end)};
      Prefetcher next_band(weights.codes,
                           band.end * row_bytes(weights) + stored_columns.begin * weights.bits / 8,
                           length * weights.bits / 8, B::kStoredRows, row_bytes(weights));
      next_band.spread_over(divide_up(length, B::kStoredColumns) * tiles * (B::kWidth / B::kPanelWidth));
      for (int64_t first = stored_columns.begin; first < stored_columns.end; first += B::kStoredColumns) {
        const Range run = {first, smaller(first + B::kStoredColumns, stored_columns.end)};
        const Range depth = product.transposed ? run : band, columns = product.transposed ? band : run;
        block.unpack(weights, depth, columns);
        // Tiles of equal height, because a short one would wait for its own sums.
        for (int64_t row = rows.begin, left = tiles, count; left > 0; row += count, --left) {
          count = divide_up(rows.end - row, left);
          with_constant<kTileRows>(count, [&](auto tile_rows) {
            multiply_rows<tile_rows.value>(product, block, row, depth, columns, next_band);
          });
        }
      }
    }
  }

  template <int kRows, class B>
  static __attribute__((noinline)) void multiply_rows(const Product& product, const B& block, int64_t row,
                                                      Range depth, Range columns, Prefetcher& next_band) {
    // Rows of x that lie a power of two apart would evict one another from the cache.
    const int64_t steps = depth.end - depth.begin;
    alignas(Floats) float x[kRows][B::kDepth];
    for (int m = 0; m < kRows; ++m) {
      __builtin_memcpy(x[m], product.x + (row + m) * product.depth + depth.begin, steps * sizeof(float));
    }

    const int64_t x_stride = product.depth * sizeof(float);
    Prefetcher next_x(product.x + depth.begin, (row + kRows) * x_stride, steps * sizeof(float), kTileRows,
                      x_stride);
    next_x.spread_over(divide_up(columns.end - columns.begin, B::kPanelWidth));

    const int64_t y_stride = product.width;
    for (int64_t column = columns.begin; column < columns.end; column += B::kPanelWidth) {
      next_band.fetch();
      next_x.fetch();
      const typename B::PanelRow* panel = block.panel((column - columns.begin) / B::kPanelWidth);
      float* y = product.y + row * y_stride + column;
      for (int m = 0; m < kRows; ++m) prefetch(y + m * y_stride, B::kPanelWidth * sizeof(float) - 1);

      Floats sums[kRows][B::kPanelVectors] = {};
#pragma GCC unroll 4
      for (int64_t k = 0; k < steps; ++k) {
        ABELE_UNROLL
        for (int m = 0; m < kRows; ++m) {
          ABELE_UNROLL
          for (int v = 0; v < B::kPanelVectors; ++v) {
            sums[m][v] = V::multiply_add(V::broadcast(x[m][k]), panel[k][v], sums[m][v]);
          }
        }
      }

      ABELE_UNROLL
      for (int m = 0; m < kRows; ++m) {
        ABELE_UNROLL
        for (int v = 0; v < B::kPanelVectors; ++v) {
          const int64_t count = columns.end - column - v * V::kLanes;
          if (count > 0) write_first<V>(y + m * y_stride + v * V::kLanes, sums[m][v], count, depth.begin > 0);
        }
      }
    }
  }
};

}  // namespace
}  // namespace abele::matmul::float32
