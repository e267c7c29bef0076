"""Planted faults are caught, and named by thread and source line."""

from contextlib import nullcontext

import numpy as np
import pytest
from sim_support import compile_cuda, kernel, replaced, run

from pycnn import sim

SHARED = "__shared__ int s[64];"
FILLED = f"{SHARED} s[t] = x[t]; __syncthreads();"

# Each runs as two blocks of 64 threads, with x and y of 128 ints.
FAULTS = {
    "read_past_the_end": ("y[i] = x[i + 1];", "out-of-bounds read"),
    "write_before_the_start": ("y[i - 1] = 0;", "out-of-bounds write"),
    "wild_pointer": ("y[i] = *(int*)(size_t)x[i];", "out-of-bounds read"),
    "misaligned_vector": ("if (t < 9) y[i] = ((int4*)(x + 2))[t].x * ((int4*)(x + 2))[t].w"
                          " + ((int4*)(x + 2))[t].y * ((int4*)(x + 2))[t].z;", "misaligned"),
    "shared_off_by_one": (f"{FILLED} y[i] = s[t + 1];", "out-of-bounds read"),
    "into_the_next_shared_array": (
        f"{SHARED} __shared__ int u[64]; s[t + 1] = t; u[t] = t; __syncthreads();"
        "y[i] = s[1 + t / 2] + u[t / 2];",
        "out-of-bounds write",
    ),
    "no_dynamic_shared": ("extern __shared__ int d[]; d[t] = t;", "out-of-bounds write"),
    "shared_unwritten": (
        f"{SHARED} if (t) s[t] = t; __syncthreads(); y[i] = s[63 - t];", "uninitialised"),
    "local_off_by_one": (
        "int a[8]; for (int j = 0; j < 8; ++j) a[j] = x[j]; y[i] = a[x[t] % 9];", "out-of-bounds"),
    "local_unwritten": ("int a[8]; a[x[0]] = t; y[i] = a[x[1]];", "uninitialised"),
    "no_barrier_before_read": (f"{SHARED} s[t] = t; y[i] = s[t ^ 32];", "race"),
    "no_barrier_before_overwrite": (f"{FILLED} y[i] = s[t ^ 32]; s[t] = 0;", "race"),
    "overwrite_of_a_broadcast": (f"{FILLED} y[i] = s[0]; if (t == 63) s[0] = 1;", "race"),
    "no_syncwarp": (f"{SHARED} s[t] = t; y[i] = s[t ^ 1];", "race"),
    "syncwarp_for_syncthreads": (f"{SHARED} s[t] = t; __syncwarp(); y[i] = s[t ^ 32];", "race"),
    "syncwarp_before_overwriting_a_broadcast": (
        f"{FILLED} y[i] = s[0]; __syncwarp(); if (t == 63) s[0] = 1;", "race"),
    "half_warps_apart": (
        f"{SHARED} s[t] = t; __syncwarp(0xffffu << (t & 16)); y[i] = s[t ^ 16];", "race"),
    "atomic_before_zeroing_is_seen": (
        f"{SHARED} if (t == 0) s[0] = 0; y[i] = atomicAdd(s, 1);", "race"),
    "read_during_atomics": ("atomicAdd(y, 1); x[i] = y[0];", "race"),
    "blocks_write_one_element": ("y[t] = i;", "race"),
    "sum_without_atomics": ("if (t == 0) y[0] += 1;", "race"),
    "barrier_does_not_join_blocks": ("y[i] = i; __syncthreads(); x[i] = y[i ^ 64];", "race"),
    "shift_in_place": ("if (i) x[i] = x[i - 1];", "race"),
    "byte_within_a_word": ("y[i] = i; ((char*)y)[4 * (i ^ 1) + 2] = 9;", "race"),
    "barrier_in_a_branch": ("if (t < 32) __syncthreads(); y[i] = t;", "divergent barrier"),
    "different_barriers": (
        "if (t < 32) { y[i] = 1; __syncthreads(); x[i] = 2; }"
        "else { atomicAdd(x + i, 1); __syncthreads_or(1); }",
        "deadlock",
    ),
    "barrier_short_of_threads": ('asm volatile("bar.sync 1, 96;");', "deadlock"),
    "shuffle_against_barrier": (
        "if (t % 2) y[i] = __shfl_xor_sync(~0u, t, 1); __syncthreads();", "deadlock"),
    "outside_own_mask": ("y[i] = __shfl_sync(0xffff, t, 0);", "member mask"),
    "flag_never_set": ("while (*(volatile int*)y == 0) {}", "deadlock"),
    "flag_not_volatile": ('if (x[i]) asm volatile("{again: bra again;}");', "deadlock"),
    "assertion": ("assert(x[i] < 100);", "assertion failed"),
    "trap": ("if (i == 70) __trap();", "trapped"),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_planted_fault(name):
    body, message = FAULTS[name]
    x, y = np.arange(128, dtype=np.int32), np.zeros(128, np.int32)
    with pytest.raises(sim.Fault, match=message):
        run("int* x, int* y", body, x, y, grid=2)


def test_a_fault_names_the_thread_and_each_inlined_line():
    source = """__device__ int next(const int* x, int i) {
      return x[i + 1];
    }
    extern "C" __global__ void k(const int* x, int* y) {
      int i = blockIdx.x * 64 + threadIdx.y * 8 + threadIdx.x;
      y[i] = next(x, i);
    }"""
    with pytest.raises(sim.Fault) as caught:
        sim.launch(compile_cuda(source), "k", 2, (8, 8), [np.zeros(128, np.int32) for _ in "xy"])
    assert "thread (7, 7, 0) of block (1, 0, 0)" in str(caught.value)
    assert "test.cu:2, inlined at test.cu:6" in str(caught.value)


def test_allocations_are_checked_for_bounds_contents_and_life():
    copy, out = kernel("const int* x, int* y", "y[t] = x[t];"), np.zeros(64, np.int32)
    memory = sim.Allocation(512)
    memory.write(np.zeros(255, np.uint8))
    with pytest.raises(sim.Fault, match="uninitialised read of 4 bytes at offset 252"):
        sim.launch(copy, "k", 1, 64, [memory, out])
    with pytest.raises(sim.Fault, match="out-of-bounds write"):
        sim.launch(copy, "k", 1, 64, [out, memory[:252]])
    with pytest.raises(sim.Fault, match="misaligned"):
        sim.launch(copy, "k", 1, 64, [out, memory[2:]])
    address = np.uint64(memory.address)
    freed = np.uint64(sim.Allocation(256).address)
    sim.launch(copy, "k", 1, 64, [out, address])
    with pytest.raises(sim.Fault, match="no global memory is allocated"):
        sim.launch(copy, "k", 1, 64, [out, freed])


UNDEFINED = """.version 8.0
.target sm_80
.address_size 64
.visible .entry k(.param .u64 out) {
  .reg .b32 t, v, w; .reg .b64 p; .reg .pred low;
  ld.param.u64 p, [out]; mov.u32 t, %tid.x; mad.wide.u32 p, t, 4, p;
  setp.lt.u32 low, t, 5; @low mov.u32 v, 1;
  add.u32 w, v, 2;
  USE
}"""


@pytest.mark.parametrize(
    ("use", "is_fault"),
    [
        ("st.global.u32 [p], w;", True),
        ("setp.eq.u32 low, w, 2; @low bra done; st.global.u32 [p], t; done: ret;", True),
        ("and.b32 w, w, 1; mad.wide.u32 p, w, 4, p; ld.global.u32 w, [p];", True),
        ("@low st.global.u32 [p], w;", False),
        ("selp.u32 w, w, 0, low; st.global.u32 [p], w;", False),
        ("and.b32 w, w, 0; st.global.u32 [p], w;", False),
        ("ld.global.u32 w, [p]; st.global.u32 [p], w;", False),
    ],
)
def test_an_unwritten_register_is_a_fault_only_where_it_matters(use, is_fault):
    expectation = pytest.raises(sim.Fault, match=r"(?s)uninitialised register.*thread \(5, 0, 0\)")
    with expectation if is_fault else nullcontext():
        sim.launch(replaced(UNDEFINED, "USE", use), "k", 1, 8, [np.zeros(9, np.int32)])


def test_blocks_far_apart_race():
    out = np.zeros(600, np.int32)
    with pytest.raises(sim.Fault, match="race"):
        run("int* y", "if (t == 0) y[blockIdx.x] = y[(blockIdx.x + 1) / 600 ? 0 : blockIdx.x] + 1;",
            out, grid=600)  # fmt: skip


LAST_BLOCK = """__shared__ bool is_last;
  partial[i] = i; __threadfence(); __syncthreads();
  if (t == 0) is_last = atomicAdd(ticket, 1) == gridDim.x - 1;
  __syncthreads();
  if (is_last) {
    int sum = 0;
    for (int b = 0; b < gridDim.x; ++b) sum += partial[b * 64 + t];
    out[t] = sum;
    if (t == 0) *ticket = 0;
  }"""


def sum_in_last_block(body, blocks):
    ticket, out = np.zeros(1, np.int32), np.zeros(64, np.int32)
    run(
        "int* partial, int* ticket, int* out",
        body,
        sim.Allocation(256 * blocks),
        ticket,
        out,
        grid=blocks,
    )
    np.testing.assert_array_equal(out, np.arange(64 * blocks).reshape(blocks, 64).sum(axis=0))
    assert ticket[0] == 0


@pytest.mark.parametrize("blocks", [3, 300])
def test_last_block_reads_what_the_others_published(blocks):
    sum_in_last_block(LAST_BLOCK, blocks)
    one_fence = "__syncthreads(); if (t == 0) __threadfence();"
    sum_in_last_block(replaced(LAST_BLOCK, "__threadfence(); __syncthreads();", one_fence), blocks)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("__threadfence();", ""),
        ("__threadfence();", "__threadfence_block();"),
        ("__threadfence();", "if (t == 0) __threadfence();"),
        ("__threadfence(); __syncthreads();", "__threadfence();"),
        ("== gridDim.x - 1", "== gridDim.x - 2"),
    ],
)
def test_last_block_pattern_needs_every_part(old, new):
    with pytest.raises(sim.Fault, match="race"):
        sum_in_last_block(replaced(LAST_BLOCK, old, new), 3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("add.s64", "frobnicate.s64", "instruction is unknown"),
        ("add.s64", "add.wrap.s64", "modifier .wrap"),
        ("add.s64", "add.s32", "not a register for int32"),
        ("%tid.x", "%smid", "operand %smid"),
        ("ret;", "ret 1;", "one too many"),
        ("ret;", "ret; .frobnicate 3;", "Cannot parse"),
        (".address_size 64", ".address_size 32", "Cannot parse"),
    ],
)
def test_unknown_ptx_is_refused(old, new, message):
    ptx = replaced(kernel("int* y", "y[t] = 1;"), old, new)
    with pytest.raises(sim.Fault, match=message):
        sim.launch(ptx, "k", 1, 1, [np.zeros(1, np.int32)])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"name": "other"}, ValueError, "no kernel 'other'"),
        ({"grid": 0}, ValueError, "grid"),
        ({"grid": (1, 65536)}, ValueError, "grid"),
        ({"block": (64, 32)}, ValueError, "1024 threads"),
        ({"shared_bytes": 1 << 20}, ValueError, "shared_bytes"),
        ({"args": [None]}, ValueError, "takes 2 arguments"),
        ({"args": [None, 3]}, TypeError, "argument 1"),
        ({"args": [None, np.int64(3)]}, ValueError, "8 bytes, but must have 4"),
        ({"args": [np.zeros(8)[::2], np.int32(3)]}, ValueError, "contiguous"),
    ],
)
def test_bad_launches_are_refused(change, error, message):
    good = {"name": "k", "grid": 1, "block": 1, "args": [np.zeros(1, np.int32), np.int32(3)]}
    with pytest.raises(error, match=message):
        sim.launch(kernel("int* y, int n", "*y = n;"), **good | change)
