#include "kernels/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <numeric>
#include <thread>

#include "kernels/spinner.h"

namespace gradpool {
namespace {

constexpr size_t kPieceBytes = 1 << 20;
constexpr size_t kParallelBytes = 4 << 20;  // below this, waking a thread costs more than it saves
constexpr std::chrono::microseconds kLinger{30};  // less than it takes to wake a thread

size_t usable_cores() {
#if defined(__linux__)
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::thread::hardware_concurrency();
}

std::atomic<size_t> thread_limit{std::clamp<size_t>(usable_cores(), 1, 8)};

size_t current_core() {
#if defined(__linux__)
  return std::max(sched_getcpu(), 0);
#else
  return 0;
#endif
}

// One call of parallel_for. Its indices are cut into stripes. A thread begins with its core's
// stripe and then helps with the others, so that from pass to pass, and from a client's copy to its
// server's step, a part of a tensor tends to stay in one core's cache.
class Job {
 public:
  Job(const std::function<void(size_t)>& body, size_t count, size_t threads)
      : body_(body), count_(count), stripes_(std::clamp<size_t>(threads, 1, kMostStripes)) {}

  void work() {
    const size_t own = current_core();
    for (size_t turn = 0; turn < stripes_; ++turn) {
      const size_t stripe = (own + turn) % stripes_;
      const size_t begin = count_ * stripe / stripes_, end = count_ * (stripe + 1) / stripes_;
      for (size_t index; (index = begin + taken_[stripe]++) < end;) body_(index);
    }
  }

 private:
  static constexpr size_t kMostStripes = 8;

  const std::function<void(size_t)>& body_;
  const size_t count_, stripes_;
  std::atomic<size_t> taken_[kMostStripes] = {};
};

// The helper threads, which serve one Job at a time. Never destroyed: the threads are detached, and
// sleep through the process's exit.
class Pool {
 public:
  void run(Job& job, size_t helpers) {
    std::unique_lock turn(turn_, std::try_to_lock);
    if (!turn) return job.work();
    {
      std::lock_guard lock(mutex_);
      grow(helpers);
      job_ = &job;
      std::fegetenv(&environment_);
      helpers_wanted_ = helpers;
    }
    posted_.notify_all();
    job.work();
    {
      std::lock_guard lock(mutex_);
      helpers_wanted_ = 0;  // a helper that has not woken yet is not waited for
    }
    // Spin rather than sleep: each helper has at most one piece left.
    while (working_ > 0) std::this_thread::yield();
  }

 private:
  void grow(size_t helpers) {
    if (threads_ >= helpers) return;
    sigset_t all, before;  // signals belong to the interpreter's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (; threads_ < helpers; ++threads_) std::thread([this] { help(); }).detach();
    } catch (const std::exception&) {
      // No more threads to be had: those that exist do the work.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void help() {
    for (;;) {
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [this] { return helpers_wanted_ > 0; });
      --helpers_wanted_;
      ++working_;
      Job& job = *job_;
      std::fesetenv(&environment_);
      lock.unlock();
      job.work();
      --working_;
      // A step on rows is several short passes in a row, each of which would miss a sleeper.
      const auto until = std::chrono::steady_clock::now() + kLinger;
      while (helpers_wanted_ == 0 && std::chrono::steady_clock::now() < until) relax();
    }
  }

  std::mutex turn_;   // held by the caller being served
  std::mutex mutex_;  // guards the four fields below
  Job* job_ = nullptr;
  std::fenv_t environment_;                // the caller's floating-point mode, which helpers adopt
  std::atomic<size_t> helpers_wanted_{0};  // which a lingering helper reads without it
  size_t threads_ = 0;
  std::atomic<size_t> working_{0};
  std::condition_variable posted_;
};

Pool& pool() {
  // A forked child has none of the threads and may find the mutexes held, so it starts afresh.
  static Pool* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { new (&pool()) Pool; });
    return new Pool;
  }();
  return *instance;
}

}  // namespace

size_t num_threads() { return thread_limit; }

void set_num_threads(size_t count) { thread_limit = std::max<size_t>(count, 1); }

void parallel_for(size_t count, const std::function<void(size_t)>& body) {
  const size_t threads = std::min(count, num_threads());
  Job job(body, count, threads);
  threads > 1 ? pool().run(job, threads - 1) : job.work();
}

void Work::add(size_t count, size_t bytes_each) {
  constexpr size_t kMultiple = 1024;  // keeps every range's start on its tensor's alignment
  const size_t stride = count <= kMultiple
                            ? kMultiple  // spares small tensors the division
                            : std::max(kPieceBytes / bytes_each / kMultiple, size_t{1}) * kMultiple;
  for (size_t begin = 0; begin < count; begin += stride) {
    const size_t end = std::min(begin + stride, count);
    const size_t bytes = (end - begin) * bytes_each;
    if (piece_bytes_ > 0 && piece_bytes_ + bytes > kPieceBytes) {
      cuts_.push_back(ranges_.size());
      piece_bytes_ = 0;
    }
    ranges_.push_back({items_, begin, end});
    piece_bytes_ += bytes;
    bytes_ += bytes;
  }
  ++items_;
}

double Work::run(const std::function<double(size_t, size_t, size_t)>& body) const {
  const auto piece = [&](size_t index) {
    const size_t last = index < cuts_.size() ? cuts_[index] : ranges_.size();
    double sum = 0;
    for (size_t r = index ? cuts_[index - 1] : 0; r < last; ++r) {
      sum += body(ranges_[r].item, ranges_[r].begin, ranges_[r].end);
    }
    return sum;
  };
  const size_t pieces = cuts_.size() + 1;
  if (bytes_ < kParallelBytes) {
    double total = 0;
    for (size_t index = 0; index < pieces; ++index) total += piece(index);
    return total;
  }
  std::vector<double> sums(pieces);
  parallel_for(pieces, [&](size_t index) { sums[index] = piece(index); });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace gradpool
