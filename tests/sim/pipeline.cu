// c = a b^T for a of 64 x 64*steps and b of 8 x 64*steps halves, with everything that Hopper's
// kernels use: a TMA producer warp, a consumer warpgroup, two stages, and a TMA store.
// The tests break it one line at a time.

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

#define MAP const __grid_constant__ TensorMap

#define PTX(text, ...) asm volatile(text::__VA_ARGS__ : "memory")

__device__ unsigned shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ void init(long long& barrier, int count) {
  PTX("mbarrier.init.shared.b64 [%0], %1;", "r"(shared(&barrier)), "r"(count));
}
__device__ void arrive(long long& barrier) {
  PTX("mbarrier.arrive.shared.b64 _, [%0];", "r"(shared(&barrier)));
}
__device__ void expect(long long& barrier, int bytes) {
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", "r"(shared(&barrier)), "r"(bytes));
}
__device__ void wait(long long& barrier, int parity) {
  PTX("{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}",
      "r"(shared(&barrier)), "r"(parity));
}
__device__ void load(void* tile, const TensorMap& map, int column, long long& barrier) {
  PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, 0}], [%3];",
      "r"(shared(tile)), "l"(&map), "r"(column), "r"(shared(&barrier)));
}
__device__ void store(const TensorMap& map, const void* tile) {
  PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {0, 0}], [%1];", "l"(&map),
      "r"(shared(tile)));
}
__device__ void multiply(float4& sums, const void* a, const void* b) {
  constexpr auto kSwizzled = 1ull << 62 | 64ull << 32;
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "l"(kSwizzled | shared(a) >> 4), "l"(kSwizzled | shared(b) >> 4));
}
// Keeps the compiler from moving uses of the sums across a fence or a wait.
__device__ void pin(float4& sums) {
  asm volatile("" : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)::"memory");
}

extern "C" __global__ void k(MAP a, MAP b, MAP c, int steps) {
  __shared__ alignas(1024) short a_tiles[2][64 * 64], b_tiles[2][8 * 64];
  __shared__ alignas(128) float2 c_tile[64][4];
  __shared__ long long full[2], empty[2];
  const int t = threadIdx.x;
  if (t == 0) {
    for (int stage = 0; stage < 2; ++stage) init(full[stage], 1), init(empty[stage], 4);
    PTX("fence.mbarrier_init.release.cluster;");
  }
  __syncthreads();

  if (t == 128) {
    for (int step = 0; step < steps; ++step) {
      const int stage = step % 2;
      wait(empty[stage], step / 2 % 2 ^ 1);
      expect(full[stage], 72 * 128);
      load(a_tiles[stage], a, 64 * step, full[stage]);
      load(b_tiles[stage], b, 64 * step, full[stage]);
    }
  } else if (t < 128) {
    float4 sums = {};
    for (int step = 0; step < steps; ++step) {
      const int stage = step % 2;
      wait(full[stage], step / 2 % 2);
      pin(sums);
      PTX("wgmma.fence.sync.aligned;");
      for (int k = 0; k < 64; k += 16) multiply(sums, a_tiles[stage] + k, b_tiles[stage] + k);
      PTX("wgmma.commit_group.sync.aligned;");
      PTX("wgmma.wait_group.sync.aligned 1;");
      if (step > 0 && t % 32 == 0) arrive(empty[stage ^ 1]);
    }
    PTX("wgmma.wait_group.sync.aligned 0;");
    pin(sums);
    const int row = t / 32 * 16 + t % 32 / 4;
    c_tile[row][t % 4] = {sums.x, sums.y};
    c_tile[row + 8][t % 4] = {sums.z, sums.w};
    PTX("fence.proxy.async;");
    PTX("bar.sync 1, 128;");
    if (t == 0) {
      store(c, c_tile);
      PTX("cp.async.bulk.commit_group;");
      PTX("cp.async.bulk.wait_group.read 0;");
    }
  }
}
