"""What a planner knows of a GPU: its instruction set, its size and its limits."""

import re
from typing import NamedTuple

from pycnn.backends.plan import round_up

KIB = 1024
MIB = 1024 * KIB

# The same on every architecture from sm_75 on.
WARP = 32
MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_PARAMETER_BYTES = 4096
REGISTERS_PER_SM, MAX_REGISTERS = 65536, 255
SHARED_WITHOUT_OPT_IN = 48 * KIB


# Turing chips without tensor cores. They run `mma.sync`, but slower than FMA.
_NO_TENSOR_CORES = re.compile(r"GTX 16|MX[45]\d\d|\bT([4-6]\d\d|[12]\d00)\b")


class Rates(NamedTuple):
    """Multiply-adds per cycle of an SM."""

    mma: int  # by `mma.sync` from 16-bit operands to float32; TF32 gets half
    float32: int
    float64: int

    @classmethod
    def of(cls, capability: int, card: str) -> "Rates":
        """From NVIDIA's tables, for the card of that name."""
        if capability in (90, 100):  # whose full rate takes other instructions
            return cls(1280, 128, 64)
        if capability == 80:
            return cls(1024, 64, 32)
        mma = 0 if _NO_TENSOR_CORES.search(card) else 256 if "GeForce" in card else 512
        return cls(mma, 64 if capability < 80 else 128, 2)


class Arch(NamedTuple):
    name: str  # the compiler's target, such as "sm_90a"
    sms: int
    shared_per_block: int  # static and dynamic together
    shared_per_sm: int
    threads_per_sm: int
    blocks_per_sm: int
    l2_bytes: int
    dram_bytes_per_cycle: int  # of the whole card, at most
    rates: Rates
    max_workspace: int = 1024 * MIB  # no plan may need more scratch; users can change it
    max_int_index: int = 2**30  # larger tensors get 64-bit indices; the margin is for overshoot

    @property
    def capability(self) -> int:
        """The compute capability as one number: 90 for "sm_90a"."""
        return int(self.name.removeprefix("sm_").removesuffix("a"))

    @property
    def tensor_core_types(self) -> tuple[str, ...]:
        if not self.rates.mma:
            return ()
        return ("float16", "bfloat16", "tf32") if self.capability >= 80 else ("float16",)

    def index_type(self, *sizes: int) -> str:
        """The C++ type in which to index tensors of these numbers of elements."""
        return "int" if max(sizes) <= self.max_int_index else "long long"

    def admits(self, threads: int, registers: int, shared: int) -> bool:
        """Whether such a block can run at all."""
        most = min(MAX_REGISTERS, REGISTERS_PER_SM // threads)
        return registers <= most and shared <= self.shared_per_block

    def resident_blocks(self, threads: int, registers: int = 32, shared: int = 0) -> int:
        """How many such blocks one SM holds at a time."""
        warps = round_up(threads, WARP) // WARP
        # Each of an SM's four partitions hands out its own quarter of the registers.
        warps_by_registers = REGISTERS_PER_SM // 4 // (round_up(registers, 8) * WARP) * 4
        reserved = self.shared_per_sm - self.shared_per_block
        return min(
            self.blocks_per_sm,
            self.threads_per_sm // WARP // warps,
            warps_by_registers // warps,
            self.shared_per_sm // max(1, round_up(shared + reserved, 128)),
        )


# The cards that the simulator stands for: T4, A100, RTX 3090, H100 SXM and RTX 5090.
ARCHS = {
    name: Arch(name, sms, block * KIB, sm * KIB, threads, blocks, l2 * MIB, dram, rates)
    for name, sms, block, sm, threads, blocks, l2, dram, rates in (
        ("sm_75", 40, 64, 64, 1024, 16, 4, 201, Rates.of(75, "Tesla T4")),
        ("sm_80", 108, 163, 164, 2048, 32, 40, 1446, Rates.of(80, "A100")),
        ("sm_86", 82, 99, 100, 1536, 16, 6, 552, Rates.of(86, "GeForce RTX 3090")),
        ("sm_90a", 132, 227, 228, 2048, 32, 50, 1693, Rates.of(90, "H100")),
        ("sm_120", 170, 99, 100, 1536, 24, 96, 744, Rates.of(120, "GeForce RTX 5090")),
    )
}
