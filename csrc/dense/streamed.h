// Few rows, where reading `right` takes longer than multiplying by it, and a copy would double that.
#pragma once

#include "dense/elements.h"

namespace abele::dense {
namespace {

template <class V>
class Streamed {
  using Floats = typename V::Floats;

  // How many stored rows are read side by side, and how many rows of y are in registers with them.
  static constexpr int kStreams = 4, kHeight = V::kRegisters / 8;

 public:
  static void run(const Problem& problem, Range columns) {
    with_elements(problem.right, [&](auto right) {
      if (problem.right.transposed) {
        for (int64_t column = columns.begin; column < columns.end; column += kStreams) {
          const Range run = {column, smaller(column + kStreams, columns.end)};
          for_rows(problem, [&](auto height, int64_t row) { dot<height.value>(problem, right, row, run); });
        }
        return;
      }
      int64_t depth = 0;
      for (; depth + kStreams <= problem.depth; depth += kStreams) {
        for_rows(problem, [&](auto height, int64_t row) {
          add_rows<height.value, kStreams>(problem, right, row, depth, columns);
        });
      }
      for (; depth < problem.depth; ++depth) {
        for_rows(problem, [&](auto height, int64_t row) {
          add_rows<height.value, 1>(problem, right, row, depth, columns);
        });
      }
    });
  }

 private:
  template <class Body>
  static ABELE_INLINE void for_rows(const Problem& problem, const Body& body) {
    for (int64_t row = 0; row < problem.rows; row += kHeight) {
      with_constant<kHeight>(smaller(kHeight, problem.rows - row), [&](auto height) { body(height, row); });
    }
  }

  static ABELE_INLINE const float* left_row(const Problem& problem, int64_t row) {
    return reinterpret_cast<const float*>(problem.left.data) + row * problem.left.stride;
  }

  // Calls `body(index, count, reader)` for each vector of a range, with a reader that stays inside it.
  template <class Body>
  static ABELE_INLINE void for_vectors(Range range, const Body& body) {
    int64_t index = range.begin;
    for (; index + V::kLanes <= range.end; index += V::kLanes) {
      body(index, V::kLanes, [](auto source) { return read<V>(source); });
    }
    if (const int64_t count = range.end - index; count > 0) {
      body(index, count, [count](auto source) { return read_edge<V>(source, count); });
    }
  }

  template <int kRows, class Element>
  static __attribute__((noinline)) void dot(const Problem& problem, const Element* right, int64_t row,
                                            Range columns) {
    const int64_t stride = problem.right.stride;
    const Element* streams[kStreams];
    for (int s = 0; s < kStreams; ++s)
      streams[s] = right + smaller(columns.begin + s, columns.end - 1) * stride;
    Floats sums[kRows][kStreams] = {};
    for_vectors(
        {0, problem.depth}, [&](int64_t k, int64_t, auto reader) __attribute__((always_inline)) {
          ABELE_UNROLL
          for (int s = 0; s < kStreams; ++s) {
            prefetch<kSecondLevel>(streams[s] + k, kStreams * stride * sizeof(Element));
            const Floats values = reader(streams[s] + k);
            ABELE_UNROLL
            for (int m = 0; m < kRows; ++m) {
              sums[m][s] = V::multiply_add(reader(left_row(problem, row + m) + k), values, sums[m][s]);
            }
          }
        });
    ABELE_UNROLL
    for (int m = 0; m < kRows; ++m) {
      float* y = problem.y + (row + m) * problem.columns + columns.begin;
      ABELE_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        if (columns.begin + s < columns.end) y[s] = sum_lanes<V>(sums[m][s]);
      }
    }
  }

  template <int kRows, int kDepths, class Element>
  static __attribute__((noinline)) void add_rows(const Problem& problem, const Element* right, int64_t row,
                                                 int64_t depth, Range columns) {
    const int64_t stride = problem.right.stride, y_stride = problem.columns;
    float* const y = problem.y + row * y_stride;
    Floats factors[kRows][kDepths];
    ABELE_UNROLL
    for (int i = 0; i < kRows * kDepths; ++i) {
      factors[i / kDepths][i % kDepths] =
          V::broadcast(left_row(problem, row + i / kDepths)[depth + i % kDepths]);
    }
    for_vectors(
        columns, [&](int64_t column, int64_t count, auto reader) __attribute__((always_inline)) {
          Floats sums[kRows] = {};
          ABELE_UNROLL
          for (int k = 0; k < kDepths; ++k) {
            const Element* source = right + (depth + k) * stride + column;
            prefetch<kSecondLevel>(source, 2 * kStreams * stride * sizeof(Element));
            const Floats values = reader(source);
            ABELE_UNROLL
            for (int m = 0; m < kRows; ++m) sums[m] = V::multiply_add(factors[m][k], values, sums[m]);
          }
          ABELE_UNROLL
          for (int m = 0; m < kRows; ++m)
            write_first<V>(y + m * y_stride + column, sums[m], count, depth > 0);
        });
  }
};

}  // namespace
}  // namespace abele::dense
