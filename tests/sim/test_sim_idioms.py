"""Correct kernels pass every check and give the right answer."""

import weakref

import numpy as np
import pytest
from sim_support import kernel, run

from pycnn import sim


def integers(count):
    return np.random.default_rng(count).integers(-99, 99, count, np.int32)


def test_grid_stride_loop_in_place():
    x = integers(1000)
    expected = 2 * x
    body = "for (int j = i; j < n; j += gridDim.x * blockDim.x) y[j] = 2 * x[j];"
    run("const int* x, int* y, int n", body, x, x, np.int32(x.size), grid=3, block=50)
    np.testing.assert_array_equal(x, expected)


def test_three_dimensional_indices():
    out = np.zeros((2, 3, 4, 3, 2, 5), np.int32)
    body = """int b = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      int j = ((b * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + t;
      out[j] = j;"""
    run("int* out", body, out, grid=(4, 3, 2), block=(5, 2, 3))
    np.testing.assert_array_equal(out.ravel(), np.arange(out.size))


def test_seventy_thousand_blocks():
    out = np.zeros(70_000, np.int32)
    run("int* out", "if (t == 0) out[blockIdx.x] = blockIdx.x;", out, grid=out.size, block=32)
    np.testing.assert_array_equal(out, np.arange(out.size))


def test_divergent_loops_keep_each_threads_values():
    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    out = np.zeros(128, np.int32)
    body = "int s = 0; for (int n = i + 1; n != 1; ++s) n = n % 2 ? 3 * n + 1 : n / 2; out[i] = s;"
    run("int* out", body, out, grid=2)
    assert out.tolist() == [collatz(n + 1) for n in range(128)]


def test_tree_reduction_through_static_and_dynamic_shared_memory():
    x, out = integers(192), np.zeros(3, np.int32)
    body = """__shared__ int a[64]; extern __shared__ int b[];
      a[t] = x[i]; __syncthreads(); b[t] = a[63 - t]; __syncthreads();
      if (t >= 32) return;
      for (int d = 32; d; d /= 2) { if (t < d) b[t] += b[t + d]; __syncwarp(); }
      if (t == 0) out[blockIdx.x] = b[0];"""
    run("const int* x, int* out", body, x, out, grid=3, shared_bytes=256)
    np.testing.assert_array_equal(out, x.reshape(3, 64).sum(axis=1))


def test_threads_may_return_before_a_barrier():
    out = np.zeros(80, np.int32)
    body = """__shared__ int s[40]; if (t >= 40) return;
      s[t] = t; __syncthreads(); out[blockIdx.x * 40 + t] = s[39 - t];"""
    run("int* out", body, out, grid=2)
    assert out.tolist() == list(range(39, -1, -1)) * 2


def test_blocks_may_pass_different_numbers_of_barriers():
    out = np.zeros((4, 64), np.int32)
    body = """__shared__ int s[64]; int v = t;
      for (int j = 0; j < blockIdx.x; ++j) {
        s[t] = v; __syncthreads(); v = s[(t + 1) % 64]; __syncthreads(); }
      out[i] = v;"""
    run("int* out", body, out, grid=4)
    np.testing.assert_array_equal(out, (np.arange(64) + np.arange(4)[:, None]) % 64)


def test_warp_and_block_collectives():
    x = integers(64)
    lane, warps = np.arange(64) % 32, x.reshape(2, 32)
    t = np.arange(64)
    cases = {
        "__shfl_xor_sync(~0u, v, 5)": x[t ^ 5],
        "__shfl_down_sync(~0u, v, 3)": x[np.where(lane < 29, t + 3, t)],
        "__shfl_up_sync(~0u, v, 2, 8)": x[np.where(t % 8 >= 2, t - 2, t)],
        "__shfl_sync(~0u, v, 3, 16)": x[t // 16 * 16 + 3],
        "t & 16 ? __shfl_xor_sync(0xffff0000, v, 1) : 0": np.where(t & 16, x[t ^ 1], 0),
        "__popc(__ballot_sync(~0u, v > 0))": (warps > 0).sum(axis=1).repeat(32),
        "__any_sync(~0u, t == 40)": t >= 32,
        "__all_sync(~0u, t != 40)": t < 32,
        "__reduce_max_sync(~0u, v)": warps.max(axis=1).repeat(32),
        "__reduce_add_sync(~0u, v)": warps.sum(axis=1).repeat(32),
        "__match_any_sync(~0u, t / 4) >> (t & 28)": 15,
        "__syncthreads_count(v > 0)": (x > 0).sum(),
        "__syncthreads_or(t == 9)": 1,
        "__syncthreads_and(t != 9)": 0,
    }
    stores = "".join(f"out[{64 * row} + t] = {text};\n" for row, text in enumerate(cases))
    out = np.zeros((len(cases), 64), np.int32)
    run("const int* x, int* out", f"int v = x[t];\n{stores}", x, out)
    for (text, expected), got in zip(cases.items(), out, strict=True):
        np.testing.assert_array_equal(got, expected, err_msg=text)


def test_one_warp_hands_data_to_another_through_a_named_barrier():
    body = """__shared__ int s[32];
      if (t >= 32) { s[t - 32] = i; asm volatile("bar.arrive 3, 64;" ::: "memory"); }
      else { asm volatile("bar.sync 3, 64;" ::: "memory"); out[blockIdx.x * 32 + t] = s[t]; }"""
    out = np.zeros(64, np.int32)
    run("int* out", body, out, grid=2)
    assert out.tolist() == [*range(32, 64), *range(96, 128)]


def test_atomics():
    x, totals, bins = integers(192), np.zeros(5, np.int32), np.zeros(8, np.int32)
    body = """__shared__ int s[8]; if (t < 8) s[t] = 0; __syncthreads();
      atomicAdd(s + (x[i] & 7), 1); __syncthreads(); if (t < 8) atomicAdd(bins + t, s[t]);
      atomicMax(totals, x[i]); atomicMin(totals + 1, x[i]); atomicXor(totals + 2, x[i]);
      atomicInc((unsigned*)totals + 3, 99);
      for (int old = 0, seen; (seen = atomicCAS(totals + 4, old, old + 2)) != old;) old = seen;"""
    run("const int* x, int* totals, int* bins", body, x, totals, bins, grid=3)
    assert totals.tolist() == [x.max(), x.min(), np.bitwise_xor.reduce(x), 92, 384]
    np.testing.assert_array_equal(bins, np.bincount(x & 7))


def test_threads_may_store_the_same_value():
    flag = np.zeros(1, np.int32)
    run("int* flag", "if (t % 3) *flag = 7;", flag, grid=2)
    assert flag[0] == 7


@pytest.mark.parametrize(
    ("fence", "grid", "block"), [("__threadfence", 2, 32), ("__threadfence_block", 1, 64)]
)
def test_a_thread_may_spin_until_another_signals(fence, grid, block):
    data, flag = np.zeros(2, np.int32), np.zeros(1, np.int32)
    body = f"""if (t % 32) return;
      if (i == 0) {{ while (!*flag) {{}} {fence}(); data[1] = data[0]; }}
      else {{ data[0] = 5; {fence}(); *flag = 1; }}"""
    run("int* data, volatile int* flag", body, data, flag, grid=grid, block=block)
    assert data.tolist() == [5, 5]


def test_local_memory_tables_and_calls():
    prelude = """__constant__ short squares[4] = {0, 1, -4, 9};
      __device__ float halves[3] = {0.5f, 1.5f, 2.5f};
      __device__ __noinline__ int pick(const int* from, int j) { return j < 0 ? 0 : from[j]; }"""
    body = """int own[9]; for (int j = 0; j < 9; ++j) own[j] = j * t;
      __shared__ int s[64]; s[t] = t; __syncthreads();
      out[t] = pick(own, t % 9) + pick(t & 1 ? s : own, t % 5 - 1) + squares[t % 4]
               + int(2 * halves[t % 3]);"""
    out = np.zeros(64, np.int32)
    run("int* out", body, out, prelude=prelude)
    t = np.arange(64)
    second = np.maximum(t % 5 - 1, 0) * np.where(t & 1, 1, t)
    tables = np.array([0, 1, -4, 9])[t % 4] + 2 * (t % 3) + 1
    np.testing.assert_array_equal(out, t % 9 * t + second + tables)


@pytest.mark.parametrize("qualifier", ["const __grid_constant__", ""])
def test_pointer_table_in_a_struct(qualifier):
    buffers = [sim.Allocation(4 * 16) for _ in range(4)]
    table = np.zeros((), np.dtype([("scale", "i4", 4), ("rows", "u8", 4)], align=True))
    table["scale"], table["rows"] = [1, 2, 3, 4], [buffer.address for buffer in buffers]
    prelude = "struct Table { int scale[4]; int* rows[4]; };"
    body = "table.rows[t % 4][t / 4] = t * table.scale[t % 4];"
    run(f"{qualifier} Table table", body, table[()], prelude=prelude)
    for row, buffer in enumerate(buffers):
        assert buffer.read().view(np.int32).tolist() == [t * (row + 1) for t in range(row, 64, 4)]


def test_an_allocation_keeps_its_contents_between_launches():
    ptx = kernel("const int* x, int* y", "y[t] = x ? x[t] + 1 : t;")
    memory = sim.Allocation(1024)
    sim.launch(ptx, "k", 1, 64, [None, memory[:256]])
    sim.launch(ptx, "k", 1, 64, [np.uint64(memory.address), memory[256:512]])
    assert memory.read()[256:512].view(np.int32).tolist() == list(range(1, 65))
    assert (memory.read()[512:] == 0xFF).all()
    assert (memory.address % 256, memory[20:40].address % 256) == (0, 20)
    assert sim.Allocation.spanning(memory.address + 260, 4).read().view(np.int32) == 2


def test_a_launch_keeps_no_memory_alive():
    memory = sim.Allocation(256)
    storage = weakref.ref(memory.storage)
    counts = run("int* y", "y[t] = t;", memory)
    del memory
    assert storage() is None and counts.instructions


def test_views_of_one_array_alias():
    x = np.arange(128, dtype=np.int32)
    run("const int* a, int* b", "b[t] = -a[t];", x[:64], x[64:])
    np.testing.assert_array_equal(x[64:], -np.arange(64))
    with pytest.raises(sim.Fault, match="race"):
        run("const int* a, int* b", "b[t] = -a[t];", x[:64], x[1:65])
