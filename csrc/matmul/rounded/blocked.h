// Any number of rounded rows times transposed 4-bit weights. Each panel of weights is unpacked to bytes
// once, and every row passes through it while it is in the first-level cache.
#pragma once

#include "matmul/rounded/tile.h"
#include "matmul/weights.h"
#include "simd/prefetcher.h"

namespace abele::matmul::rounded {
namespace {

template <class V>
class Blocked {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  using T = Tile<V>;
  static_assert(kBlockedAlignment % T::kWidth == 0 && V::kLanes % T::kRows == 0);

  static constexpr int kPanelDepth = 16384 / T::kWidth;

  // Calls `body` with the depth of the pieces that groups are cut into.
  template <class Body>
  static ABELE_INLINE auto with_piece_depth(const Product& product, const Body& body) {
    return product.weights.group_size % kMaxPieceDepth == 0 ? body(Constant<kMaxPieceDepth>())
                                                            : body(Constant<kSpan>());
  }

 public:
  static int64_t rounded_bytes(const Product& product) {
    return with_piece_depth(product, [&](auto depth) -> int64_t {
      return product.depth / depth.value * sizeof(Piece<V, depth.value>);
    });
  }

  // Lanes are rows of x. A piece's `extra` is the sum of its rounded activations.
  static void round(const Product& product, int64_t row, char* rounded) {
    const int64_t group_size = product.weights.group_size;
    with_piece_depth(product, [&](auto depth) {
      constexpr int kDepth = depth.value;
      auto* piece = reinterpret_cast<Piece<V, kDepth>*>(rounded);
      for (int64_t k = 0; k < product.depth; k += group_size) {
        Floats values[kMaxGroupSize];
        load_runs<V>(product.x + row * product.depth + k, product.depth, product.rows - row, group_size,
                     values);
        const Rounder<V> rounder(values, group_size);
        for (int64_t part = 0; part < group_size / kDepth; ++part, ++piece) {
          const auto word_at = [&](int i) { return rounder.word_for_nibbles(part * (kDepth / 4) + i); };
          store(piece->extra, piece->fill(rounder.step(), word_at) * rounder.step());
        }
      }
    });
  }

  static void run(const Product& product, const char* rounded, Range columns) {
    with_piece_depth(product, [&](auto depth) {
      multiply(product, reinterpret_cast<const Piece<V, depth.value>*>(rounded), columns);
    });
  }

 private:
  // Some columns of T::kWidth rows of the stored matrix.
  template <int kDepth>
  struct Panel {
    struct Part {
      typename T::PanelRow codes[kDepth / 4];
      Floats scale[T::kVectors];
      Floats centre[T::kVectors];  // The weight that code 8 stands for.
    };
    Part parts[kPanelDepth / kDepth];
    int64_t count;

    __attribute__((noinline)) void unpack(const Weights weights, int64_t first_row, Range columns) {
      count = (columns.end - columns.begin) / kDepth;
      const Range groups = groups_of(weights, columns);
      const int64_t stride = row_bytes(weights);
      for (int v = 0; v < T::kVectors; ++v) {
        // Lanes past the last row mean nothing, so they may as well repeat it.
        const int64_t row = smaller(first_row + v * V::kLanes, weights.rows - 1);
        ColumnParameters<V, kPanelDepth / kDepth> parameters;
        parameters.read(weights, row, groups);
        const char* codes = weights.codes + row * stride + columns.begin / 2;
        int64_t group = 0, left_in_group = (groups.begin + 1) * weights.group_size - columns.begin;
        for (Part* part = parts; part < parts + count; ++part) {
          part->scale[v] = parameters.scale[group];
          part->centre[v] =
              V::multiply_add(V::broadcast(kCentre), parameters.scale[group], parameters.bias[group]);
          if ((left_in_group -= kDepth) == 0) ++group, left_in_group = weights.group_size;
          ABELE_UNROLL
          for (int span = 0; span < kDepth / kSpan; ++span, codes += kSpan / 2) {
            Bits lanes[4];
            load_columns<V>(codes, stride, weights.rows - row, kSpan / 2, lanes);
            ABELE_UNROLL
            for (int i = 0; i < 8; ++i) part->codes[8 * span + i][v] = nibbles(lanes[i / 2], i % 2);
          }
        }
      }
    }
  };

  template <int kDepth>
  static void multiply(const Product& product, const Piece<V, kDepth>* rounded, Range columns) {
    const Weights& weights = product.weights;
    const int64_t panel_bytes = T::kWidth * row_bytes(weights);
    const int64_t tiles = divide_up(product.rows, T::kRows);
    Panel<kDepth> panel;
    for (int64_t column = columns.begin; column < columns.end; column += T::kWidth) {
      Prefetcher next_codes(weights.codes, column * row_bytes(weights) + panel_bytes, panel_bytes);
      next_codes.spread_over(tiles * (product.depth / kDepth));
      prefetch_parameters(weights, column + T::kWidth, {0, T::kWidth * weights.groups});
      for (int64_t k = 0; k < product.depth; k += kPanelDepth) {
        panel.unpack(weights, column, {k, smaller(k + kPanelDepth, product.depth)});
        for (int64_t row = 0; row < product.rows; row += T::kRows) {
          const auto* pieces = rounded + (row / V::kLanes * product.depth + k) / kDepth;
          with_constant<T::kRows>(smaller(T::kRows, product.rows - row), [&](auto used) {
            multiply_tile<used.value>(product, pieces, panel, row, column, k > 0, next_codes);
          });
        }
      }
    }
  }

  template <int kRows, int kDepth>
  static __attribute__((noinline)) void multiply_tile(const Product& product, const Piece<V, kDepth>* piece,
                                                      const Panel<kDepth>& panel, int64_t row, int64_t column,
                                                      bool add, Prefetcher& next_codes) {
    const int64_t lane = row % V::kLanes;
    float* y = product.y + row * product.width + column;
    for (int m = 0; m < kRows; ++m) prefetch(y + m * product.width, 0);

    Floats totals[kRows][T::kVectors] = {};
    for (const auto* part = panel.parts; part < panel.parts + panel.count; ++part, ++piece) {
      next_codes.fetch();
      T::template multiply<kRows, 0, 1>(
          piece, lane, part->codes, [&](int m, int v, Floats sums) __attribute__((always_inline)) {
            const Floats biased =
                V::multiply_add(V::broadcast(piece->extra[lane + m]), part->centre[v], totals[m][v]);
            totals[m][v] =
                V::multiply_add(sums * part->scale[v], V::broadcast(piece->step[lane + m]), biased);
          });
    }
    ABELE_UNROLL
    for (int m = 0; m < kRows; ++m) {
      ABELE_UNROLL
      for (int v = 0; v < T::kVectors; ++v) {
        const int64_t count = product.width - column - v * V::kLanes;
        if (count > 0) write_first<V>(y + m * product.width + v * V::kLanes, totals[m][v], count, add);
      }
    }
  }
};

}  // namespace
}  // namespace abele::matmul::rounded
