// The split-K reduction tree: combines many blocks' results within one launch, in a fixed order.
//
// The blocks are the leaves of a tree. Each stores its result and takes a ticket; the last of a
// node's children to arrive merges them all, in order, and climbs on. No block ever waits, and the
// bits do not depend on who arrives last.
#pragma once

#include "geometry.cuh"

// Calls visit(i) for each i below kCount. Thread t takes t, t + kThreads and so on.
template <int kThreads, int kCount, class Visit>
PYCNN_INLINE void block_strided_for(Visit visit) {
#pragma unroll 4
  for (int round = 0; round < ceil_div(kCount, kThreads); ++round) {
    const unsigned i = round * kThreads + threadIdx.x % kThreads;
    if (kCount % kThreads == 0 || i < kCount) visit(i);
  }
}

// How many items a thread reads in one round trip to L2; also the usual greatest fan-in.
constexpr int kItemsInFlight = 16;

template <class Item, int kCount, class Add>
PYCNN_INLINE Item sum_in_order(const Item (&items)[kCount], Add add) {
  Item sum = items[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) sum = add(sum, items[i]);
  return sum;
}

// items[i] = merge(slots[child * kCount + i] of all the children).
template <int kThreads, int kCount, int kFanIn, class Item, class Merge>
PYCNN_INLINE void merge_children(Item* items, const Item* slots, int children, Merge merge) {
  constexpr int kBatch =
      const_min(const_max(kItemsInFlight / kFanIn, 1), ceil_div(kCount, kThreads));
#pragma unroll 1
  for (int first = threadIdx.x % kThreads; first < kCount; first += kBatch * kThreads) {
    Item read[kBatch][kFanIn] = {};  // a missing child merges as nothing
#pragma unroll
    for (int i = 0; i < kBatch * kFanIn; ++i) {
      const int item = i / kFanIn, child = i % kFanIn;
      if (child < children) read[item][child] = slots[child * kCount + first + item * kThreads];
    }
#pragma unroll
    for (int item = 0; item < kBatch; ++item) items[first + item * kThreads] = merge(read[item]);
  }
}

// Merges kCount `items` in shared memory with those of the tree's other leaves. True in just one
// block, whose items then hold the total. Thread t touches items t, t + kThreads and so on;
// both counts are powers of two.
template <class ThreadGroup, int kCount, int kFanIn, class Item, class Merge>
PYCNN_INLINE bool tree_reduce(Item* items, const ReductionTrees& trees, int tree, int leaf,
                              Merge merge) {
  Item* slots =
      static_cast<Item*>(trees.slots) + 1LL * tree * (trees.leaves + trees.nodes) * kCount;
  int* tickets = trees.tickets + tree * trees.nodes;
  for (int level = trees.leaves; level > 1;) {
    Item* own = slots + 1LL * leaf * kCount;
    block_strided_for<ThreadGroup::kThreads, kCount>([&](unsigned i) { own[i] = items[i]; });
    const int parent = unsigned(leaf) / kFanIn, children = min(kFanIn, level - parent * kFanIn);
    if (!last_block_done<ThreadGroup>(tickets + parent, children)) return false;
    merge_children<ThreadGroup::kThreads, kCount, kFanIn>(
        items, own - (leaf - parent * kFanIn) * kCount, children, merge);
    slots += 1LL * level * kCount;
    level = ceil_div(level, kFanIn);
    tickets += level;
    leaf = parent;
  }
  return true;
}
