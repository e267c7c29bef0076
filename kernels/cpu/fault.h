// The record of the first index that was out of range.
#pragma once

#include "kernel.h"

struct Fault {
  Index bound, index;

  // Whether the index is in range; if not, it is recorded for the host to raise.
  bool in_range(Index candidate, Index limit) {
    if (candidate >= 0 && candidate < limit) return true;
    if (__sync_bool_compare_and_swap(&bound, 0, limit)) index = candidate;
    return false;
  }
};
