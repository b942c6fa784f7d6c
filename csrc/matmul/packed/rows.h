// Loops over the sums that stay in registers.
#pragma once

#include "simd/vector.h"

namespace abele::matmul::packed {
namespace {

// Calls `body(Constant<count>(), first)` for blocks of up to kMost rows. The last two are made nearly equal.
template <int kMost, class Body>
ABELE_INLINE void for_row_blocks(int64_t rows, const Body& body) {
  for (int64_t first = 0, count; first < rows; first += count) {
    const int64_t left = rows - first;
    count = left <= kMost ? left : smaller(kMost, (left + 1) / 2);
    with_constant<kMost>(count, [&](auto constant) { body(constant, first); });
  }
}

template <int kRows, int kVectors, class Body>
ABELE_INLINE __attribute__((flatten)) void for_grid(const Body& body) {
  ABELE_UNROLL
  for (int m = 0; m < kRows; ++m) {
    ABELE_UNROLL
    for (int v = 0; v < kVectors; ++v) body(m, v);
  }
}

}  // namespace
}  // namespace abele::matmul::packed
