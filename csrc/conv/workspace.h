// Tasks, and the working memory that a thread keeps for them, because fresh pages cost a fault each.
#pragma once

#include <atomic>
#include <new>
#include <vector>

#include "conv/routines.h"
#include "parallel.h"
#include "scratch.h"

namespace abele::conv {

constexpr int64_t kLineFloats = kCacheLine / sizeof(float);

// Rows that lie an odd number of cache lines apart spread over all the sets of a cache.
inline int64_t spread_pitch(int64_t floats) { return (divide_up(floats, kLineFloats) | 1) * kLineFloats; }

class KeptFloats {
 public:
  // Room for `count` floats of no particular value.
  float* reserve(int64_t count) {
    if (count > capacity_) {
      memory_ = Scratch(count * sizeof(float));
      capacity_ = count;
    }
    return memory_.as<float>();
  }

 private:
  Scratch memory_{0};
  int64_t capacity_ = 0;
};

struct Workspace {
  KeptFloats data, factors, sums;
  std::vector<Segment> data_segments;
  std::vector<std::vector<Segment>> grid_segments{1};  // By phase.

  static Workspace& of_this_thread() {
    thread_local Workspace workspace;
    return workspace;
  }
};

// Parts of at most `most` rows, each of which makes `others` tasks. Where those are few, their number is made
// a multiple of the threads, so that none waits long for the last.
inline Split split_rows(int64_t rows, int64_t most, int64_t others, const Workers& workers) {
  int64_t parts = divide_up(rows, most);
  while (others * parts < 4 * workers.count() && others * parts % workers.count() != 0) ++parts;
  return Split(rows, 1, parts);
}

// Calls `task(index, workspace)` for each index. If memory runs out, this thread throws std::bad_alloc.
template <class Task>
void for_each_task(const Workers& workers, int64_t tasks, const Task& task) {
  std::atomic<bool> out_of_memory = false;
  workers.for_each(tasks, [&](int64_t index) {
    try {
      task(index, Workspace::of_this_thread());
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace abele::conv
