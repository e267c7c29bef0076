"""wgmma, TMA, mbarriers and warp specialisation, calibrated on Triton's sm_90 kernels."""

import re

import pytest

from pycnn import sim
from pycnn.sim import layouts

kernels = pytest.importorskip("triton_kernels", reason="needs Triton")

K_MAJOR, MN_MAJOR = (False, True), (True, False)

# A tile's contiguous width picks the swizzle. Ordinary stores or cp.async fill these tiles.
PRODUCTS = {
    "k_major_32": ("fp16", (64, 32, 16), K_MAJOR, 1),
    "k_major_64": ("bf16", (64, 32, 32), K_MAJOR, 3),
    "k_major_128": ("fp16", (64, 32, 64), K_MAJOR, 3),
    "mn_major_32": ("fp16", (64, 16, 16), MN_MAJOR, 1),
    "mn_major_64": ("fp16", (64, 32, 16), MN_MAJOR, 1),
    "mn_major_wider_than_128": ("bf16", (64, 128, 32), MN_MAJOR, 3),
    "tf32": ("fp32", (64, 32, 32), K_MAJOR, 1),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_wgmma_is_exact(name):
    assert kernels.check_matmul(90, *PRODUCTS[name]).mix["wgmma"]


def test_wgmma_with_a_in_registers():
    ptx = kernels.check_chained_matmul()
    assert re.search(r"wgmma\.mma_async\S+ \{[^}]*\}, \{", ptx)


@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize(("width", "swizzle"), [(8, 0), (16, 1), (32, 2), (64, 3)])
def test_tma_against_ordinary_accesses(width, swizzle, stores):
    assert kernels.check_copy_box(width, stores, corner=(3, 8 * (width > 8))) == swizzle


def test_tma_loads_zeros_at_negative_coordinates():
    kernels.check_copy_box(32, stores=False, corner=(-3, -8))
    with pytest.raises(sim.Fault, match="negative"):
        kernels.check_copy_box(32, stores=True, corner=(-3, 0))


def test_pipelined_tma_matmul_is_exact():
    mix = kernels.check_matmul_by_tma().mix
    assert mix["wgmma"] and mix["mbarrier"] and mix["stmatrix"]


def test_warp_specialised_matmul_is_exact():
    assert kernels.check_specialised_matmul().mix["setmaxnreg"]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda addresses, width: addresses,
        lambda addresses, width: addresses ^ (addresses // width & width // 16 - 1) << 4,
    ],
    ids=["none", "by_row"],
)
@pytest.mark.parametrize(
    "check",
    [
        lambda: kernels.check_matmul(90, *PRODUCTS["k_major_64"]),
        lambda: kernels.check_copy_box(32, stores=False),
        lambda: kernels.check_copy_box(32, stores=True),
    ],
    ids=["wgmma", "load", "store"],
)
def test_a_wrong_swizzle_fails_on_each_side(wrong, check, monkeypatch):
    monkeypatch.setattr(layouts, "swizzled", wrong)
    with pytest.raises(AssertionError, match="Mismatched"):
        check()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda right: right._replace(leading=0),
        lambda right: right._replace(leading=right.stride, stride=right.leading),
    ],
    ids=["no_leading_offset", "offsets_swapped"],
)
def test_a_misread_descriptor_fails(spoil, monkeypatch):
    unpack = layouts.Descriptor.unpack
    monkeypatch.setattr(layouts.Descriptor, "unpack", lambda bits: spoil(unpack(bits)))
    with pytest.raises((AssertionError, sim.Fault)):
        kernels.check_matmul(90, *PRODUCTS["mn_major_wider_than_128"])


def test_strict_mode_wants_a_proxy_fence_after_cp_async():
    def unfenced(ptx):
        return re.sub(r"fence\.proxy\.async[^;]*;", "", ptx)

    kernels.check_matmul(90, *PRODUCTS["k_major_64"], edit=unfenced)
    with pytest.raises(sim.Fault, match=r"fence\.proxy\.async"):
        kernels.check_matmul(90, *PRODUCTS["k_major_64"], edit=unfenced, strict=True)


@pytest.mark.parametrize(
    ("check", "dropped", "message"),
    [
        ("check_matmul_by_tma", r"wgmma\.wait_group\S* 1", "race"),
        ("check_matmul_by_tma", r"wgmma\.wait_group\S* 0", "in flight"),
        ("check_matmul_by_tma", r"wgmma\.commit_group", "race"),
        ("check_matmul_by_tma", r"wgmma\.fence", r"wgmma\.fence"),
        ("check_matmul_by_tma", r"fence\.proxy\.async", r"fence\.proxy\.async"),
        ("check_matmul_by_tma", r"cp\.async\.bulk\.wait_group", "TMA store in flight"),
        ("check_matmul_by_tma", r"mbarrier\.arrive\.expect_tx", "deadlock"),
        ("check_specialised_matmul", r"mbarrier\.arrive\.shared", "deadlock"),
        ("check_specialised_matmul", r"barrier\.sync", "race|uninitialised"),
    ],
)
def test_a_dropped_instruction_is_caught(check, dropped, message):
    with pytest.raises(sim.Fault, match=message):
        getattr(kernels, check)(lambda ptx: re.sub(rf"(@\S+ )?\b{dropped}[^;]*;", "", ptx))
