// The three passes of a convolution on Hopper's own instructions, as products A times B^T.
// Blocks    One to an SM, each taking tasks in turn. Two threads have TMA fill a ring of A and a
//           ring of B, running ahead into the next task; two warpgroups multiply and store.
// Tiles     A warpgroup sums 64 rows. Both share a tile of 128 rows. Tiles of 64 go to them in turn
//           (ping-pong), so that one multiplies while the other stores.
// Tasks     wgmma_images.cuh has forward and dgrad, and wgmma_filters.cuh has wgrad.
// Shared    A header, the stages of A, those of B, and each warpgroup's results.
// Requires  sm_90a, 16-bit types, and groups of a multiple of 8 channels and filters.
// Edges     TMA reads zeros outside a tensor, and so in the padding.
#include "wgmma_filters.cuh"
#include "wgmma_images.cuh"

// The block starts with 168 registers a thread, and the producers give up most of their own.
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;

// A resident A is loaded for the block's first task, and serves all of them.
template <class Task, WgmmaTile kTile>
struct Rings {
  using A = Ring<kTile.a_stages, Task::kABytes, kTile.resident>;
  using B = Ring<kTile.b_stages, Task::kBBytes>;
  static constexpr int kEnd = kHeaderBytes + A::kBytes + B::kBytes;

  struct Header {
    Warpgroup::Verdicts verdicts;
    typename A::Barriers a;
    typename B::Barriers b;
  };
  static_assert(sizeof(Header) <= kHeaderBytes);

  A a{shared + kHeaderBytes, reinterpret_cast<Header*>(shared)->a};
  B b{shared + kHeaderBytes + A::kBytes, reinterpret_cast<Header*>(shared)->b};
};

template <int kCount>
PYCNN_INLINE void pin_all(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) pin(sum);
}

// Each stage of B meets Task::kReuse stages of A. `issued()` follows the last product's start.
template <class Task, WgmmaTile kTile, class Issued>
PYCNN_INLINE void multiply(float (&sums)[kTile.cols / 2], Rings<Task, kTile>& rings, int loads,
                           int panel, Issued issued) {
#pragma unroll 1
  for (int load = 0; load < loads; ++load) {
    const char* b = rings.b.take();
#pragma unroll
    for (int use = 0; use < Task::kReuse; ++use) {
      const char* a = rings.a.take() + panel * (Task::kABytes / kTile.panels());
      pin_all(sums);
      wgmma_fence();
      Task::start(sums, a, b + use * Task::kTapBytes);
      wgmma_commit_group();
      wgmma_wait_group<1>();  // this step runs on, while the last one's stages are refilled
      if (load > 0 || use > 0) rings.a.release(2);
      if (load > 0 && use == 0) rings.b.release(2);
    }
  }
  issued();
  wgmma_wait_group<0>();
  pin_all(sums);
  if (loads > 0) rings.a.release(1);
  if (loads > 0) rings.b.release(1);
}

template <class Task, WgmmaTile kTile, class Args>
PYCNN_INLINE void consume(Rings<Task, kTile>& rings, const TensorMap& result, const Args& args,
                          int tasks, int warpgroup) {
  constexpr bool kPingPong = kTile.panels() == 1;
  const int panel = kPingPong ? 0 : warpgroup;
  const int first = blockIdx.x + (kPingPong ? warpgroup * gridDim.x : 0);
  if (first >= tasks) return;
  typename Task::Store store{shared + rings.kEnd + warpgroup * kTile.staged_bytes, result, panel};
  bool own = first == blockIdx.x;
  for (int number = blockIdx.x; number < tasks; number += gridDim.x, own ^= kPingPong) {
    const Task task(args, number, tasks);
    if (!own) {
      rings.a.skip(task.loads() * Task::kReuse), rings.b.skip(task.loads());
      continue;
    }
    float sums[kTile.cols / 2] = {};
    store.prepare(task);
    if (kPingPong && number != blockIdx.x) Warpgroup::await_turn();
    multiply(sums, rings, task.loads(), panel, [&] {
      if (kPingPong && number + gridDim.x < tasks) Warpgroup::pass_turn();
    });
    store.put(task, sums, number == first);
  }
  store.finish(Task(args, first, tasks));
}

// `a` maps w, or dy for wgrad, and `b` the image that the window slides over.
template <class T, class Index, Layer kLayer, WgmmaTile kTile>
__global__ void __launch_bounds__(3 * Warpgroup::kThreads, 1)
    conv_wgmma(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
               const __grid_constant__ TensorMap result, const Arguments<T, Index> args,
               int tasks) {
  using Conv = ConvGeometry<T, Index, kLayer>;
  using Task = Conditional<Conv::kWgrad, FilterTask<Conv, kTile>, ImageTask<Conv, kTile>>;
  constexpr int kWarps = Warpgroup::kThreads / kWarp;
  // From a shuffle, the compiler knows it to be uniform, and so keeps descriptors in such
  // registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarp, 0);

  Rings<Task, kTile> rings;
  if (threadIdx.x == 0) {
    prefetch_tensormap(a), prefetch_tensormap(b), prefetch_tensormap(result);
    rings.a.create(kTile.panels() * kWarps), rings.b.create(kTile.panels() * kWarps);
    fence_mbarrier_init();
  }
  __syncthreads();
  wait_for_earlier_kernels();  // nothing above touches what they write

  if (warp < 2 * kWarps) {
    setmaxnreg<kConsumerRegisters, true>();
    consume(rings, result, args, tasks, warp / kWarps);
  } else {
    setmaxnreg<kProducerRegisters, false>();
    if (warp == 2 * kWarps && elect_sync()) {
      for (int number = blockIdx.x; number < tasks; number += gridDim.x) {
        Task(args, number, tasks).load_a(rings.a, a);
        if (kTile.resident) break;
      }
    } else if (warp == 2 * kWarps + 1 && elect_sync()) {
      for (int number = blockIdx.x; number < tasks; number += gridDim.x)
        Task(args, number, tasks).load_b(rings.b, b);
    }
  }
}
