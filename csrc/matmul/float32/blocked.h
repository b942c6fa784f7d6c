// Any number of rows of x times the weights or their transpose. Each block of weights is decompressed
// once, and every row passes through it while it is in the cache. Nothing is factored out, so this is
// also the path that treats infinities and NaN as the definition does.
#pragma once

#include "matmul/float32/unpack.h"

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
      multiply<Block<V, true>>(product, rows, columns);
    } else {
      multiply<Block<V, false>>(product, rows, columns);
    }
  }

 private:
  template <class B>
  static __attribute__((noinline)) void multiply(const Product& product, Range rows, Range columns) {
    B block;
    for (int64_t column = columns.begin; column < columns.end; column += B::kWidth) {
      const Range block_columns = {column, smaller(column + B::kWidth, columns.end)};
      for (int64_t k = 0; k < product.depth; k += B::kDepth) {
        const Range depth = {k, smaller(k + B::kDepth, product.depth)};
        block.unpack(product.weights, depth, block_columns);
        for (int64_t row = rows.begin, count; row < rows.end; row += count) {
          count = smaller(kTileRows, rows.end - row);
          with_constant<kTileRows>(count, [&](auto tile_rows) {
            multiply_rows<tile_rows.value>(product, block, row, depth, block_columns);
          });
        }
      }
    }
  }

  template <int kRows, class B>
  static __attribute__((noinline)) void multiply_rows(const Product& product, const B& block, int64_t row,
                                                      Range depth, Range columns) {
    // Rows of x that lie a power of two apart would evict one another from the cache.
    const int64_t steps = depth.end - depth.begin;
    alignas(Floats) float x[kRows][B::kDepth];
    for (int m = 0; m < kRows; ++m) {
      __builtin_memcpy(x[m], product.x + (row + m) * product.depth + depth.begin, steps * sizeof(float));
    }

    const int64_t y_stride = product.width;
    for (int64_t column = columns.begin; column < columns.end; column += B::kPanelWidth) {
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
