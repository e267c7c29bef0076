"""Kernels from Triton, whose output is known to work on GPUs, to calibrate the simulator."""

from functools import cache

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pycnn import sim

DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}


@triton.jit
def matmul(
    a,
    b,
    c,
    M,
    N,
    K,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    FLIP_A: tl.constexpr,
    FLIP_B: tl.constexpr,
):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        across, down = k[None, :], k[:, None]
        in_a = across * M + rows if FLIP_A else rows * K + across
        in_b = columns * K + down if FLIP_B else down * N + columns
        left = tl.load(a + in_a, (rows < M) & (across < K), 0)
        right = tl.load(b + in_b, (columns < N) & (down < K), 0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * N + columns, total, (rows < M) & (columns < N))


def compile_triton(function, signature, constants, arch, source=ASTSource, **options):
    """Pointers and integers are declared multiples of 16, which allows wide copies."""
    aligned = {
        (position,): [["tt.divisibility", 16]]
        for position, kind in enumerate(signature.values())
        if not kind.startswith("tensordesc")
    }
    signature = signature | dict.fromkeys(constants, "constexpr")
    target = GPUTarget("cuda", arch, 32)
    return triton.compile(source(function, signature, constants, aligned), target, options)


def launch_triton(compiled, grid, args, ptx=None, **options):
    """Triton appends two scratch pointers, which these kernels do not use."""
    threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
    ptx, options = ptx or compiled.asm["ptx"], {"strict": False} | options
    return sim.launch(ptx, compiled.name, grid, threads, [*args, None, None], shared, **options)


def small_integers(shape, dtype, seed=0):
    """Sums of their products are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


@cache
def compile_matmul(arch, kind, tile, transposed, stages):
    signature = {"a": f"*{kind}", "b": f"*{kind}", "c": "*fp32", "M": "i32", "N": "i32", "K": "i32"}
    constants = dict(zip(("BM", "BN", "BK", "FLIP_A", "FLIP_B"), tile + transposed, strict=True))
    return compile_triton(matmul, signature, constants, arch, num_warps=4, num_stages=stages)


def check_matmul(
    arch=80,
    kind="fp16",
    tile=(64, 64, 32),
    transposed=(False, False),
    stages=3,
    edit=str,
    **options,
):
    """Run a ragged product that wraps the pipeline, after `edit` has changed its PTX."""
    compiled = compile_matmul(arch, kind, tile, transposed, stages)
    m, n, k = tile[0] + 16, tile[1] + 16, 5 * tile[2] + 16
    a, b = small_integers((m, k), DTYPES[kind]), small_integers((k, n), DTYPES[kind], seed=1)
    stored = [x.T.copy() if flip else x for x, flip in zip((a, b), transposed, strict=True)]
    c = np.full((m, n), np.nan, np.float32)
    args = [*stored, c, *np.int32([m, n, k])]
    counts = launch_triton(compiled, (2, 2), args, edit(compiled.asm["ptx"]), **options)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))
    return counts
