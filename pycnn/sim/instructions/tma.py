"""cp.async.bulk.tensor in tiled mode: TMA's copies of boxes between global and shared memory."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from pycnn.sim import async_proxy, layouts, tensor_map
from pycnn.sim.async_proxy import Groups
from pycnn.sim.decoder import Address, Decoder, Run, instruction
from pycnn.sim.fault import LaneFault, Unsupported
from pycnn.sim.instructions.load_store import base_addresses, skip_cache_policy
from pycnn.sim.instructions.mbarrier import decode_barrier
from pycnn.sim.lanes import Lanes
from pycnn.sim.machine import Machine
from pycnn.sim.mbarriers import Mbarriers
from pycnn.sim.memory import Access, Located
from pycnn.sim.parser import split_list
from pycnn.sim.tensor_map import TensorMap
from pycnn.sim.types import S32, U32, UNSIGNED

CHUNK = 16


class BulkStores:
    """Each lane's stores. Reading the source and writing the result are waited for separately."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.groups: defaultdict[tuple[str, int], Groups] = defaultdict(Groups)

    def agent(self, verb: str, lane: int) -> int:
        return self.machine.clocks.agent((verb, self.machine.thread[lane]), lane)

    def note_issue(self, lane: int) -> None:
        for verb in ("read", "write"):
            self.groups[verb, lane].issued = self.machine.clocks.now

    def commit(self) -> None:
        for (_, lane), groups in self.groups.items():
            if self.machine.active.mask[lane]:
                groups.commit()

    def wait(self, allowed: int, only_reads: bool) -> None:
        for (verb, lane), groups in self.groups.items():
            if self.machine.active.mask[lane] and (verb == "read" or not only_reads):
                groups.wait(self.machine, np.array([lane]), self.agent(verb, lane), allowed)

    def on_exit(self, lanes: Lanes) -> None:
        for (verb, lane), groups in self.groups.items():
            if verb == "read" and lanes.mask[lane] and groups.is_busy:
                raise LaneFault(lane, "the thread exits with a TMA store in flight")


@dataclass
class _Box:
    """One copy: its chunks in shared memory, and those of its units that lie inside the tensor."""

    shared: Located
    unit: int  # a chunk, or an element if the tensor's rows end within one
    inside: np.ndarray
    addresses: np.ndarray

    def global_access(self, verb: str) -> Access:
        width = min(self.unit, 4)
        return Access(self.shared.access.instruction, verb, "global", width, self.unit // width)

    @property
    def issuer(self) -> np.ndarray:
        return self.shared.lanes[:1].repeat(len(self.addresses))


class _Tensor:
    """The operand [map, {coordinates}]."""

    def __init__(self, decoder: Decoder, rank: int) -> None:
        match = re.fullmatch(r"\[([^,]*),\s*(\{.*\})\s*\]", decoder.operand())
        if not match or len(split_list(match[2])) != rank:
            raise Unsupported(f"expected a tensor map and {rank} coordinates")
        self.instruction = decoder.op.instruction
        self.map = decoder.address(f"[{match[1]}]")
        self.corner = [decoder.source(S32, text) for text in split_list(match[2])]

    def cut(self, machine: Machine, lane: int, shared: Address, verb: str) -> _Box:
        """`verb` is what happens to shared memory."""
        tensor = self._read_map(machine, lane)
        corner = [int(machine.read(slot, S32)[lane]) for slot in self.corner]
        start = _address(machine, lane, shared)
        if problem := _find_problem(tensor, corner, start, is_store=verb == "read"):
            raise LaneFault(lane, problem)
        unit = tensor.itemsize if tensor.extents[0] * tensor.itemsize % CHUNK else CHUNK
        addresses, inside = tensor.cut(corner, unit)
        chunks = layouts.swizzled(start + np.arange(0, len(inside) * unit, CHUNK), tensor.swizzle)
        access = Access(self.instruction, verb, "shared", 4, CHUNK // 4, uses_banks=False)
        (located,) = machine.memory.locate(access, np.full(len(chunks), lane), chunks)
        return _Box(located, unit, inside, addresses[inside])

    def _read_map(self, machine: Machine, lane: int) -> TensorMap:
        halves = _address(machine, lane, self.map) + np.array([0, 64])
        access = Access(self.instruction, "read", None, 4, 16)
        (located,) = machine.memory.locate(access, np.full(2, lane), halves)
        if located.region.space not in ("param", "global"):
            raise LaneFault(lane, "a tensor map must be __grid_constant__, or in global memory")
        if tensor := tensor_map.decode(machine.memory.read(located).T.tobytes()):
            return tensor
        raise LaneFault(lane, "there is no tensor map at the address")


def _address(machine: Machine, lane: int, address: Address) -> int:
    return int(base_addresses(machine, address)[lane]) + address.offset


def _find_problem(tensor: TensorMap, corner: list[int], start: int, is_store: bool) -> str | None:
    alignment = max(128, 8 * tensor.swizzle)
    if len(corner) != len(tensor.extents):
        return f"{len(corner)} coordinates for a tensor map of rank {len(tensor.extents)}"
    if start % alignment:
        return f"misaligned box: shared address {start} is not a multiple of {alignment}"
    if corner[0] * tensor.itemsize % CHUNK:
        return f"misaligned box: the innermost coordinate {corner[0]} is not on {CHUNK} bytes"
    if is_store and min(corner) < 0:
        return f"a TMA store cannot start at the negative coordinates {corner}"
    if tensor.swizzle > tensor.row_bytes:
        return "the simulator does not know the layout of a box narrower than its swizzle"
    return None


@instruction("cp.async.bulk")
def bulk_copy(decoder: Decoder) -> Run:
    decoder.needs_architecture(90)
    decoder.op.has_effects = True
    action = decoder.choice("tensor", "commit_group", "wait_group")
    if action == "commit_group":
        return lambda machine: machine.unit(BulkStores).commit()
    if action == "wait_group":
        allowed, only_reads = decoder.integer(), bool(decoder.option("read"))
        return lambda machine: machine.unit(BulkStores).wait(allowed, only_reads)
    rank = int(decoder.choice("1d", "2d", "3d", "4d", "5d")[0])
    decoder.option("tile")
    skip_cache_policy(decoder)
    is_store = decoder.choice("global", "shared::cta", "shared::cluster") == "global"
    return _store(decoder, rank) if is_store else _load(decoder, rank)


def _load(decoder: Decoder, rank: int) -> Run:
    decoder.require("global", "mbarrier::complete_tx::bytes")
    destination, tensor = decoder.address(), _Tensor(decoder, rank)
    locate_barrier = decode_barrier(decoder, "shared")

    def run(machine: Machine) -> None:
        barriers = machine.unit(Mbarriers)
        for barrier, lanes in barriers.find(locate_barrier(machine, machine.active)):
            for lane in lanes.tolist():
                box = tensor.cut(machine, lane, destination, "write")
                access = box.global_access("read")
                units = np.zeros((len(box.inside), access.count), UNSIGNED[access.width])
                if len(box.addresses):
                    units[box.inside] = machine.memory.load(access, box.issuer, box.addresses).T
                agent = machine.clocks.agent(("mbarrier", barrier.address), lane)
                async_proxy.write(
                    machine, box.shared, units.ravel().view(U32).reshape(-1, 4).T, agent
                )
                barriers.deliver(barrier, lane, units.nbytes, agent)

    return run


def _store(decoder: Decoder, rank: int) -> Run:
    decoder.require("shared::cta", "bulk_group")
    tensor, source = _Tensor(decoder, rank), decoder.address()

    def run(machine: Machine) -> None:
        stores, memory = machine.unit(BulkStores), machine.memory
        for lane in machine.active.index.tolist():
            box = tensor.cut(machine, lane, source, "read")
            access = box.global_access("write")
            words = async_proxy.read(machine, box.shared, stores.agent("read", lane))
            units = words.T.ravel().view(UNSIGNED[access.width]).reshape(-1, access.count)
            if len(box.addresses):
                for located in memory.locate(access, box.issuer, box.addresses):
                    values = units[box.inside][located.part].T
                    memory.write(located, values, stores.agent("write", lane))
            stores.note_issue(lane)

    return run
