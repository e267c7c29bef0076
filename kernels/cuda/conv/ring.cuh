// A ring of stages in shared memory, which TMA fills and consumer warps drain.
#pragma once

#include "../ptx.cuh"

// Waits for a phase, but not for ever: a fault ends the kernel with an error, not a hung card.
PYCNN_INLINE void await_phase(Mbarrier& barrier, int parity) {
  constexpr long long kMaxNanoseconds = 10'000'000'000;
  if (mbarrier_try_wait(barrier, parity)) return;
  const long long start = globaltimer();  // signed, in case the driver sets the clock back
  while (!mbarrier_try_wait(barrier, parity)) {
    if (globaltimer() - start > kMaxNanoseconds) __trap();
  }
}

// Each thread has its own copy, which follows the stages round from tile to tile.
// A resident ring is filled once, and then only read.
template <int kStages, int kStageBytes, bool kResident = false>
class Ring {
 public:
  static constexpr int kBytes = kStages * kStageBytes;

  struct Barriers {
    Mbarrier full[kStages], empty[kStages];
  };

  PYCNN_INLINE Ring(char* stages, Barriers& barriers) : stages(stages), barriers(barriers) {}

  // For one thread, before any other use.
  PYCNN_INLINE void create(int consumer_warps) const {
    for (int i = 0; i < kStages; ++i) {
      mbarrier_init(barriers.full[i], 1);
      mbarrier_init(barriers.empty[i], consumer_warps);
    }
  }

  // For the producer: `copy(stage, barrier)` must start copies of the whole stage.
  template <class Copy>
  PYCNN_INLINE void fill(Copy copy) {
    await_phase(barriers.empty[stage], parity ^ 1);  // passes at once on the first round
    mbarrier_arrive_expect_tx(barriers.full[stage], kStageBytes);
    copy(stages + stage * kStageBytes, barriers.full[stage]);
    advance();
  }

  // For consumers: the next stage, once it has landed.
  PYCNN_INLINE const char* take() {
    await_phase(barriers.full[stage], parity);
    const char* taken = stages + stage * kStageBytes;
    advance();
    return taken;
  }

  // Passes over stages that other consumers take.
  PYCNN_INLINE void skip(unsigned count) {
    if (!kResident) parity ^= (stage + count) / kStages % 2;
    stage = (stage + count) % kStages;
  }

  // Hands back the stage that this warp took `age` takes ago, the latest being 1.
  PYCNN_INLINE void release(int age) {
    const int old = stage < age ? stage - age + kStages : stage - age;
    if (!kResident && threadIdx.x % kWarp == 0) mbarrier_arrive(barriers.empty[old]);
  }

 private:
  char* stages;
  Barriers& barriers;
  int stage = 0, parity = 0;

  PYCNN_INLINE void advance() {
    if (++stage == kStages) stage = 0, parity ^= !kResident;
  }
};
