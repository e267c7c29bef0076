"""One block of memory for all of a function's temporaries, each placed where a dead one was."""

from dataclasses import dataclass, field
from weakref import ref

from pycnn.backends import Device, Memory
from pycnn.backends.plan import ALIGNMENT, round_up
from pycnn.compile.graph import Buffer, Graph, Step
from pycnn.core.storage import Storage, copying
from pycnn.dtypes import DType


@dataclass(eq=False)
class _Block:
    nbytes: int
    first: float  # the places of the first and last steps that need it
    last: float
    offset: int = 0


def place(graph: Graph) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset, and the size of the arena. The largest choose first."""
    blocks = _lifetimes(graph)
    placed: list[_Block] = []
    for block in sorted(dict.fromkeys(blocks.values()), key=lambda block: -block.nbytes):
        rivals = [each for each in placed if each.first <= block.last and block.first <= each.last]
        for rival in sorted(rivals, key=lambda rival: rival.offset):
            if rival.offset >= block.offset + block.nbytes:
                break
            block.offset = max(block.offset, rival.offset + rival.nbytes)
        placed.append(block)
    size = max((block.offset + block.nbytes for block in placed), default=0)
    return {buffer: block.offset for buffer, block in blocks.items()}, size


def _lifetimes(graph: Graph) -> dict[Buffer, _Block]:
    def block_for(buffer: Buffer) -> _Block:
        places = [step.at for step in buffer.readers + buffer.writers] or [0]
        # An input lasts to the end too, so that a replay can be timed again as it stands.
        first = -1 if buffer in graph.inputs else min(places)
        last = float("inf") if buffer in graph.inputs or buffer in graph.results else max(places)
        return _Block(round_up(buffer.nbytes, ALIGNMENT), first, last)

    blocks: dict[Buffer, _Block] = {}
    for step in graph:
        for buffer in step.buffers.values():
            if buffer.outside is None and buffer not in blocks:
                blocks[buffer] = block = block_for(buffer)
                if block.first == step.at and (spent := _overwritable(step, buffer, blocks)):
                    spent.last, blocks[buffer] = block.last, spent
    return {buffer: block_for(buffer) for buffer in graph.results} | blocks


def _overwritable(step: Step, result: Buffer, blocks: dict[Buffer, _Block]) -> _Block | None:
    """The block of an input that the step reads for the last time, and may overwrite."""
    names = step.problem.overwritable()
    if not names or result is not step[step.problem.outputs[0].name] or step in result.readers:
        return None
    for buffer in (step[name] for name in names):
        alike = all(name in names for name, other in step.buffers.items() if other is buffer)
        if alike and buffer in blocks and blocks[buffer].last == step.at:
            return blocks[buffer]
    return None


class Loan(Storage):
    """A gradient left in the arena. If it is still wanted at the next replay, it moves out."""

    __slots__ = ("dtype",)
    dtype: DType | None  # None once it has moved

    def pinned(self) -> Memory:
        if (dtype := self.dtype) is not None:
            borrowed, self.memory = self.memory, self.device.allocate(self.memory.nbytes)
            self.dtype = None
            copy = copying(borrowed.nbytes // dtype.itemsize, dtype, dtype)
            self.device.run(copy, borrowed, self.memory)
        return self.memory


@dataclass
class Arena:
    """Shared by the recordings of one function, as only one of them runs at a time."""

    device: Device
    memory: Memory | None = None
    loans: list[ref[Loan]] = field(default_factory=list)

    def reserve(self, nbytes: int) -> Memory:
        if self.memory is None or self.memory.nbytes < nbytes:
            self.memory = self.device.allocate(max(nbytes, ALIGNMENT))
        return self.memory

    def lend(self, memory: Memory, dtype: DType) -> Storage:
        loan = Loan(self.device, memory)
        loan.dtype = dtype
        self.loans.append(ref(loan))
        return loan

    def reclaim(self) -> None:
        for held in self.loans:
            if (loan := held()) is not None:
                loan.pinned()
        self.loans.clear()
