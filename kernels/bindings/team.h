// The threads that run a CPU program.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "../cpu/kernel.h"

// Launches in order, each cut into shares. Results depend on the shares, not on who runs them.
struct Job {
  std::span<const Index> shares;                       // how many each launch has
  std::function<void(std::size_t launch, Share)> run;  // must not throw
};

// Runs each launch to its end before the next, on at most `threads` threads, this one included.
void run_job(const Job& job, Index threads);
