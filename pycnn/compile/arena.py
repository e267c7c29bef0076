"""One block of memory for all of a function's temporaries, each placed where a dead one was."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet, ref

from pycnn.backends import Device, Memory
from pycnn.backends.plan import ALIGNMENT, round_up
from pycnn.compile.branching import horizons
from pycnn.compile.graph import Buffer, Graph, Step
from pycnn.core.storage import Storage, copying
from pycnn.dtypes import DType

# Up to here, starting a kernel on the CPU costs more than the copy that it would make.
_SMALL_BYTES = 2**16


@dataclass(eq=False)
class _Block:
    nbytes: int
    first: float  # the places of the first and last steps that need it
    last: float
    offset: int = 0


def place(
    graph: Graph, elsewhere: Collection[Buffer] = (), branched: bool = False
) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset, and the size of the arena. The largest choose first.

    If `branched`, steps that may run side by side share no memory that would put them in order.
    """
    ends = horizons(graph) if branched else {step: step.at for step in graph}
    blocks = _lifetimes(graph, elsewhere, ends)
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


def _lifetimes(
    graph: Graph, elsewhere: Collection[Buffer], ends: Mapping[Step, int]
) -> dict[Buffer, _Block]:
    def block_for(buffer: Buffer) -> _Block:
        users = buffer.readers + buffer.writers
        places = [at for step in users for at in (step.at, ends[step])] or [0]
        # An input lasts to the end too, so that a replay can be timed again as it stands.
        first = -1 if buffer in graph.inputs else min(places)
        last = float("inf") if buffer in graph.inputs or buffer in graph.results else max(places)
        return _Block(round_up(buffer.nbytes, ALIGNMENT), first, last)

    blocks: dict[Buffer, _Block] = {}
    for step in graph:
        for buffer in step.buffers.values():
            if not buffer.outside and buffer not in blocks and buffer not in elsewhere:
                blocks[buffer] = block = block_for(buffer)
                if block.first == step.at and (spent := _overwritable(step, buffer, blocks, ends)):
                    spent.last, blocks[buffer] = block.last, spent
    return {each: block_for(each) for each in graph.results if each not in elsewhere} | blocks


def _overwritable(
    step: Step, result: Buffer, blocks: dict[Buffer, _Block], ends: Mapping[Step, int]
) -> _Block | None:
    """The block of an input that the step reads for the last time, and may overwrite."""
    names = step.problem.overwritable()
    if not names or result is not step[step.problem.outputs[0].name] or step in result.readers:
        return None
    for buffer in (step[name] for name in names):
        alike = all(name in names for name, other in step.buffers.items() if other is buffer)
        others = (each for each in buffer.readers + buffer.writers if each is not step)
        alone = all(ends[each] < step.at for each in others)
        if alike and alone and buffer in blocks and blocks[buffer].last == ends[step]:
            return blocks[buffer]
    return None


def copy(device: Device, source: Memory, target: Memory, dtype: DType) -> None:
    if (nbytes := target.nbytes) <= _SMALL_BYTES and device.type == "cpu":
        target[:] = source  # type: ignore[index]
    else:
        device.run(copying(nbytes // dtype.itemsize, dtype, dtype), source, target)


class Borrowed(Storage):
    """A value left in the arena. If it is still wanted at the arena's next use, it moves out."""

    __slots__ = ("borrowed_as",)
    borrowed_as: DType | None  # None while the memory is its own

    def pinned(self) -> Memory:
        borrowed = self.memory
        if (dtype := self.borrowed_as) is not None:
            own = self.device.allocate(borrowed.nbytes)
            copy(self.device, borrowed, own, dtype)
            self.memory, self.borrowed_as = own, None
        return self.memory


class Arena:
    """Shared by the programs of one function, as only one of them runs at a time."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.bindings: WeakSet[Any] = WeakSet()  # all that have its addresses built in
        self._memory: Memory | None = None
        self._lent: list[ref[Borrowed]] = []
        self.left_in_place: Any = None  # all that is lent, as its borrower may use it again

    def reserve(self, nbytes: int) -> Memory:
        if self._memory is None or self._memory.nbytes < nbytes:
            self.reclaim()
            for binding in self.bindings:
                binding.unbind()
            self._memory = None  # the old block goes first
            self._memory = self.device.allocate(max(nbytes, ALIGNMENT))
        return self._memory

    def lend(self, storage: Borrowed, memory: Memory, dtype: DType) -> None:
        storage.memory, storage.borrowed_as = memory, dtype
        self._lent.append(ref(storage))

    def lend_all(
        self, wanted: Mapping[Any, tuple[Buffer, DType]], memory: Mapping[Buffer, Memory]
    ) -> dict[Any, Any]:
        """A borrowed storage on each of those buffers, under the same keys."""
        lent, device = {}, self.device
        for key, (buffer, dtype) in wanted.items():
            storage = lent[key] = Borrowed(device, memory[buffer])
            storage.borrowed_as = dtype
        self._lent += map(ref, lent.values())
        return lent

    def reclaim(self, but: Collection[Borrowed] = ()) -> None:
        self.left_in_place = None
        if self._lent:
            lent, self._lent = self._lent, []
            for held in lent:
                if (storage := held()) in but:
                    self._lent.append(held)
                elif storage is not None:
                    storage.pinned()
