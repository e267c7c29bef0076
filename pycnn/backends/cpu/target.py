"""The CPU that plans are made for, and the launches that they consist of."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from pycnn.backends import plan
from pycnn.dtypes import DType, float32, float64, int64

# Waking another thread takes about as long as streaming this many elements, or as this many
# vector multiply-adds.
_WORK_PER_THREAD = 12_000
_VECTOR_BYTES = {"avx512": 64, "avx2": 32}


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
    real: DType = float32  # the type that the kernels compute in

    @property
    def variant(self) -> str:
        return {float64: "float64", int64: "integer"}.get(self.real, self.instruction_set)

    @property
    def lanes(self) -> int:
        return _VECTOR_BYTES.get(self.variant, 16) // self.real.itemsize

    @property
    def panel_vectors(self) -> int:
        """kPanelVectors of kernels/cpu/multiply.h."""
        return 4 if self.variant == "avx512" else 3

    def threads_for(self, work: float) -> int:
        return max(1, min(self.threads, int(work // _WORK_PER_THREAD)))

    def launch(self, kernel: str, *args: Any, threads: int = 1) -> Launch:
        return Launch(kernel, args, self.variant, threads)

    def single(self, kernel: str, *args: Any, work: float = 0) -> Plan:
        """The plan of one launch, on as many threads as its work is worth."""
        return Plan(kernel, (self.launch(kernel, *args, threads=self.threads_for(work)),))
