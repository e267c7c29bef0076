#include "memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <new>
#include <optional>
#include <unordered_map>
#include <vector>

#include "../cpu/kernel.h"

// AddressSanitizer has to be told which parts of a pooled block are in use.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace {

constexpr std::size_t kCacheLine = 64, kHugePage = 2 << 20;
// Idle memory may reach this much, or the most that was ever in use, before it is given back.
constexpr std::size_t kIdleAllowance = 256 << 20;

// Eight sizes to each doubling let similar requests share blocks. Pages never touched cost nothing.
std::size_t size_class(std::size_t size) {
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

struct ThreadScratch {
  struct Slot {
    std::optional<Block> block;
    std::size_t size = 0;
  };
  std::deque<Slot> slots;
  std::size_t lent = 0;
};

thread_local ThreadScratch thread_scratch;

}  // namespace

Block::Block(std::size_t size) : size_(size_class(size)) {
  const std::lock_guard held(pool.lock);
  data_ = pool.take(size_);
  limit(size);
}

Block::~Block() {
  const std::lock_guard held(pool.lock);
  limit(0);
  pool.give(data_, size_);
}

void Block::limit([[maybe_unused]] std::size_t size) const {
  ASAN_POISON_MEMORY_REGION(data_, size_);
  ASAN_UNPOISON_MEMORY_REGION(data_, size);
}

Scratch::Scratch() : first_block_(thread_scratch.lent) {}

Scratch::~Scratch() { thread_scratch.lent = first_block_; }

void* Scratch::take_bytes(std::size_t size) {
  auto& [slots, lent] = thread_scratch;
  auto& slot = lent < slots.size() ? slots[lent] : slots.emplace_back();
  if (!slot.block || slot.size < size) {
    slot.block.emplace(size);
    slot.size = size;
  }
  ++lent;
  slot.block->limit(size);
  return slot.block->data();
}
