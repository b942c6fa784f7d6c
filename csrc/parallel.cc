#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace abele {
namespace {

// A small product ends sooner than a sleeping thread can be woken, so threads wait this long awake.
constexpr std::chrono::microseconds kSpinTime{100};

// A few microseconds with AVX2.
constexpr double kMinWorkPerThread = 100'000;

void relax() {
#if defined(ABELE_X86)
  __builtin_ia32_pause();
#elif defined(ABELE_ARM)
  asm volatile("yield");
#endif
}

// Whether the condition came true before the deadline.
template <class Condition>
bool spin_until(std::chrono::steady_clock::time_point deadline, const Condition& condition) {
  while (true) {
    for (int attempt = 0; attempt < 128; ++attempt, relax()) {
      if (condition()) return true;
    }
    if (std::chrono::steady_clock::now() >= deadline) return false;
    // The thread that we wait for may need this core.
    std::this_thread::yield();
  }
}

auto spin_deadline() { return std::chrono::steady_clock::now() + kSpinTime; }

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

  // For the calling thread.
  void lead() {
    work(0);
    const auto finished = [this] { return unfinished_ == 0; };
    if (spin_until(spin_deadline(), finished)) return;
    std::unique_lock lock(mutex_);
    all_finished_.wait(lock, finished);
  }

  // For any other. False if the loop already has as many workers as it can use.
  bool help() {
    const size_t worker = ++helpers_;
    if (worker < shares_.size()) work(worker);
    return worker < shares_.size();
  }

 private:
  struct alignas(kCacheLine) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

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

  const std::function<void(int64_t)>& task_;  // Alive for as long as a task is unfinished.
  std::vector<Share> shares_;
  std::atomic<size_t> helpers_ = 0;
  std::atomic<int64_t> unfinished_;
  std::mutex mutex_;
  std::condition_variable all_finished_;
};

// Pool threads that help with the newest loop, and then stay a moment for the next: a decoding step is
// hundreds of short loops in a row. They leave at least one of the pool's threads to XLA.
class Crew {
 public:
  // Never destroyed, because a helper may outlive `main`.
  static Crew& instance() {
    static Crew& crew = *new Crew;
    return crew;
  }

  void offer(std::shared_ptr<Loop> loop, int64_t helpers, xla::ffi::ThreadPool& pool) {
    with_lock([&] {
      newest_.swap(loop);
      ++offers_;
    });
    for (int64_t size = size_; size < helpers;) {
      if (size_.compare_exchange_weak(size, size + 1)) pool.Schedule([this] { serve(); });
    }
  }

 private:
  void serve() {
    uint64_t seen = 0;
    for (auto deadline = spin_deadline(); spin_until(deadline, [&] { return offers_ != seen; });) {
      std::shared_ptr<Loop> loop;
      with_lock([&] {
        loop = newest_;
        seen = offers_;
      });
      if (loop->help()) {
        deadline = spin_deadline();
      } else if (std::chrono::steady_clock::now() >= deadline) {
        break;
      }
    }
    --size_;
  }

  // A mutex would put a thread to sleep whenever two met.
  template <class Body>
  void with_lock(const Body& body) {
    spin_until(std::chrono::steady_clock::time_point::max(),
               [this] { return !locked_ && !locked_.exchange(true); });
    body();
    locked_ = false;
  }

  std::atomic<bool> locked_ = false;
  std::shared_ptr<Loop> newest_;
  std::atomic<uint64_t> offers_ = 0;
  std::atomic<int64_t> size_ = 0;  // Including those that the pool has yet to start.
};

}  // namespace

Split::Split(int64_t size, int64_t alignment, int64_t most)
    : size_(size),
      alignment_(alignment),
      units_(divide_up(size, alignment)),
      count_(std::max<int64_t>(std::min(most, units_), 1)) {}

Workers::Workers(xla::ffi::ThreadPool& pool)
    : pool_(&pool), count_(std::max<int64_t>(pool.num_threads(), 1)) {}

Workers Workers::enough_for(double multiplications) const {
  Workers fewer = *this;
  fewer.count_ = static_cast<int64_t>(std::clamp<double>(multiplications / kMinWorkPerThread, 1, count_));
  return fewer;
}

void Workers::for_each(int64_t tasks, const std::function<void(int64_t)>& task) const {
  const int64_t workers = std::min(count_, tasks);
  if (workers <= 1) {
    for (int64_t index = 0; index < tasks; ++index) task(index);
    return;
  }
  const auto loop = std::make_shared<Loop>(tasks, workers, task);
  Crew::instance().offer(loop, workers - 1, *pool_);
  loop->lead();
}

}  // namespace abele
