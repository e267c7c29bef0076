// A team never waits for a thread that has not started its work. Each member has a seat, and runs
// that seat's shares if it is there in time; if not, another member takes them over. So a worker
// whose core is wanted by another process can leave the core to it.
#include "team.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A member that is awake has claimed its seat by this time.
constexpr auto kTakeOverAfter = 4us;
// A waiting member spins, then offers its core to others, then sleeps. Waking it takes tens of
// microseconds, which is little beside the longest wait.
constexpr auto kYieldAfter = 20us, kSleepAfter = 2000us;
// A thread that misses this much time has had to share its core.
constexpr auto kPreempted = 300us;
constexpr Index kMaxSeats = 1024;

// Threads do not survive a fork.
bool forked = false;
const int kForkSafe = pthread_atfork(nullptr, nullptr, [] { forked = true; });

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

#ifdef __linux__
int current_core() { return sched_getcpu(); }

// Moves this thread off those cores, if it has others, and leaves it free to come back.
void move_off(const std::vector<int>& cores) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  for (const int core : cores) CPU_CLR(core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
int current_core() { return -1; }
void move_off(const std::vector<int>&) {}
#endif

// How long to keep off busy cores. One preemption is chance; each that soon follows doubles it.
class Backoff {
 public:
  void preempted(Clock::time_point from, Clock::time_point to) {
    const bool again = from - until_ < 20ms;
    length_ = again ? std::clamp(2 * length_, 4ms, 256ms) : length_ / 4;
    until_ = to + length_;
  }
  Clock::time_point until() const { return until_; }

 private:
  std::chrono::milliseconds length_{};
  Clock::time_point until_;
};

// The launch under way. Numbers only rise, so a member that comes late can claim nothing.
struct Stage {
  std::uint64_t number : 48, seats : 16;  // no seats between jobs
};

class Team {
 public:
  explicit Team(Index size) : seats_(size) {}
  Index size() const { return seats_.size(); }

  void start(const Job& job, Index threads) {
    job_ = &job;
    threads_ = threads;
    seats_[0].core.store(current_core(), std::memory_order_relaxed);
    open(0);
  }

  // Works until the job is done.
  void join(Index seat) {
    seats_[seat].idle_since = Clock::now();
    for (Stage stage; (stage = stage_).seats;) take_part(seat, stage, false);
  }

  // A worker's whole life.
  void serve(Index seat) {
    while (!dismissed_) {
      find_own_core(seats_[seat]);
      while (take_part(seat, stage_, true) && !dismissed_) {
      }
      seats_[seat].core = -1;
      std::this_thread::sleep_until(seats_[seat].backoff.until());
    }
  }

  void dismiss() {
    dismissed_ = true;
    publish(0, size());
  }

  // Whether all members, and not just the first, wait for the end of a job.
  bool all_join = false;

 private:
  struct alignas(128) Seat {
    std::atomic<std::uint64_t> claimed = 0;  // the latest stage in which it was
    std::atomic<bool> asleep = false;
    std::atomic<int> core = -1;  // where its member was last seen, if that is awake
    std::mutex lock;
    std::condition_variable alarm;
    // Its own member's:
    Backoff backoff;
    Clock::time_point idle_since;
    bool took_over = false;  // in its latest stage
  };

  void open(std::size_t launch) {
    if (launch == job_->shares.size()) return publish(0, all_join ? size() : 1);
    const Index seats = std::min(job_->shares[launch], threads_);
    launch_ = launch;
    unfinished_.store(seats, std::memory_order_relaxed);
    publish(seats, seats);
  }

  void publish(Index seats, Index needed) {
    stage_ = Stage{stage_.load().number + 1u, std::uint64_t(seats)};
    if (!sleepers_) return;
    for (Seat& seat : std::span(seats_).first(needed)) {
      if (!seat.asleep || !seat.asleep.exchange(false)) continue;
      std::unique_lock(seat.lock).unlock();  // it is now waiting, or has yet to look at `asleep`
      seat.alarm.notify_one();
    }
  }

  // Runs a seat's shares, unless another member has claimed them.
  bool try_seat(Index seat, Stage stage) {
    auto& claimed = seats_[seat].claimed;
    std::uint64_t last = claimed;
    if (last >= stage.number || !claimed.compare_exchange_strong(last, stage.number)) return false;
    const Index shares = job_->shares[launch_];
    for (const Index share : Share{seat, Index(stage.seats)}.of(shares))
      job_->run(launch_, {share, shares});
    if (--unfinished_ == 0) open(launch_ + 1);
    return true;
  }

  bool take_over(Index seat, Stage stage) {
    bool any = false;
    for (Index step = 1; step <= Index(stage.seats); ++step)
      any |= try_seat((seat + step) % stage.seats, stage);
    return any;
  }

  // Linux may wake a thread on the core that woke it, and take a second to see that others idle.
  void find_own_core(Seat& mine) {
    std::vector<int> taken;
    for (const Seat& other : seats_)
      if (const int core = other.core; core >= 0) taken.push_back(core);
    if (std::ranges::count(taken, current_core())) move_off(taken);
    mine.core = current_core();
  }

  bool is_over(Stage stage) const { return stage_.load().number != stage.number || dismissed_; }

  // Does what is left to do in a stage, and waits for the next, unless it may leave a busy core.
  // Returns whether it has stayed on its core.
  bool take_part(Index seat, Stage stage, bool may_leave) {
    Seat& mine = seats_[seat];
    const bool worked = seat < Index(stage.seats) && try_seat(seat, stage);
    const auto arrived = Clock::now();
    if (worked) mine.idle_since = arrived;
    bool looked = false;
    for (auto now = arrived; !is_over(stage);) {
      if (!looked && ((worked && mine.took_over) || now - arrived > kTakeOverAfter)) {
        looked = true;
        if (stage.seats && (mine.took_over = take_over(seat, stage)))
          mine.idle_since = now = Clock::now();
      } else if (!looked || now - mine.idle_since < kYieldAfter) {
        relax();
      } else if (now - mine.idle_since < kSleepAfter && now >= mine.backoff.until()) {
        std::this_thread::yield();
      } else {
        sleep(mine, stage);
        return false;
      }
      const auto before = std::exchange(now, Clock::now());
      if (now - before > kPreempted) {
        mine.backoff.preempted(before, now);
        if (may_leave && looked) return false;
      }
    }
    return true;
  }

  void sleep(Seat& mine, Stage stage) {
    std::unique_lock held(mine.lock);
    mine.asleep = true;
    ++sleepers_;
    if (!is_over(stage)) mine.alarm.wait(held, [&] { return !mine.asleep; });
    mine.asleep = false;
    --sleepers_;
    mine.idle_since = Clock::now();
  }

  std::vector<Seat> seats_;
  // What waiting members read lies apart from what working members write.
  alignas(128) std::atomic<Stage> stage_{};
  std::atomic<bool> dismissed_ = false;
  const Job* job_ = nullptr;
  std::size_t launch_ = 0;
  Index threads_ = 0;
  alignas(128) std::atomic<Index> unfinished_ = 0, sleepers_ = 0;
};

// The workers of one calling thread. They end with it.
class OwnThreads {
 public:
  ~OwnThreads() { dismiss(); }

  void run(const Job& job, Index threads) {
    if (!team_ || team_->size() < threads) hire(threads);
    team_->start(job, threads);
    team_->join(0);
  }

 private:
  void hire(Index size) {
    dismiss();
    team_ = std::make_shared<Team>(size);
    try {
      for (Index seat = 1; seat < size; ++seat) std::thread(&Team::serve, team_, seat).detach();
    } catch (const std::system_error&) {  // the system allows no more; their seats are taken over
    }
  }

  void dismiss() {
    if (team_ && !forked) team_->dismiss();
  }

  std::shared_ptr<Team> team_;
};

// The OpenMP threads of another library, such as PyTorch. They spin for milliseconds after its ops,
// so threads of our own would have to compete with them.
class OpenMpThreads {
 public:
  // Declines if they are too many or too few, or on busy cores: OpenMP waits for every thread.
  bool try_run(const Job& job, Index threads) {
    const auto start = Clock::now();
    if (!is_loaded(start) || start < backoff_.until()) return false;
    const Index size = max_threads_();  // PyTorch takes one for each pair of hardware threads
    if (size == 1 || size > threads || 2 * size < threads) return false;
    if (!team_ || team_->size() != size) team_ = std::make_unique<Team>(size);
    team_->all_join = true;
    team_->start(job, size);
    parallel_(take_part, this, 0, 0);
    const auto end = Clock::now();
    if (end - start - working_ > kPreempted) backoff_.preempted(start, end);
    return true;
  }

 private:
  static void take_part(void* argument) {
    auto& self = *static_cast<OpenMpThreads*>(argument);
    const Index seat = self.thread_number_();
    const auto start = Clock::now();
    self.team_->join(seat);
    if (seat == 0) self.working_ = Clock::now() - start;
  }

  template <class Function>
  static bool find(Function*& function, const char* name) {
    return (function = reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name)));
  }

  // It may be imported at any time, but a search takes microseconds.
  bool is_loaded(Clock::time_point now) {
    if (!parallel_ && now > next_search_) {
      next_search_ = now + 10ms;
      if (find(max_threads_, "omp_get_max_threads") && find(thread_number_, "omp_get_thread_num"))
        find(parallel_, "GOMP_parallel");
    }
    return parallel_;
  }

  void (*parallel_)(void (*)(void*), void* argument, unsigned threads, unsigned flags) = nullptr;
  int (*max_threads_)() = nullptr, (*thread_number_)() = nullptr;
  Clock::time_point next_search_;
  Clock::duration working_{};
  Backoff backoff_;
  std::unique_ptr<Team> team_;
};

}  // namespace

void run_job(const Job& job, Index threads) {
  if (forked || threads == 1 || std::ranges::all_of(job.shares, [](Index n) { return n == 1; })) {
    for (std::size_t launch = 0; launch < job.shares.size(); ++launch)
      for (Index share = 0; share < job.shares[launch]; ++share)
        job.run(launch, {share, job.shares[launch]});
    return;
  }
  thread_local OpenMpThreads shared;
  thread_local OwnThreads own;
  threads = std::min(threads, kMaxSeats);
  if (!shared.try_run(job, threads)) own.run(job, threads);
}
