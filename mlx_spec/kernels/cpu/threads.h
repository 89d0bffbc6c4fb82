// A thread pool that stays usable on a busy machine. The calling thread works too, and never waits for a worker to
// start. Idle workers yield at first, and then sleep.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

class Pool {
 public:
  static Pool& instance() {
    static Pool* pool = new Pool;  // It is never destroyed, because its detached workers outlive static destructors.
    return *pool;
  }

  void grow_to(int count) {
    std::lock_guard lock(caller_);
    for (; threads_ < count; threads_++) std::thread([this] { serve(); }).detach();
  }

  // Calls body(begin, end) on disjoint ranges that cover [0, count). If another caller has the pool, this thread does
  // all the work.
  template <class Body>
  void run(int count, const Body& body) {
    std::unique_lock lock(caller_, std::try_to_lock);
    if (!lock || count < 2 || threads_ < 2) return body(0, count);
    body_ = &body;
    call_ = [](const void* erased, int begin, int end) { (*static_cast<const Body*>(erased))(begin, end); };
    count_ = count;
    finished_ = 0;
    unclaimed_ = count;
    if (sleepers_ > 0) {
      std::lock_guard guard(sleep_);
      wake_.notify_all();
    }
    work();
    for (int spins = 0; finished_ < count; spins++) relax(spins);
  }

 private:
  static void relax(int spins) {
    if (spins % 128 == 127) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  // Claims ranges of the current job and runs them. The ranges shrink as the job runs out, because long ones read
  // memory efficiently and short ones let the threads finish together. A thread reads the job only after it has claimed
  // a range: the caller cannot return while that range is unfinished, so the job is still alive.
  void work() {
    for (int left = unclaimed_; left > 0; left = unclaimed_) {
      int size = std::max(1, left / (2 * threads_));
      if (!unclaimed_.compare_exchange_weak(left, left - size)) continue;
      call_(body_, count_ - left, count_ - left + size);
      finished_ += size;
    }
  }

  void serve() {
    using Clock = std::chrono::steady_clock;
    for (;;) {
      work();
      auto bedtime = Clock::now() + std::chrono::microseconds(300);
      for (int spins = 0; unclaimed_ == 0; spins++) {
        relax(spins);
        if (spins % 128 || Clock::now() < bedtime) continue;
        std::unique_lock lock(sleep_);
        sleepers_++;
        if (unclaimed_ == 0) wake_.wait(lock);
        sleepers_--;
        break;
      }
    }
  }

  std::mutex caller_, sleep_;
  std::condition_variable wake_;
  std::atomic<int> threads_{1}, sleepers_{0};
  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  int count_ = 0;
  alignas(64) std::atomic<int> unclaimed_{0};
  alignas(64) std::atomic<int> finished_{0};
};

// Calls body(i) for each i below `count`. A job that is too small to be `worth_sharing` runs on the calling thread.
template <class Body>
void parallel_for(int count, const Body& body, bool worth_sharing = true) {
  auto range = [&](int begin, int end) {
    for (int i = begin; i < end; i++) body(i);
  };
  worth_sharing ? Pool::instance().run(count, range) : range(0, count);
}
