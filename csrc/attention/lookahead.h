// Fetching the keys and values of a thread's likely next task: the positions that follow, or the next head's
// first. Memory serves several places at once faster than one, so it takes a line of each of kStreams in
// turn.
#pragma once

#include "attention/cache.h"

namespace abele::attention {
namespace {

class Lookahead {
 public:
  Lookahead(const Problem& problem, int64_t head, Range positions, Range visible) {
    const Cache& cache = problem.cache;
    const bool is_last = positions.end == visible.end;
    const int64_t begin = is_last ? visible.begin : positions.end;
    const int64_t count = smaller(kStreamedPositions, visible.end - begin);
    if ((head += is_last) == cache.heads) return;
    for (int stream = 0; stream < kStreams; ++stream) {
      const Part part = Part(stream % 2);
      const int64_t first = stream / 2 * kRows;
      const Rows rows = rows_at(cache, problem.pages, part, head, begin + (first < count ? first : 0));
      starts_[stream] = rows.entries;
      for (int64_t row = 0; rows.scales && row <= kRows; row += kCacheLine / sizeof(float))
        prefetch<kSecondLevel>(rows.scales, row * sizeof(float));
    }
    const int64_t sizes[] = {size_of(cache.types[kKeys]), size_of(cache.types[kValues])};
    const int64_t widest = sizes[sizes[kValues] > sizes[kKeys]];
    for (int part = 0; part < 2; ++part) shifts_[part] = __builtin_ctzll(widest / sizes[part]);
    bytes_ = smaller(count, kRows) * cache.depth * widest;
  }

  // Call it for so many bytes that have been used.
  ABELE_INLINE void fetch(int64_t bytes) {
    for (owed_ += bytes; owed_ > 0 && offset_ < bytes_;
         owed_ -= kStreams * kCacheLine, offset_ += kCacheLine) {
      ABELE_UNROLL
      for (int stream = 0; stream < kStreams; ++stream)
        prefetch<kSecondLevel>(starts_[stream], offset_ >> shifts_[stream % 2]);
    }
  }

 private:
  static constexpr int kStreams = 8;
  static constexpr int64_t kRows = 2 * kStreamedPositions / kStreams;

  const char* starts_[kStreams] = {};
  int shifts_[2] = {};  // The narrower part goes more slowly.
  int64_t bytes_ = 0, offset_ = 0, owed_ = 0;
};

}  // namespace
}  // namespace abele::attention
