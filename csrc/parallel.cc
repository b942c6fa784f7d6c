#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace abele {
namespace {

// A task of a one-row product ends sooner than a sleeping thread can be woken.
constexpr std::chrono::microseconds kSpinTime{50};

// One call of `for_each`. It is shared, because a pool thread may start after the call has returned.
class Loop {
 public:
  Loop(int64_t tasks, int64_t workers, const std::function<void(int64_t)>& task)
      : task_(task), shares_(workers), unfinished_(tasks) {
    for (int64_t worker = 0; worker < workers; ++worker) {
      shares_[worker].next = tasks * worker / workers;
      shares_[worker].end = tasks * (worker + 1) / workers;
    }
  }

  // A worker starts on consecutive tasks of its own, so that it reads memory in order, and then
  // helps the others.
  void work(size_t worker) {
    int64_t finished = 0;
    for (size_t turn = 0; turn < shares_.size(); ++turn) {
      Share& share = shares_[(worker + turn) % shares_.size()];
      for (int64_t index; share.next < share.end && (index = share.next++) < share.end; ++finished) {
        task_(index);
      }
    }
    if (finished > 0 && (unfinished_ -= finished) == 0) {
      const std::lock_guard lock(mutex_);
      all_finished_.notify_one();
    }
  }

  void wait() {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (unfinished_ == 0) return;
    }
    std::unique_lock lock(mutex_);
    all_finished_.wait(lock, [this] { return unfinished_ == 0; });
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  const std::function<void(int64_t)>& task_;  // Alive for as long as a task is unfinished.
  std::vector<Share> shares_;
  std::atomic<int64_t> unfinished_;
  std::mutex mutex_;
  std::condition_variable all_finished_;
};

}  // namespace

Workers::Workers(xla::ffi::ThreadPool& pool)
    : pool_(&pool), count_(std::max<int64_t>(pool.num_threads(), 1)) {}

Workers Workers::at_most(int64_t limit) const {
  Workers fewer = *this;
  fewer.count_ = std::clamp<int64_t>(limit, 1, count_);
  return fewer;
}

void Workers::for_each(int64_t tasks, const std::function<void(int64_t)>& task) const {
  const int64_t workers = std::min(count_, tasks);
  if (workers <= 1) {
    for (int64_t index = 0; index < tasks; ++index) task(index);
    return;
  }
  const auto loop = std::make_shared<Loop>(tasks, workers, task);
  for (int64_t worker = 1; worker < workers; ++worker) {
    pool_->Schedule([loop, worker] { loop->work(worker); });
  }
  loop->work(0);
  loop->wait();
}

}  // namespace abele
