// Loops shared between the calling thread and XLA's thread pool.
#pragma once

#include <cstdint>
#include <functional>

#include "sizes.h"

namespace xla::ffi {
class ThreadPool;
}

namespace abele {

// Up to `most` nearly equal parts of [0, size), each starting at a multiple of `alignment`.
class Split {
 public:
  Split(int64_t size, int64_t alignment, int64_t most);

  int64_t count() const { return count_; }
  Range operator[](int64_t part) const { return {start(part), start(part + 1)}; }

 private:
  int64_t start(int64_t part) const { return smaller(size_, units_ * part / count_ * alignment_); }

  int64_t size_, alignment_, units_, count_;
};

class Workers {
 public:
  // The calling thread alone.
  Workers() = default;
  explicit Workers(xla::ffi::ThreadPool& pool);

  // As many of these workers as so many multiplications can keep busy; never fewer than one.
  Workers enough_for(double multiplications) const;

  int64_t count() const { return count_; }

  // How many tasks to cut a loop into. Spare ones let the others take over from a thread that starts late.
  int64_t tasks() const { return count_ == 1 ? 1 : 8 * count_; }

  // Calls `task(0)` to `task(tasks - 1)`, which must not throw, and returns when all have finished.
  // The caller works too and waits only for tasks that another thread has already begun, so a pool
  // that is busy, or that the caller itself belongs to, cannot cause a deadlock.
  void for_each(int64_t tasks, const std::function<void(int64_t)>& task) const;

 private:
  xla::ffi::ThreadPool* pool_ = nullptr;
  int64_t count_ = 1;
};

}  // namespace abele
