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

// ---- From sm_80 on ----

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

// Rounds a float's bits to nearest. Tensor cores would truncate, which shrinks every product.
PYCNN_INLINE unsigned cvt_tf32(unsigned bits) {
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
  if constexpr (kSame<T, half>)
    PYCNN_MMA("m16n8k16", "f16");
  else if constexpr (kSame<T, bfloat16>)
    PYCNN_MMA("m16n8k16", "bf16");
  else
    PYCNN_MMA("m16n8k8", "tf32");
#undef PYCNN_MMA
}
