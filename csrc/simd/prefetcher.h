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

  ABELE_INLINE void fetch(int64_t lines) {
    for (; lines > 0 && runs_ > 0; --lines) {
      prefetch(base_, next_);
      if ((next_ += kCacheLine) >= run_end_) {
        run_end_ += stride_;
        next_ = run_end_ - run_bytes_;
        --runs_;
      }
    }
  }

 private:
  const void* base_;
  int64_t next_, run_end_, run_bytes_, runs_, stride_;
};

}  // namespace
}  // namespace abele
