// The PTX instructions that C++ cannot express, one function each and named after it.
#pragma once

#include "prelude.cuh"

PYCNN_INLINE unsigned shared_address(const void* pointer) {
  return unsigned(__cvta_generic_to_shared(pointer));
}

// The same number, but hidden from the optimiser. Else it merges a loop's constant terms with its
// varying ones, and computes them all again in every step.
template <class Integer>
PYCNN_INLINE Integer opaque(Integer value) {
  if constexpr (sizeof(Integer) == 4)
    asm("" : "+r"(value));
  else
    asm("" : "+l"(value));
  return value;
}

// Picks four of a word's bytes, by the nibbles of `selector`; 8 + i spreads the sign of byte i.
PYCNN_INLINE unsigned prmt(unsigned word, unsigned selector) {
  unsigned picked;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(picked) : "r"(word), "r"(selector));
  return picked;
}

// Loads four matrices of 8 rows x 16 bytes. Lanes 8i to 8i + 7 address the rows of matrix i.
template <bool kTransposed>
PYCNN_INLINE uint4 ldmatrix_x4(const void* row) {
  uint4 m;
  if constexpr (kTransposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
  return m;
}

// sums (16 x 8) += a (16 x 8) times the transpose of b (8 x 8), from float16.
PYCNN_INLINE void mma_sync_m16n8k8(float (&sums)[4], uint2 a, unsigned b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(b));
}

// ---- From sm_80 on, but for mma_sync<half> ----

// Starts a 16-byte global-to-shared copy, or writes zeros if !inside: padding needs no branch.
// Other threads may read `to` only after this one commits and waits, and a barrier follows.
template <bool kThroughL1>
PYCNN_INLINE void cp_async(void* to, const void* from, bool inside) {
  const unsigned address = shared_address(to), bytes = inside ? 16 : 0;
  if constexpr (kThroughL1)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(bytes)
                 : "memory");
  else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(bytes)
                 : "memory");
}

PYCNN_INLINE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest kPending groups.
template <int kPending>
PYCNN_INLINE void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Rounds a float's bits to nearest. Tensor cores would truncate, which shrinks every product.
PYCNN_INLINE unsigned cvt_tf32(unsigned bits) {
  if constexpr (__CUDA_ARCH__ >= 900)  // one instruction, where cvt.rna takes three
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// sums (16 x 8) += a (16 x 32 bytes) times the transpose of b (8 x 32 bytes). A float is TF32.
template <class T>
PYCNN_INLINE void mma_sync(float (&sums)[4], uint4 a, uint2 b) {
#define PYCNN_MMA(shape, type)                                                   \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type           \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (kSame<T, half> && __CUDA_ARCH__ < 800) {  // Turing takes half of K at a time
    mma_sync_m16n8k8(sums, {a.x, a.y}, b.x);
    mma_sync_m16n8k8(sums, {a.z, a.w}, b.y);
  } else if constexpr (kSame<T, half>) {
    PYCNN_MMA("m16n8k16", "f16");
  } else if constexpr (kSame<T, bfloat16>) {
    PYCNN_MMA("m16n8k16", "bf16");
  } else {
    PYCNN_MMA("m16n8k8", "tf32");
  }
#undef PYCNN_MMA
}

// ---- On sm_90a ----

// Waits at the barrier of that number, which is for kThreads threads.
template <int kThreads>
PYCNN_INLINE void bar_sync(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// Counts among them, but does not wait.
template <int kThreads>
PYCNN_INLINE void bar_arrive(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// True for one lane of the warp. The compiler then knows that what follows is uniform.
PYCNN_INLINE bool elect_sync() {
  unsigned elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Stores two matrices of 8 rows x 16 bytes, transposed. Lanes 8i to 8i + 7 address those rows.
PYCNN_INLINE void stmatrix_x2_trans(void* row, uint2 m) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(shared_address(row)),
      "r"(m.x), "r"(m.y)
      : "memory");
}

PYCNN_INLINE void prefetch_l2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(line)));
}

// Gives each thread of the warpgroup kCount registers, out of those that the block started with.
template <int kCount, bool kMore>
PYCNN_INLINE void setmaxnreg() {
  if constexpr (kMore)
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
  else
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

PYCNN_INLINE long long globaltimer() {
  long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

// A barrier in shared memory. A phase ends once its arrivals and the bytes they announced are in.
using Mbarrier = unsigned long long;

PYCNN_INLINE void mbarrier_init(Mbarrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals)
               : "memory");
}

// Shows this thread's `mbarrier_init`s to TMA.
PYCNN_INLINE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

PYCNN_INLINE void mbarrier_arrive(Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

PYCNN_INLINE void mbarrier_arrive_expect_tx(Mbarrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(bytes)
               : "memory");
}

// Whether the latest phase of that parity has ended. It may first sleep for a short while.
PYCNN_INLINE bool mbarrier_try_wait(Mbarrier& barrier, int parity) {
  unsigned ended;
  asm volatile(
      "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
      : "=r"(ended)
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
  return ended;
}

// The driver's description of a tensor and of a box in it. It must be a __grid_constant__.
struct alignas(64) TensorMap {
  unsigned long long words[16];
};

PYCNN_INLINE void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Starts to copy the box at these coordinates, innermost first, with zeros for what lies outside
// the tensor. The whole box's bytes are credited to the barrier as they land.
PYCNN_INLINE void cp_async_bulk_tensor(void* to, const TensorMap& map, const int (&at)[5],
                                       Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(to)),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
      "r"(shared_address(&barrier))
      : "memory");
}

// Shows this thread's stores in shared memory to TMA.
PYCNN_INLINE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Starts to store a box, but for what lies outside the tensor.
PYCNN_INLINE void cp_async_bulk_tensor(const TensorMap& map, const int (&at)[5], const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::
          "l"(&map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(shared_address(from))
      : "memory");
}

PYCNN_INLINE void cp_async_bulk_commit_group() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this thread's committed stores have read their boxes.
PYCNN_INLINE void cp_async_bulk_wait_group_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Comes between ordinary use of the sums' registers and a wgmma.
PYCNN_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

PYCNN_INLINE void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the warp's latest kPending groups.
template <int kPending>
PYCNN_INLINE void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a register's uses across a fence or a wait.
PYCNN_INLINE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// Starts sums (64 x 2 kCount) += a (64 x 16) times the transpose of b, both given as descriptors of
// shared memory. An operand that is not K-major has its lines across K.
template <class T, bool kAKMajor, bool kBKMajor, int kCount>
PYCNN_INLINE void wgmma_mma_async(float (&sums)[kCount], unsigned long long a,
                                  unsigned long long b) {
  static_assert(kCount % 4 == 0 && kCount <= 128);
  // An asm statement names each register, so there is one for every width. PYCNN_WIDTHS takes the
  // operands so far and the numbers that are left; the first four extend those of the next width.
  // clang-format off
#define PYCNN_LIST(...) __VA_ARGS__
#define PYCNN_WGMMA(type, text, operands, i, j, k, l, m) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n%" #m "k16.f32." type "." type " {" text \
               "}, %" #i ", %" #j ", 1, 1, 1, %" #k ", %" #l ";" : PYCNN_LIST operands \
               : "l"(a), "l"(b), "n"(int(!kAKMajor)), "n"(int(!kBKMajor)), "n"(2 * kCount))
#define PYCNN_WIDTHS(text, operands, i, j, k, l, m, ...) \
  if constexpr (kCount == i && kSame<T, half>) PYCNN_WGMMA("f16", text, operands, i, j, k, l, m); \
  else if constexpr (kCount == i) PYCNN_WGMMA("bf16", text, operands, i, j, k, l, m); \
  __VA_OPT__(PYCNN_NEXT PYCNN_LATER (text ",%" #i ",%" #j ",%" #k ",%" #l, (PYCNN_LIST operands, \
             "+f"(sums[i]), "+f"(sums[j]), "+f"(sums[k]), "+f"(sums[l])), m, __VA_ARGS__))
  // A macro cannot call itself, but it can leave a call for the next of 32 scans.
#define PYCNN_NEXT() PYCNN_WIDTHS
#define PYCNN_LATER ()
#define PYCNN_SCAN(...) __VA_ARGS__
#define PYCNN_SCAN_4(...) PYCNN_SCAN(PYCNN_SCAN(PYCNN_SCAN(__VA_ARGS__)))
#define PYCNN_SCAN_13(...) PYCNN_SCAN_4(PYCNN_SCAN_4(PYCNN_SCAN_4(__VA_ARGS__)))
  PYCNN_SCAN_13(PYCNN_SCAN_13(PYCNN_SCAN_13(PYCNN_WIDTHS(
      "%0,%1,%2,%3", ("+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])),
      4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28,
      29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50, 51,
      52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67, 68, 69, 70, 71, 72, 73, 74,
      75, 76, 77, 78, 79, 80, 81, 82, 83, 84, 85, 86, 87, 88, 89, 90, 91, 92, 93, 94, 95, 96, 97,
      98, 99, 100, 101, 102, 103, 104, 105, 106, 107, 108, 109, 110, 111, 112, 113, 114, 115, 116,
      117, 118, 119, 120, 121, 122, 123, 124, 125, 126, 127, 128, 129, 130, 131, 132))))
  // clang-format on
}
