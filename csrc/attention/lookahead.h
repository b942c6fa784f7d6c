// Fetching keys and values before they are read, up to those of a thread's likely next task: the positions
// that follow, or the next head's first. Call `fetch` for so many bytes that have been used.
#pragma once

#include "attention/cache.h"

namespace abele::attention {
namespace {

struct Task {
  int64_t head;
  Range positions;

  Task next(Range visible) const {
    const bool is_last = positions.end == visible.end;
    const int64_t begin = is_last ? visible.begin : positions.end;
    return {head + is_last, {begin, smaller(begin + kStreamedPositions, visible.end)}};
  }
};

// Stays two pieces ahead, in the order of reading. This is the faster way on a Zen 5.
class NearLookahead {
 public:
  NearLookahead(const Problem& problem, const Task& task, Range visible) {
    list(problem, task, kMostPieces);
    if (const Task next = task.next(visible); next.head < problem.cache.heads) list(problem, next, kAhead);
  }

  ABELE_INLINE void fetch(int64_t bytes) {
    if (index_ >= count_) return;
    const Piece piece = pieces_[index_];
    const int64_t offset = offset_;
    if (offset == 0 && piece.scales) {
      for (int64_t byte = 0; byte < kRows * int64_t(sizeof(float)); byte += kCacheLine)
        prefetch(piece.scales, byte);
    }
    ABELE_UNROLL
    for (int64_t byte = 0; byte < bytes; byte += kCacheLine) prefetch(piece.entries, offset + byte);
    offset_ = offset + bytes < piece.bytes ? offset + bytes : 0;
    index_ += offset_ == 0;
  }

 private:
  static constexpr int64_t kRows = 64, kAhead = 2, kMostPieces = 2 * kStreamedPositions / kRows;

  struct Piece {
    const char* entries;
    const float* scales;
    int64_t bytes;
  };

  void list(const Problem& problem, const Task& task, int most) {
    for (int part = kKeys; part <= kValues; ++part) {
      const int64_t row_bytes = problem.cache.depth * size_of(problem.cache.types[part]);
      for (int64_t first = task.positions.begin; first < task.positions.end && most-- > 0; first += kRows) {
        const Rows rows = rows_at(problem.cache, problem.pages, Part(part), task.head, first);
        pieces_[count_++] = {rows.entries, rows.scales,
                             smaller(kRows, task.positions.end - first) * row_bytes};
      }
    }
  }

  Piece pieces_[kMostPieces + kAhead];
  int64_t count_ = 0, index_ = kAhead, offset_ = 0;
};

// Takes a line of each of kStreams places of the next task in turn. A Zen 3 serves those faster than one.
class SpreadLookahead {
 public:
  SpreadLookahead(const Problem& problem, const Task& task, Range visible) {
    const Cache& cache = problem.cache;
    const auto [head, positions] = task.next(visible);
    const int64_t begin = positions.begin, count = positions.end - begin;
    if (head == cache.heads) return;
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
