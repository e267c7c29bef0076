"""mma.sync, ldmatrix and cp.async, calibrated on Triton's kernels."""

import re

import numpy as np
import pytest
from sim_support import replaced, run

from pycnn import sim
from pycnn.sim import layouts

triton_kernels = pytest.importorskip("triton_kernels", reason="needs Triton")
check_matmul = triton_kernels.check_matmul


@pytest.mark.parametrize(
    ("arch", "kind", "transposed", "opcodes"),
    [
        (80, "fp16", (False, False), ["mma.sync.aligned.m16n8k16", "cp.async.cg", "ldmatrix"]),
        (80, "bf16", (True, True), ["mma.sync.aligned.m16n8k16.row.col.f32.bf16"]),
        (86, "fp32", (False, True), ["mma.sync.aligned.m16n8k8.row.col.f32.tf32"]),
    ],
)
def test_triton_matmul_is_exact(arch, kind, transposed, opcodes):
    counts = check_matmul(arch, kind, transposed=transposed)
    assert all(counts.opcode(opcode).instructions for opcode in opcodes)


@pytest.mark.parametrize("width", [16, 512])
def test_tritons_reductions_pass_the_checks(width):
    triton_kernels.check_softmax(width)


def test_tritons_turing_matmul_is_exact():
    counts = triton_kernels.check_turing_matmul()
    turing = counts.opcode("mma.sync.aligned.m16n8k8.row.col.f32.f16")
    assert turing.instructions == counts.mix["mma"] > 0


@pytest.mark.parametrize("function", ["a_fragment", "b_fragment", "accumulator"])
def test_a_wrong_turing_layout_gives_a_wrong_product(function, monkeypatch):
    right = getattr(layouts, function)
    monkeypatch.setattr(layouts, function, lambda *args: right(*args)[::-1, :, ::-1].copy())
    with pytest.raises(AssertionError, match="Mismatched"):
        triton_kernels.check_turing_matmul(lambda ptx: f"{ptx}// decoded afresh for {function}")


WRONG_LAYOUTS = {
    "a_registers_across_first": ("a_fragment", lambda right: right[[0, 2, 1, 3]]),
    "a_halves_swapped": ("a_fragment", lambda right: right[:, :, ::-1]),
    "b_registers_swapped": ("b_fragment", lambda right: right[::-1]),
    "b_lanes_transposed": (
        "b_fragment",
        lambda right: right[:, np.arange(32).reshape(4, 8).T.ravel()],
    ),
    "accumulator_down_first": ("accumulator", lambda right: right[[0, 2, 1, 3]]),
    "ldmatrix_transposed": ("matrix_fragment", lambda right: right % 8 * 8 + right // 8),
}


@pytest.mark.parametrize("name", WRONG_LAYOUTS)
def test_a_wrong_layout_gives_a_wrong_product(name, monkeypatch):
    function, spoil = WRONG_LAYOUTS[name]
    right = getattr(layouts, function)
    monkeypatch.setattr(layouts, function, lambda *args: spoil(right(*args)).copy())
    with pytest.raises(AssertionError, match="Mismatched"):
        check_matmul(edit=lambda ptx: f"{ptx}// decoded afresh for {name}")


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"cp\.async\.wait_group\s+[1-9];", ""),
        (r"cp\.async\.wait_group\s+2;", "cp.async.wait_group 3;"),
        (r"cp\.async\.commit_group\s*;", ""),
        (r"(cp\.async\.wait_group\s+[1-9];)\s*bar\.sync\s+0;", r"\1"),
    ],
)
def test_a_dropped_wait_is_caught(pattern, replacement):
    with pytest.raises(sim.Fault, match="race"):
        check_matmul(edit=lambda ptx: re.sub(pattern, replacement, ptx))


COPY = """__shared__ alignas(16) char s[64][16];
  unsigned to = __cvta_generic_to_shared(s[t]);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(to), "l"(x + t), "r"(t % 17) : "memory");
  asm volatile("cp.async.wait_all;" ::: "memory");
  y[t] = *(int4*)s[t];"""


def test_a_short_copy_is_filled_with_zeros():
    x, y = np.full((64, 16), 7, np.uint8), np.ones((64, 16), np.uint8)
    run("const int4* x, int4* y", COPY, x, y)
    np.testing.assert_array_equal(y, 7 * (np.arange(16) < np.arange(64)[:, None] % 17))


def test_a_thread_must_wait_for_its_own_copy():
    x, y = np.zeros((2, 64, 4), np.int32)
    with pytest.raises(sim.Fault, match="in flight"):
        run("const int4* x, int4* y", replaced(COPY, "wait_all", "commit_group"), x, y)


def test_an_instruction_newer_than_the_target_is_refused():
    with pytest.raises(sim.Fault, match="needs sm_80"):
        run("const int4* x, int4* y", COPY, None, None, arch="75")


LOAD_MATRIX = """__shared__ alignas(16) short s[64]; s[t] = t; __syncthreads();
  unsigned row = __cvta_generic_to_shared(s + t % 8 * 8);
  if (t < 32) asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
                           : "=r"(y[t]) : "r"(row));"""


def test_ldmatrix_against_ordinary_stores():
    y = np.zeros(64, np.int16)
    run("int* y", LOAD_MATRIX, y)
    np.testing.assert_array_equal(y, np.arange(64))
    run("int* y", replaced(LOAD_MATRIX, "x1", "x1.trans"), y)
    np.testing.assert_array_equal(y, np.arange(64).reshape(8, 8).T.ravel())
    with pytest.raises(sim.Fault, match="all 32 threads"):
        run("int* y", replaced(LOAD_MATRIX, "t < 32", "t < 31"), y)
