// Loops shared between the calling thread and XLA's thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace xla::ffi {
class ThreadPool;
}

namespace abele {

class Workers {
 public:
  // The calling thread alone.
  Workers() = default;
  explicit Workers(xla::ffi::ThreadPool& pool);

  // These workers, or the first `limit` of them; never fewer than one.
  Workers at_most(int64_t limit) const;

  int64_t count() const { return count_; }

  // Calls `task(0)` to `task(tasks - 1)`, which must not throw, and returns when all have finished.
  // The caller works too and waits only for tasks that another thread has already begun, so a pool
  // that is busy, or that the caller itself belongs to, cannot cause a deadlock.
  void for_each(int64_t tasks, const std::function<void(int64_t)>& task) const;

 private:
  xla::ffi::ThreadPool* pool_ = nullptr;
  int64_t count_ = 1;
};

}  // namespace abele
