"""The CPU that plans are made for, and the launches that they consist of."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from pycnn.backends import plan
from pycnn.dtypes import DType, bfloat16, float32, float64, int64

# Waking another thread takes about as long as streaming this many elements, or as this many
# vector multiply-adds.
_WORK_PER_THREAD = 12_000
_VECTOR_BYTES = {"bfloat16": 64, "avx512": 64, "avx2": 32}


@dataclass(frozen=True)
class Launch(plan.Launch):
    """A NamedTuple stands for the struct so named in kernels/cpu, and a tuple for a std::span."""

    variant: str = ""
    threads: int = 1

    @property
    def symbol(self) -> str:
        return f"{self.variant}/{self.kernel}"


Plan = plan.Plan[Launch]


class Target(NamedTuple):
    instruction_set: str
    threads: int
    stored: DType = float32  # the type of images and weights in memory
    fixed_weights: bool = False  # whether launches that read only weights will run just once

    @property
    def real(self) -> DType:
        """The type that the kernels compute in."""
        return float32 if self.stored == bfloat16 else self.stored

    @property
    def has_bfloat16(self) -> bool:
        """Whether the processor multiplies 16-bit numbers, at twice the rate of float32."""
        return self.instruction_set == "avx512_bf16"

    @property
    def variant(self) -> str:
        special = {float64: "float64", int64: "integer", bfloat16: "bfloat16"}
        return special.get(self.stored, self.instruction_set.removesuffix("_bf16"))

    @property
    def lanes(self) -> int:
        return _VECTOR_BYTES.get(self.variant, 16) // self.real.itemsize

    @property
    def depth(self) -> int:
        """How many factors of a product a lane holds: kDepth of kernels/cpu/factors.h."""
        return self.real.itemsize // self.stored.itemsize

    @property
    def panel_vectors(self) -> int:
        """kPanelVectors of kernels/cpu/multiply.h."""
        return 4 if _VECTOR_BYTES.get(self.variant) == 64 else 3

    def threads_for(self, work: float) -> int:
        return max(1, min(self.threads, int(work // _WORK_PER_THREAD)))

    def launch(self, kernel: str, *args: Any, threads: int = 1) -> Launch:
        return Launch(kernel, args, self.variant, threads)

    def single(self, kernel: str, *args: Any, work: float = 0) -> Plan:
        """The plan of one launch, on as many threads as its work is worth."""
        return Plan(kernel, (self.launch(kernel, *args, threads=self.threads_for(work)),))
