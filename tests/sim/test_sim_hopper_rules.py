"""Hopper's ordering rules in strict mode, and tensor maps."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sim_support import compile_cuda, replaced, run, small_integers, upload

from pycnn import sim

PIPELINE = Path(__file__).with_name("pipeline.cu").read_text()
HELPERS = PIPELINE.partition('extern "C"')[0]


def check_pipeline(source=PIPELINE, steps=5, arch="90a"):
    depth = 64 * steps - 8
    a, b = small_integers((64, depth), np.float16), small_integers((8, depth), np.float16, seed=1)
    inputs, c = [upload(a), upload(b)], sim.Allocation(64 * 8 * 4)
    maps = [
        sim.TensorMap(
            memory.address, np.float16, [depth, rows], [2 * depth], [64, rows], swizzle=128
        )
        for memory, rows in zip(inputs, (64, 8), strict=True)
    ]
    maps.append(sim.TensorMap(c.address, np.float32, [8, 64], [32], [8, 64]))
    args = [*(each.encode() for each in maps), np.int32(steps)]
    sim.launch(compile_cuda(source, arch), "k", 1, 256, args)
    np.testing.assert_array_equal(c.read().view(np.float32).reshape(64, 8), a.astype(float) @ b.T)


@pytest.mark.parametrize("steps", [1, 5])
def test_pipeline_is_exact(steps):
    check_pipeline(steps=steps)


def test_polling_works_like_waiting():
    check_pipeline(replaced(PIPELINE, "try_wait", "test_wait"))


def test_wgmma_needs_sm_90a():
    with pytest.raises(sim.Fault, match="needs sm_90a"):
        check_pipeline(arch="90")


FENCE, COMMIT = 'PTX("wgmma.fence.sync.aligned;");', 'PTX("wgmma.commit_group.sync.aligned;");'
READ_A_TILE = "if (a_tiles[stage][t] == 1) __trap();"

BREAKS = {
    "no_barrier_after_init": ("__syncthreads();", "", "race|uninitialised"),
    "no_fence_after_init": ('PTX("fence.mbarrier_init.release.cluster;");', "", "mbarrier_init"),
    "overwritten_barrier": ("float4 sums = {};", "float4 sums = {}; full[1] = 0;", "race|no valid"),
    "producer_does_not_wait": ("wait(empty[stage], step / 2 % 2 ^ 1);", "", "before anyone waited"),
    "producer_parity": ("step / 2 % 2 ^ 1", "step / 2 % 2", "deadlock"),
    "consumer_does_not_wait": ("wait(full[stage], step / 2 % 2);", "", "race|uninit|before anyone"),
    "one_warp_waits": ("wait(full[stage],", "if (t < 32) wait(full[stage],", "race"),
    "consumer_parity": ("wait(full[stage], step / 2 % 2)", "wait(full[stage], 0)", "before anyone"),
    "too_few_bytes": ("72 * 128", "64 * 128", "race"),
    "too_many_bytes": ("72 * 128", "73 * 128", "deadlock"),
    "too_few_arrivals": ("step > 0 && t % 32 == 0", "step > 0 && t == 0", "deadlock"),
    "too_many_arrivals": ("step > 0 && t % 32 == 0", "step > 0", "128 arrivals"),
    "stage_released_in_flight": (
        "step > 0 && t % 32 == 0) arrive(empty[stage ^ 1]",
        "t % 32 == 0) arrive(empty[stage]",
        "race",
    ),
    "no_wait_before_release": ("wait_group.sync.aligned 1", "wait_group.sync.aligned 2", "race"),
    "no_commit": (COMMIT, "", "race"),
    "no_wgmma_fence": (FENCE, "", "no wgmma.fence precedes"),
    "write_after_wgmma_fence": (
        FENCE,
        f'PTX("wgmma.wait_group.sync.aligned 0;"); {FENCE} pin(sums); sums.x *= 2;',
        "no wgmma.fence follows",
    ),
    "sums_changed_in_flight": (COMMIT, f"{COMMIT} pin(sums); sums.x *= 2;", "wgmma is in flight"),
    "sums_read_in_flight": ('PTX("wgmma.wait_group.sync.aligned 0;");', "", "wgmma is in flight"),
    "no_proxy_fence_after_write": ('PTX("fence.proxy.async;");', "", "fence.proxy.async"),
    "one_warp_fences": (
        'PTX("fence.proxy.async;");',
        'if (t < 32) PTX("fence.proxy.async;");',
        "fence.proxy.async",
    ),
    "no_proxy_fence_after_read": (
        FENCE,
        f"{READ_A_TILE} __syncwarp(); {FENCE}",
        "fence.proxy.async",
    ),
    "no_barrier_before_store": ('PTX("bar.sync 1, 128;");', "", "race"),
    "exit_during_store": ('PTX("cp.async.bulk.wait_group.read 0;");', "", "TMA store in flight"),
    "tile_reused_during_store": (
        "store(c, c_tile);",
        "store(c, c_tile); c_tile[9][0] = {};",
        "race",
    ),
    "exit_during_load": ("if (t == 128) {", "if (t == 128) { ++steps;", "TMA load in flight"),
    "tile_off_its_pattern": ("load(a_tiles[stage]", "load(a_tiles[stage] + 64", "misaligned box"),
    "operand_off_its_pattern": (
        "a_tiles[stage] + k,",
        "a_tiles[stage] + k + 64,",
        "misaligned operand",
    ),
    "column_off_16_bytes": ("a, 64 * step,", "a, 64 * step + 1,", "innermost coordinate"),
    "map_copied_to_local_memory": (
        "const __grid_constant__ TensorMap",
        "TensorMap",
        "__grid_constant__",
    ),
}


@pytest.mark.parametrize("name", BREAKS)
def test_a_broken_pipeline_is_caught(name):
    old, new, message = BREAKS[name]
    with pytest.raises(sim.Fault, match=message):
        check_pipeline(replaced(PIPELINE, old, new))


def test_a_proxy_fence_allows_a_refill_after_ordinary_reads():
    fenced = f'{READ_A_TILE} PTX("fence.proxy.async;"); __syncwarp(); {FENCE}'
    check_pipeline(replaced(PIPELINE, FENCE, fenced))


def test_four_dimensional_box_with_padding_strides_and_a_ragged_row():
    """A window of NHWC images, as a convolution with stride 2 and padding 1 loads it."""
    body = """__shared__ alignas(128) float tile[2 * 3 * 4 * 8]; __shared__ long long full;
      if (t == 0) {
        init(full, 1); PTX("fence.proxy.async;"); expect(full, sizeof tile);
        PTX("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
            " [%0], [%1, {0, -1, -1, 1}], [%2];", "r"(shared(tile)), "l"(&map), "r"(shared(&full)));
      }
      __syncthreads(); wait(full, 0); out[t] = tile[t];"""
    x, out = small_integers((2, 4, 5, 8), np.float32), np.ones((2, 3, 4, 8), np.float32)
    memory = upload(x)
    tensor = sim.TensorMap(
        memory.address, x.dtype, [7, 5, 4, 2], x.strides[2::-1], [8, 7, 6, 2], [1, 2, 2, 1]
    )
    run(
        "MAP map, float* out",
        body,
        tensor.encode(),
        out,
        block=out.size,
        prelude=HELPERS,
        arch="90a",
    )
    padded = np.pad(x[..., :7], [(0, 1), (1, 1), (1, 1), (0, 1)])
    np.testing.assert_array_equal(out, padded[1:, ::2, ::2])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_unswizzled_wgmma_against_ordinary_stores(is_transposed):
    """Operands are grids of 8 x 8 core matrices: LBO steps along k, and SBO along m or n."""
    body = f"""__shared__ alignas(128) short tile[64 * 16];
      for (int j = t; j < 64 * 16; j += 128) tile[j] = x[j];
      PTX("fence.proxy.async;"); __syncthreads();
      float4 sums; auto operand = shared(tile) >> 4 | 8 << 16 | 16ull << 32;
      PTX("wgmma.fence.sync.aligned;");
      asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%0, %1, %2, %3}}, %4, %4,"
                   " 0, 1, -1, {is_transposed:d}, {is_transposed:d};"
                   : "=f"(sums.x), "=f"(sums.y), "=f"(sums.z), "=f"(sums.w) : "l"(operand));
      PTX("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"); pin(sums);
      out[t / 32 * 64 + t % 32] = {{sums.x, sums.y}};
      out[t / 32 * 64 + t % 32 + 32] = {{sums.z, sums.w}};"""
    a, out = small_integers((64, 16), np.float16), np.zeros((64, 8), np.float32)
    cores = a.reshape(8, 8, 2, 8).transpose((0, 2, 3, 1) if is_transposed else (0, 2, 1, 3))
    run(
        "const short* x, float2* out",
        body,
        cores.copy(),
        out,
        block=128,
        prelude=HELPERS,
        arch="90a",
    )
    np.testing.assert_array_equal(out, -a @ a[:8].T)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"address": 8}, "address"),
        ({"extents": [1] * 6}, "rank"),
        ({"strides": []}, "each dimension"),
        ({"dtype": np.complex128}, "elements must"),
        ({"extents": [0, 8]}, "extents must"),
        ({"extents": [2**32 + 1, 8]}, "extents must"),
        ({"strides": [24]}, "multiples of 16"),
        ({"strides": [2**40]}, "below 2"),
        ({"box": [64, 257]}, "box sizes"),
        ({"box": [256, 256], "dtype": np.float32}, "fit in shared memory"),
        ({"box": [4, 8]}, "multiple of 16 bytes"),
        ({"element_strides": [1, 9]}, "element strides"),
        ({"swizzle": 16}, "swizzle must"),
        ({"swizzle": 64}, "wider than the swizzle"),
    ],
)
def test_tensor_map_limits(change, rule):
    at_the_limits = sim.TensorMap(16, np.float16, [2**32, 1], [2**40 - 16], [64, 256], [1, 8], 128)
    assert at_the_limits.encode().nbytes == 128
    with pytest.raises(ValueError, match=f"\\): .*{rule}"):
        replace(at_the_limits, **change)


def test_a_tensor_map_larger_than_its_memory_faults():
    memory = upload(np.zeros((63, 64), np.float16))
    tensor = sim.TensorMap(memory.address, np.float16, [64, 64], [128], [64, 64], swizzle=128)
    with pytest.raises(sim.Fault, match="out-of-bounds read"):
        sim.launch(
            compile_cuda(PIPELINE, "90a"), "k", 1, 256, [*[tensor.encode()] * 3, np.int32(1)]
        )
