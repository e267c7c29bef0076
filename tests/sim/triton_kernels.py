"""Kernels from Triton, whose output is known to work on GPUs, to calibrate the simulator."""

from functools import cache

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from sim_support import small_integers, upload
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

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
    """Pointers and upper-case sizes are declared multiples of 16, which allows wide copies."""
    aligned = {
        (position,): [["tt.divisibility", 16]]
        for position, (name, kind) in enumerate(signature.items())
        if kind.startswith("*") or name.isupper()
    }
    signature = signature | dict.fromkeys(constants, "constexpr")
    target = GPUTarget("cuda", arch, 32)
    return triton.compile(source(function, signature, constants, aligned), target, options)


def launch_triton(compiled, grid, args, ptx=None, **options):
    """Triton appends two scratch pointers, which these kernels do not use."""
    threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
    ptx, options = ptx or compiled.asm["ptx"], {"strict": False} | options
    return sim.launch(ptx, compiled.name, grid, threads, [*args, None, None], shared, **options)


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


@builtin
def dot(a, b, c, _semantic=None):
    """Gluon's own `mma_v2` refuses Turing's layout, which its compiler still lowers."""
    return gl.tensor(_semantic.dot(a, b, c, None, None, c.dtype).handle, c.type)


@gluon.jit
def turing_matmul(a, b, c, N: gl.constexpr):
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 1], [2, 2], [16, 8])
    plain: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    rows = gl.arange(0, N, gl.SliceLayout(1, plain))[:, None]
    at = rows * N + gl.arange(0, N, gl.SliceLayout(0, plain))[None, :]
    left = gl.convert_layout(gl.load(a + at), gl.DotOperandLayout(0, mma, 2))
    right = gl.convert_layout(gl.load(b + at), gl.DotOperandLayout(1, mma, 2))
    total = dot(left, right, gl.zeros([N, N], gl.float32, mma))
    gl.store(c + at, gl.convert_layout(total, plain))


def check_turing_matmul(edit=str, n=64):
    signature = {"a": "*fp16", "b": "*fp16", "c": "*fp32"}
    compiled = compile_triton(turing_matmul, signature, {"N": n}, 75, GluonASTSource, num_warps=4)
    a, b = (small_integers((n, n), np.float16, seed) for seed in (0, 1))
    c = np.full((n, n), np.nan, np.float32)
    counts = launch_triton(compiled, 1, [a, b, c], edit(compiled.asm["ptx"]))
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))
    return counts


@triton.jit
def matmul_by_tma(a, b, c, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    row, column = tl.program_id(0) * BM, tl.program_id(1) * BN
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        total = tl.dot(a.load([row, k]), b.load([k, column]), total)
    c.store([row, column], total.to(tl.float16))


@triton.jit
def copy_box(tensor, dense, row, column, WIDTH: tl.constexpr, STORES: tl.constexpr):
    """TMA on one side and ordinary accesses on the other, so that no mistake can cancel."""
    places = dense + tl.arange(0, 16)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    if STORES:
        tensor.store([row, column], tl.load(places))
    else:
        tl.store(places, tensor.load([row, column]))


@gluon.jit
def produce(a, b, a_tiles, b_tiles, full, empty, steps):
    for step in range(steps):
        stage = step % 2
        mbarrier.wait(empty.index(stage), (step // 2 & 1) ^ 1)
        mbarrier.expect(full.index(stage), a.block_type.nbytes + b.block_type.nbytes)
        tma.async_copy_global_to_shared(a, [0, step * 64], full.index(stage), a_tiles.index(stage))
        tma.async_copy_global_to_shared(b, [step * 64, 0], full.index(stage), b_tiles.index(stage))


@gluon.jit
def consume(c, a_tiles, b_tiles, full, empty, steps):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    total = gl.zeros((64, 64), gl.float32, layout)
    for step in range(steps):
        stage = step % 2
        mbarrier.wait(full.index(stage), step // 2 & 1)
        total = hopper.warpgroup_mma(a_tiles.index(stage), b_tiles.index(stage), total)
        mbarrier.arrive(empty.index(stage))
    rows = gl.arange(0, 64, gl.SliceLayout(1, layout))
    columns = gl.arange(0, 64, gl.SliceLayout(0, layout))
    gl.store(c + rows[:, None] * 64 + columns[None, :], total)


@gluon.jit
def specialised_matmul(a, b, c, steps):
    a_tiles = gl.allocate_shared_memory(gl.float16, [2, 64, 64], a.layout)
    b_tiles = gl.allocate_shared_memory(gl.float16, [2, 64, 64], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(2):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), 1)
    consumer = (c, a_tiles, b_tiles, full, empty, steps)
    producer = (a, b, a_tiles, b_tiles, full, empty, steps)
    gl.warp_specialize([(consume, consumer), (produce, producer)], [1], [24])


def descriptor_arguments(compiled, position, memory, shape):
    """What Triton passes for a float16 matrix: a tensor map, the extents and the strides."""
    meta = compiled.metadata.tensordesc_meta[position]
    swizzle, box = (0, 32, 64, 128)[meta["swizzle"]], meta["block_size"][::-1]
    tensor = sim.TensorMap(
        memory.address, np.float16, shape[::-1], [2 * shape[1]], box, None, swizzle
    )
    return [tensor.encode(), *np.int32(shape), *np.int64([shape[1], 1])]


def check_matmul_by_tma(edit=str, tile=(64, 64, 64)):
    bm, bn, bk = tile
    blocks = {"a": [bm, bk], "b": [bk, bn], "c": [bm, bn]}
    signature = {name: f"tensordesc<fp16{block}>" for name, block in blocks.items()} | {"K": "i32"}
    constants = {"BM": bm, "BN": bn, "BK": bk}
    compiled = compile_triton(matmul_by_tma, signature, constants, 90, num_warps=4, num_stages=3)
    m, n, k = bm + 8, bn + 8, 5 * bk + 16
    a, b = small_integers((m, k), np.float16), small_integers((k, n), np.float16, seed=1)
    buffers, args = [upload(a), upload(b), sim.Allocation(2 * m * n)], []
    for position, shape in enumerate([a.shape, b.shape, (m, n)]):
        args += descriptor_arguments(compiled, position, buffers[position], shape)
    counts = launch_triton(compiled, (2, 2), [*args, np.int32(k)], edit(compiled.asm["ptx"]))
    c = buffers[2].read().view(np.float16).reshape(m, n)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))
    return counts


def check_copy_box(width, stores, corner=(8, 8), edit=str):
    """Move a box of 16 x `width` that overhangs a matrix of the same size."""
    signature = {
        "tensor": f"tensordesc<fp16[16, {width}]>",
        "dense": "*fp16",
        "row": "i32",
        "column": "i32",
    }
    compiled = compile_triton(copy_box, signature, {"WIDTH": width, "STORES": stores}, 90)
    matrix = np.arange(1, 16 * width + 1, dtype=np.float16).reshape(16, width)
    memory, dense = upload(matrix), -matrix
    args = [*descriptor_arguments(compiled, 0, memory, matrix.shape), dense, *np.int32(corner)]
    launch_triton(compiled, 1, args, edit(compiled.asm["ptx"]))
    padded = np.pad(matrix, 8)
    box = padded[8 + corner[0] :, 8 + corner[1] :][:16, :width]
    if stores:
        box[:] = dense
        np.testing.assert_array_equal(memory.read().view(np.float16), padded[8:-8, 8:-8].ravel())
    else:
        np.testing.assert_array_equal(dense, box)
    return compiled.metadata.tensordesc_meta[0]["swizzle"]


def check_specialised_matmul(edit=str):
    descriptor = f"tensordesc<fp16[64, 64],{gl.NVMMASharedLayout(128, 16, 2)!r}>"
    signature = {"a": descriptor, "b": descriptor, "c": "*fp32", "steps": "i32"}
    compiled = compile_triton(specialised_matmul, signature, {}, 90, GluonASTSource, num_warps=4)
    a, b = small_integers((64, 320), np.float16), small_integers((320, 64), np.float16, seed=1)
    buffers, c = [upload(a), upload(b)], np.zeros((64, 64), np.float32)
    args = descriptor_arguments(compiled, 0, buffers[0], a.shape)
    args += descriptor_arguments(compiled, 1, buffers[1], b.shape)
    counts = launch_triton(compiled, 1, [*args, c, np.int32(5)], edit(compiled.asm["ptx"]))
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))
    return counts


@triton.jit
def chained_matmul(a, b, c):
    """The first product's result stays in registers as the second's A."""
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    right = tl.load(b + places)
    first = tl.dot(tl.load(a + places), right)
    tl.store(c + places, tl.dot(first.to(tl.float16), right))


def check_chained_matmul():
    compiled = compile_triton(chained_matmul, {"a": "*fp16", "b": "*fp16", "c": "*fp32"}, {}, 90)
    (a, b), c = small_integers((2, 64, 64), np.float16), np.zeros((64, 64), np.float32)
    launch_triton(compiled, 1, [a, b, c])
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float) @ b.astype(float))
    return compiled.asm["ptx"]


@triton.jit
def softmax(x, y, total, length, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    places, inside = tl.program_id(0) * length + columns, columns < length
    row = tl.load(x + places, inside, -float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row))
    tl.store(y + places, powers / tl.sum(powers), inside)
    tl.atomic_add(total, tl.argmax(row, 0))


def check_softmax(width):
    signature = {"x": "*bf16", "y": "*fp32", "total": "*i32", "length": "i32"}
    compiled = compile_triton(softmax, signature, {"WIDTH": width}, 80)
    x = np.random.default_rng(0).standard_normal((3, width - 5)).astype(DTYPES["bf16"])
    y, total = np.zeros(x.shape, np.float32), np.zeros(1, np.int32)
    launch_triton(compiled, 3, [x, y, total, np.int32(width - 5)], strict=True)
    powers = np.exp(x.astype(float))
    np.testing.assert_allclose(y, powers / powers.sum(axis=1, keepdims=True), rtol=2e-6)
    assert total[0] == powers.argmax(axis=1).sum()
