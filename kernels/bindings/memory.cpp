#include "memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <list>
#include <memory>
#include <mutex>
#include <new>
#include <unordered_map>
#include <utility>
#include <vector>

#include "../cpu/kernel.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace {

constexpr std::size_t kCacheLine = 64, kHugePage = 2 << 20;
// Beyond any machine's memory, and small enough to be rounded up without overflow.
constexpr std::size_t kMaxSize = std::size_t(1) << 60;
// Idle memory may reach this much, or the most that was ever in use, before it is given back.
constexpr std::size_t kIdleAllowance = 256 << 20;

// AddressSanitizer has to be told that only the first `used` bytes of reused memory may be touched.
void mark_in_use([[maybe_unused]] std::byte* data, [[maybe_unused]] std::size_t used,
                 [[maybe_unused]] std::size_t size) {
#ifdef __SANITIZE_ADDRESS__
  ASAN_POISON_MEMORY_REGION(data, size);
  ASAN_UNPOISON_MEMORY_REGION(data, used);
#endif
}

// Eight sizes to each doubling let similar requests share blocks. Pages never touched cost nothing.
std::size_t size_class(std::size_t size) {
  if (size > kMaxSize) throw std::bad_alloc();
  return round_up(std::max(size, kCacheLine), std::max(kCacheLine, std::bit_floor(size) / 8));
}

std::byte* from_system(std::size_t size) {
  void* data = nullptr;
  if (posix_memalign(&data, size < kHugePage ? kCacheLine : kHugePage, size)) return nullptr;
#ifdef MADV_HUGEPAGE
  if (size >= kHugePage) madvise(data, size / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return static_cast<std::byte*>(data);
}

struct Pool {
  std::mutex lock;
  std::unordered_map<std::size_t, std::vector<std::byte*>> idle;
  std::size_t idle_bytes = 0, used_bytes = 0, peak_bytes = 0;

  void release_idle() {
    for (const auto& [size, blocks] : idle) std::ranges::for_each(blocks, std::free);
    idle.clear();
    idle_bytes = 0;
  }

  std::byte* take(std::size_t size) {
    std::byte* data = nullptr;
    if (auto& blocks = idle[size]; !blocks.empty()) {
      data = blocks.back();
      blocks.pop_back();
      idle_bytes -= size;
    } else if (idle_bytes > std::max(kIdleAllowance, peak_bytes) || !(data = from_system(size))) {
      release_idle();
      if (!(data = from_system(size))) throw std::bad_alloc();
    }
    peak_bytes = std::max(peak_bytes, used_bytes += size);
    return data;
  }

  void give(std::byte* data, std::size_t size) {
    idle[size].push_back(data);
    idle_bytes += size;
    used_bytes -= size;
  }
};

// Never destroyed, as tensors and threads can outlive static objects.
Pool& pool = *new Pool;

// A forked child must not inherit the lock from a thread that it does not have.
const int kForkSafe = pthread_atfork([] { pool.lock.lock(); }, [] { pool.lock.unlock(); },
                                     [] { pool.lock.unlock(); });

// A stack, so that one kernel after another uses the same cached lines. Pages that no kernel has
// reached cost nothing, and the rare request that does not fit goes to the pool.
struct ThreadScratch {
  static constexpr std::size_t kSize = 16 << 20;
  struct alignas(kCacheLine) Stack {
    std::byte bytes[kSize];
  };
  std::unique_ptr<Stack> stack{new Stack};
  std::size_t used = 0;
  std::list<Block> overflow;
};

thread_local ThreadScratch thread_scratch;

}  // namespace

Block::Block(std::size_t size) : size_(size_class(size)) {
  const std::lock_guard held(pool.lock);
  data_ = pool.take(size_);
  mark_in_use(data_, size, size_);
}

Block::~Block() {
  const std::lock_guard held(pool.lock);
  mark_in_use(data_, 0, size_);
  pool.give(data_, size_);
}

Scratch::Scratch()
    : used_before_(thread_scratch.used), overflow_before_(thread_scratch.overflow.size()) {}

Scratch::~Scratch() {
  auto& [stack, used, overflow] = thread_scratch;
  used = used_before_;
  while (overflow.size() > overflow_before_) overflow.pop_back();
}

void* Scratch::take_bytes(std::size_t size) {
  auto& [stack, used, overflow] = thread_scratch;
  const std::size_t taken = round_up(std::min(size, kMaxSize), kCacheLine) + kCacheLine;
  if (taken > ThreadScratch::kSize - used) return overflow.emplace_back(size).data();
  std::byte* data = stack->bytes + std::exchange(used, used + taken);
  mark_in_use(data, size, taken);
  return data;
}
