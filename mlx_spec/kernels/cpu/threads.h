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
  static constexpr int MAX_THREADS = 64;

  static Pool& instance() {
    static Pool* pool = new Pool;  // It is never destroyed, because its detached workers outlive static destructors.
    return *pool;
  }

  int size() const { return threads_; }

  void grow_to(int count) {
    std::lock_guard lock(caller_);
    while (threads_ < std::min(count, MAX_THREADS)) std::thread([this, own = threads_++] { serve(own); }).detach();
  }

  // Calls body(i) for each i below `count`. If another caller has the pool, this thread does all the work.
  template <class Body>
  void run(int count, const Body& body) {
    std::unique_lock lock(caller_, std::try_to_lock);
    if (!lock || count < 2 || threads_ < 2) {
      for (int i = 0; i < count; i++) body(i);
      return;
    }
    body_ = &body;
    call_ = [](const void* erased, int i) { (*static_cast<const Body*>(erased))(i); };
    finished_ = 0;
    int threads = threads_;
    auto start_of = [&](int64_t thread) { return int((thread * count + threads - 1) / threads); };
    for (int thread = threads - 1; thread >= 0; thread--)
      shares_[thread].range = Range{start_of(thread), start_of(thread + 1)};
    if (sleepers_ > 0) {
      std::lock_guard guard(sleep_);
      wake_.notify_all();
    }
    work(0);
    for (int spins = 0; finished_ < count; spins++) relax(spins);
  }

 private:
  struct alignas(8) Range {
    int begin, end;
    bool is_empty() const { return begin == end; }
  };
  // The items that one thread has yet to start. It has a cache line of its own.
  struct alignas(64) Share {
    std::atomic<Range> range{Range{0, 0}};
  };

  static void relax(int spins) {
    if (spins % 128 == 127) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  // Runs this thread's share from its front, and then what is left of the others' from their backs. So each thread
  // reads one long stretch of memory, and they still finish together. A thread reads the job only after it has claimed
  // an item: the caller cannot return until that item is counted as finished, so the job is still alive.
  void work(int own) {
    int done = 0;
    for (int turn = 0, threads = threads_; turn < threads; turn++) {
      std::atomic<Range>& range = shares_[(own + turn) % threads].range;
      for (Range left = range; !left.is_empty(); left = range) {
        Range rest = turn == 0 ? Range{left.begin + 1, left.end} : Range{left.begin, left.end - 1};
        if (!range.compare_exchange_weak(left, rest)) continue;
        call_(body_, turn == 0 ? left.begin : rest.end);
        done++;
      }
    }
    if (done) finished_ += done;
  }

  void serve(int own) {
    using Clock = std::chrono::steady_clock;
    auto is_idle = [&] { return shares_[own].range.load().is_empty(); };
    for (;;) {
      work(own);
      auto bedtime = Clock::now() + std::chrono::microseconds(300);
      for (int spins = 0; is_idle(); spins++) {
        relax(spins);
        if (spins % 128 || Clock::now() < bedtime) continue;
        std::unique_lock lock(sleep_);
        sleepers_++;
        if (is_idle()) wake_.wait(lock);
        sleepers_--;
        break;
      }
    }
  }

  std::mutex caller_, sleep_;
  std::condition_variable wake_;
  std::atomic<int> threads_{1}, sleepers_{0};
  const void* body_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  Share shares_[MAX_THREADS];
  alignas(64) std::atomic<int> finished_{0};
};

// Calls body(i) for each i below `count`. A job that is too small to be `worth_sharing` runs on the calling thread.
template <class Body>
void parallel_for(int count, const Body& body, bool worth_sharing = true) {
  if (worth_sharing) return Pool::instance().run(count, body);
  for (int i = 0; i < count; i++) body(i);
}
