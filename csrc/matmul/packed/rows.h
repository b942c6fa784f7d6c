// What the loops of the products share.
#pragma once

#include "matmul/packed/routines.h"
#include "simd/vector.h"

namespace abele::matmul::packed {
namespace {

ABELE_INLINE void fetch(Lookahead& ahead) {
  if (ahead.next >= ahead.end) return;
#pragma GCC unroll 1
  for (const uintptr_t end = ahead.next + ahead.pace; ahead.next < end; ahead.next += kCacheLine) {
    prefetch<kSecondLevel>(nullptr, ahead.next);
  }
}

// Calls `body(Constant<count>(), first)` for blocks of up to kMost rows. The last two are made nearly equal.
template <int kMost, class Body>
ABELE_INLINE void for_row_blocks(int64_t rows, const Body& body) {
  for (int64_t first = 0, count; first < rows; first += count) {
    const int64_t left = rows - first;
    count = left <= kMost ? left : smaller(kMost, (left + 1) / 2);
    with_constant<kMost>(count, [&](auto constant) { body(constant, first); });
  }
}

// Calls `body(m, v)` for each. A loop would be unrolled too late for arrays to become registers.
template <int kRows, int kVectors, int kIndex = 0, class Body>
ABELE_INLINE __attribute__((flatten)) void for_grid(const Body& body) {
  body(kIndex / kVectors, kIndex % kVectors);
  if constexpr (kIndex + 1 < kRows * kVectors) for_grid<kRows, kVectors, kIndex + 1>(body);
}

}  // namespace
}  // namespace abele::matmul::packed
