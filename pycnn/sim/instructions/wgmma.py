"""wgmma, Hopper's asynchronous matrix product for four warps, and setmaxnreg."""

import re
from dataclasses import dataclass

import numpy as np

from pycnn.sim import async_proxy, layouts
from pycnn.sim.decoder import Decoder, Run, do_nothing, instruction
from pycnn.sim.fault import LaneFault, Unsupported
from pycnn.sim.instructions.warp import gather_whole
from pycnn.sim.machine import Machine
from pycnn.sim.memory import Access
from pycnn.sim.tensor_core import ELEMENTS_PER_REGISTER, Adder, multiply_matrices, operand_values
from pycnn.sim.types import F32, PRED, U32, U64, WARP
from pycnn.sim.warpgroups import WARPGROUP, Warpgroup, Warpgroups

ROWS = 64


def _begin(decoder: Decoder, lanes: int) -> None:
    if (target := decoder.linked.module.target) != "sm_90a":
        raise Unsupported(f"it needs sm_90a, but the target is {target}")
    gather_whole(decoder, lanes)


@instruction("setmaxnreg")
def set_register_limit(decoder: Decoder) -> Run:
    _begin(decoder, WARP)  # the warps of one group may do this at different places
    decoder.choice("inc", "dec")
    decoder.require("u32")
    if decoder.integer() not in range(24, 257, 8):
        raise Unsupported("the count must be a multiple of 8 from 24 to 256")
    return do_nothing


@instruction("wgmma")
def warpgroup_mma(decoder: Decoder) -> Run:
    _begin(decoder, WARPGROUP)
    decoder.op.has_effects = True
    action = decoder.choice("mma_async", "fence", "commit_group", "wait_group")
    if action == "mma_async":
        return _Product(decoder).run
    allowed = decoder.integer() if action == "wait_group" else 0

    def run(machine: Machine) -> None:
        for warpgroup in machine.unit(Warpgroups).active():
            if action == "fence":
                warpgroup.fence()
            elif action == "commit_group":
                warpgroup.groups.commit()
            else:
                warpgroup.groups.wait(machine, warpgroup.lanes, warpgroup.agent, allowed)

    return run


def _in_warpgroup(fragment: np.ndarray) -> np.ndarray:
    """A layout of 16 rows, repeated for four warps: by register, then by lane and element."""
    warps = np.arange(WARPGROUP // WARP).reshape(1, -1, 1) * fragment.size
    return (fragment.reshape(len(fragment), 1, -1) + warps).reshape(len(fragment), -1)


@dataclass
class _SharedOperand:
    descriptor: int  # a slot
    extent: int  # along m or n
    is_k_major: bool = True


class _Product:
    """D = A B^T + D, where A is 64 x k in shared memory or registers and B is n x k."""

    def __init__(self, decoder: Decoder) -> None:
        form = re.fullmatch(
            r"m64n(\d+)k(16|8)\.f32\.(f16|bf16|tf32)\.\3", ".".join(decoder.modifiers)
        )
        if (
            not form
            or int(form[1]) not in range(8, 257, 8)
            or (form[2] == "8") != (form[3] == "tf32")
        ):
            raise Unsupported("only f16, bf16 or tf32 operands with f32 sums are known")
        decoder.modifiers.clear()
        n, self.k, self.operand, op = int(form[1]), int(form[2]), form[3], decoder.op
        self.access = Access(op.instruction, "read", "shared", 4, 4, uses_banks=False)
        self.adder = Adder.of(decoder.architecture, self.operand)
        self.sum_places = _in_warpgroup(layouts.accumulator(n))
        self.a_places = _in_warpgroup(layouts.a_fragment(self.k, ELEMENTS_PER_REGISTER[form[3]]))

        self.sums = decoder.targets(F32, n // 2)
        op.reads += self.sums
        op.payload = self.sums  # they may start undefined if they are to be overwritten
        self.a_registers = decoder.sources(U32, 4) if decoder.next_is_vector() else []
        self.a = None if self.a_registers else _SharedOperand(decoder.source(U64), ROWS)
        self.b = _SharedOperand(decoder.source(U64), n)
        op.holds = self.sums + self.a_registers
        self.accumulates = decoder.source(PRED)
        self.sign = _immediate(decoder, 1, -1) * _immediate(decoder, 1, -1)
        for shared in (self.a, self.b):
            if shared and self.operand != "tf32":
                shared.is_k_major = _immediate(decoder, 0, 1) == 0

    def run(self, machine: Machine) -> None:
        sums = machine.read_all(self.sums, F32)
        for warpgroup in machine.unit(Warpgroups).active():
            a = self._read(warpgroup, self.a) if self.a else self._gather_a(warpgroup)
            b, c = self._read(warpgroup, self.b).T, np.zeros((ROWS, self.b.extent), F32)
            if _uniform(warpgroup, self.accumulates, PRED):
                c.put(self.sum_places, sums[:, warpgroup.span])
            product = multiply_matrices(a * self.sign, b, c, self.adder)
            sums[:, warpgroup.span] = product.take(self.sum_places)
            warpgroup.issue(self.sums, self.a_registers)
        machine.write_all(self.sums, sums)

    def _gather_a(self, warpgroup: Warpgroup) -> np.ndarray:
        words = warpgroup.machine.read_all(self.a_registers, U32)[:, warpgroup.span]
        a = np.empty((ROWS, self.k), F32)
        a.put(self.a_places, operand_values(words, self.operand))
        return a

    def _read(self, warpgroup: Warpgroup, operand: _SharedOperand) -> np.ndarray:
        """An operand as a matrix with k last. The warpgroup's lanes share out its chunks."""
        machine = warpgroup.machine
        descriptor = layouts.Descriptor.unpack(_uniform(warpgroup, operand.descriptor, U64))
        width = descriptor.swizzle
        if descriptor.base_offset or (width and descriptor.start % (8 * width) >= width):
            reason = f"misaligned operand: {descriptor} does not start a swizzle pattern"
            raise LaneFault(warpgroup.lanes[0], reason)
        chunks = layouts.operand_chunks(descriptor, operand.extent, operand.is_k_major)
        lanes = warpgroup.lanes[np.arange(chunks.size) * WARPGROUP // chunks.size]
        (located,) = machine.memory.locate(self.access, lanes, chunks.ravel())
        words = async_proxy.read(machine, located, warpgroup.agent).T.reshape(len(chunks), -1)
        values = operand_values(np.ascontiguousarray(words), self.operand)
        return values if operand.is_k_major else values.T


def _immediate(decoder: Decoder, *allowed: int) -> int:
    if (value := decoder.integer()) not in allowed:
        raise Unsupported(f"expected one of {allowed}, got {value}")
    return value


def _uniform(warpgroup: Warpgroup, slot: int, dtype: np.dtype) -> int:
    values = warpgroup.machine.read(slot, dtype)[warpgroup.span]
    if (differs := values != values[0]).any():
        raise LaneFault(
            warpgroup.lanes[differs.argmax()], "an operand differs within the warpgroup"
        )
    return int(values[0])
