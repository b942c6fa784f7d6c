#pragma once

#include "simd/vector.h"

namespace abele {
namespace {

// Fetches runs of memory a few cache lines at a time. Asking for them all at once would stall the
// processor until most had arrived, and then leave the memory idle while it computes.
class Prefetcher {
 public:
  // The runs begin `offset` bytes from `base`, and may lie outside its array.
  Prefetcher(const void* base, int64_t offset, int64_t run_bytes, int64_t runs = 1, int64_t stride = 0)
      : base_(base),
        next_(offset),
        run_end_(offset + run_bytes),
        run_bytes_(run_bytes),
        runs_(runs),
        stride_(stride) {}

  // Makes so many calls of `fetch` cover all the runs.
  void spread_over(int64_t calls) {
    lines_per_call_ = divide_up(runs_ * divide_up(run_bytes_, kCacheLine), calls);
  }

  ABELE_INLINE void fetch() {
    int64_t next = next_;
    for (int64_t lines = lines_per_call_; lines > 0 && runs_ > 0; --lines) {
      prefetch<kSecondLevel>(base_, next);
      if ((next += kCacheLine) >= run_end_) {
        run_end_ += stride_;
        next = run_end_ - run_bytes_;
        --runs_;
      }
    }
    next_ = next;
  }

 private:
  const void* base_;
  int64_t next_, run_end_, run_bytes_, runs_, stride_, lines_per_call_ = 1;
};

}  // namespace
}  // namespace abele
