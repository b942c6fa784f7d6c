// Any number of rows. Both matrices are copied into the order in which a tile of y reads them, which is also
// where float16 is widened and a transpose is undone.
#pragma once

#include "dense/elements.h"
#include "simd/prefetcher.h"

namespace abele::dense {
namespace {

template <class V>
class Blocked {
  using Floats = typename V::Floats;
  static constexpr int kVectors = 2;

 public:
  // A tile of y takes three quarters of the registers.
  static constexpr int kRows = V::kRegisters * 3 / 8, kColumns = kVectors * V::kLanes;
  static_assert(kBlockColumns % kRows == 0 && kBlockColumns % kColumns == 0);

  // The spare cache line keeps panels that are filled together out of one another's cache sets.
  static constexpr int64_t kPanelFloats = kRows * kBlockDepth + 16,
                           kStripFloats = kColumns * kBlockDepth + 16;
  static constexpr int64_t kBlockFloats = kBlockColumns / kColumns * kStripFloats;

  // A panel keeps the order of the stored matrix: (kBlockDepth, kRows) if that is transposed, and otherwise
  // (kRows, kBlockDepth).
  static void pack(const Problem& problem, const Panels& panels, Range rows, Range depths) {
    if (problem.left.transposed) {
      for (int64_t row = rows.begin; row < rows.end; row += kBlockColumns) {
        deal<kRows, kPanelFloats>(problem.left, depths, {row, smaller(row + kBlockColumns, rows.end)},
                                  panel(panels, row, depths.begin));
      }
      return;
    }
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float* target = panel(panels, row, depths.begin) + (row - rows.begin) % kRows * kBlockDepth;
      copy_run<V>(problem.left, row, depths, target);
    }
  }

  static void run(const Problem& problem, const Panels& panels, Range rows, Range columns, float* block) {
    for (int64_t column = columns.begin; column < columns.end; column += kBlockColumns) {
      const Range run = {column, smaller(column + kBlockColumns, columns.end)};
      for (int64_t depth = panels.depths.begin; depth < panels.depths.end; depth += kBlockDepth) {
        const Range depths = {depth, smaller(depth + kBlockDepth, panels.depths.end)};
        if (problem.right.transposed) {
          transpose(problem.right, depths, run, block);
        } else {
          deal<kColumns, kStripFloats>(problem.right, depths, run, block);
        }
        Prefetcher next = depths.end < panels.depths.end
                              ? block_at(problem.right, depths.end, run.begin)
                              : block_at(problem.right, panels.depths.begin, run.end);
        multiply_block(problem, panels, block, rows, depths, run, next);
      }
    }
  }

 private:
  static ABELE_INLINE float* panel(const Panels& panels, int64_t row, int64_t depth) {
    const int64_t tiles = divide_up(panels.rows.end - panels.rows.begin, kRows);
    const int64_t index =
        (depth - panels.depths.begin) / kBlockDepth * tiles + (row - panels.rows.begin) / kRows;
    return panels.data + index * kPanelFloats;
  }

  static Prefetcher block_at(const Matrix& right, int64_t depth, int64_t column) {
    const int64_t bytes = element_bytes(right), stride = right.stride * bytes;
    return right.transposed ? Prefetcher(right.data, byte_offset(right, column, depth), kBlockDepth * bytes,
                                         kBlockColumns, stride)
                            : Prefetcher(right.data, byte_offset(right, depth, column), kBlockColumns * bytes,
                                         kBlockDepth, stride);
  }

  // Deals a run of each stored row out to strips of (kBlockDepth, kWidth), which lie kApart floats apart.
  template <int kWidth, int64_t kApart>
  static void deal(const Matrix& matrix, Range depths, Range run, float* strips) {
    alignas(Floats) float row[kBlockColumns] = {};
    const int64_t count = divide_up(run.end - run.begin, kWidth);
    const bool direct = matrix.element == Element::kFloat32 && count * kWidth == run.end - run.begin;
    for (int64_t depth = depths.begin; depth < depths.end; ++depth, strips += kWidth) {
      const void* source = matrix.data + byte_offset(matrix, depth, run.begin);
      if (!direct) {
        copy_run<V>(matrix, depth, run, row);
        source = row;
      }
      for (int64_t strip = 0; strip < count; ++strip) {
        const float* part = static_cast<const float*>(source) + strip * kWidth;
        if constexpr (kWidth == kColumns) {
          ABELE_UNROLL
          for (int i = 0; i < kWidth; i += V::kLanes) store(strips + strip * kApart + i, read<V>(part + i));
        } else {
          __builtin_memcpy(strips + strip * kApart, part, kWidth * sizeof(float));
        }
      }
    }
  }

  // The same strips, from a matrix whose stored rows are columns.
  static void transpose(const Matrix& matrix, Range depths, Range columns, float* strips) {
    alignas(Floats) float rows[V::kLanes][kBlockDepth];
    const int64_t width = divide_up(columns.end - columns.begin, kColumns) * kColumns;
    for (int64_t first = 0; first < width; first += V::kLanes) {
      for (int lane = 0; lane < V::kLanes; ++lane) {
        copy_run<V>(matrix, smaller(columns.begin + first + lane, columns.end - 1), depths, rows[lane]);
      }
      float* target = strips + first / kColumns * kStripFloats + first % kColumns;
      for (int64_t k = 0; k < depths.end - depths.begin; k += 4) {
        typename V::Bits four[4];
        V::load_columns(reinterpret_cast<const char*>(&rows[0][k]), sizeof rows[0], four);
        ABELE_UNROLL
        for (int i = 0; i < 4; ++i) store(target + (k + i) * kColumns, four[i]);
      }
    }
  }

  static void multiply_block(const Problem& problem, const Panels& panels, const float* block, Range rows,
                             Range depths, Range columns, Prefetcher& next) {
    next.spread_over(divide_up(rows.end - rows.begin, kRows) *
                     divide_up(columns.end - columns.begin, kColumns));
    for (int64_t row = rows.begin; row < rows.end; row += kRows) {
      const float* left = panel(panels, row, depths.begin);
      with_constant<kRows>(smaller(kRows, rows.end - row), [&](auto height) {
        if (problem.left.transposed) {
          multiply_panel<height.value, 1, kRows>(problem, left, block, row, depths, columns, next);
        } else {
          multiply_panel<height.value, kBlockDepth, 1>(problem, left, block, row, depths, columns, next);
        }
      });
    }
  }

  template <int kHeight, int kRowStep, int kDepthStep>
  static __attribute__((noinline)) void multiply_panel(const Problem& problem, const float* left,
                                                       const float* strip, int64_t row, Range depths,
                                                       Range columns, Prefetcher& next) {
    const int64_t steps = depths.end - depths.begin, y_stride = problem.columns;
    for (int64_t column = columns.begin; column < columns.end; column += kColumns, strip += kStripFloats) {
      next.fetch();
      float* y = problem.y + row * y_stride + column;
      ABELE_UNROLL
      for (int m = 0; m < kHeight; ++m) {
        prefetch(y + m * y_stride, 0);
        prefetch(y + m * y_stride, kColumns * sizeof(float) - 1);
      }

      Floats sums[kHeight][kVectors] = {};
#pragma GCC unroll 4
      for (int64_t k = 0; k < steps; ++k) {
        ABELE_UNROLL
        for (int m = 0; m < kHeight; ++m) {
          const Floats factor = V::broadcast(left[m * kRowStep + k * kDepthStep]);
          ABELE_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            sums[m][v] = V::multiply_add(factor, read<V>(strip + k * kColumns + v * V::kLanes), sums[m][v]);
          }
        }
      }

      ABELE_UNROLL
      for (int m = 0; m < kHeight; ++m) {
        ABELE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          write_first<V>(y + m * y_stride + v * V::kLanes, sums[m][v], columns.end - column - v * V::kLanes,
                         depths.begin > 0);
        }
      }
    }
  }
};

}  // namespace
}  // namespace abele::dense
