"""mma.sync, and ldmatrix and stmatrix, which move its fragments."""

from functools import lru_cache

import numpy as np

from pycnn.sim import layouts
from pycnn.sim.decoder import Decoder, Run, instruction
from pycnn.sim.fault import Unsupported
from pycnn.sim.instructions.load_store import addresses_of
from pycnn.sim.instructions.warp import gather_whole
from pycnn.sim.lanes import Lanes
from pycnn.sim.machine import Machine
from pycnn.sim.memory import Access
from pycnn.sim.tensor_core import ELEMENTS_PER_REGISTER, Adder, multiply_fragments
from pycnn.sim.types import U16, U32, WARP

# The oldest architecture for each shape and operand type.
_SHAPES = {
    ("m16n8k8", "f16"): 75,
    ("m16n8k8", "bf16"): 80,
    ("m16n8k16", "f16"): 80,
    ("m16n8k16", "bf16"): 80,
    ("m16n8k4", "tf32"): 80,
    ("m16n8k8", "tf32"): 80,
}


@instruction("mma")
def multiply_accumulate(decoder: Decoder) -> Run:
    gather_whole(decoder)
    shape, operand = decoder.choice("m16n8k4", "m16n8k8", "m16n8k16"), decoder.modifiers[-2]
    if (shape, operand) not in _SHAPES or decoder.modifiers != [
        "row",
        "col",
        "f32",
        operand,
        operand,
        "f32",
    ]:
        raise Unsupported("only .row.col with f16, bf16 or tf32 operands and f32 sums is known")
    decoder.modifiers.clear()
    decoder.needs_architecture(_SHAPES[shape, operand])
    k, elements = int(shape.partition("k")[2]), ELEMENTS_PER_REGISTER[operand]
    fragments = (
        layouts.a_fragment(k, elements),
        layouts.b_fragment(k, elements),
        layouts.accumulator(8),
    )
    adder, targets = Adder.of(decoder.architecture, operand), decoder.targets(U32, 4)
    sources = [slot for layout in fragments for slot in decoder.sources(U32, len(layout))]

    def run(machine: Machine) -> None:
        registers = machine.read_all(sources, U32)
        machine.write_all(targets, multiply_fragments(registers, operand, adder, *fragments))

    return run


class _MatrixRows:
    """The 16-byte rows of some 8 x 8 matrices; lanes 8i to 8i + 7 address those of matrix i."""

    def __init__(self, decoder: Decoder, architecture: int) -> None:
        decoder.needs_architecture(architecture)
        gather_whole(decoder)
        decoder.require("m8n8", "b16")
        self.count = int(decoder.choice("x1", "x2", "x4")[1:])
        self.space = "shared" if decoder.option("shared", "shared::cta") else None
        decoder.op.has_effects = True
        fragment = layouts.matrix_fragment(bool(decoder.option("trans")))
        self._fragment = tuple(fragment.ravel().tolist())

    def addressing(self, machine: Machine) -> Lanes:
        if self.count == 4:
            return machine.active
        return machine.active.where(machine.lane_in_warp < 8 * self.count)

    def index(self, warps: int) -> np.ndarray:
        return _places_of_halves(self._fragment, self.count, warps)


@lru_cache(64)
def _places_of_halves(fragment: tuple[int, ...], matrices: int, warps: int) -> np.ndarray:
    """For each half of each register, its place among the rows' halves as Memory arranges them."""
    matrix, warp, _ = np.ogrid[:matrices, :warps, :1]
    row, column = np.divmod(fragment, 8)
    addresser = (warp * matrices + matrix) * 8 + row
    word = column // 2 * (warps * matrices * 8) + addresser
    return (2 * word + column % 2).reshape(matrices, -1)


@instruction("ldmatrix")
def load_matrices(decoder: Decoder) -> Run:
    rows = _MatrixRows(decoder, 75)
    targets, address = decoder.targets(U32, rows.count), decoder.address()
    access = Access(decoder.op.instruction, "read", rows.space, 4, 4, address.offset)

    def run(machine: Machine) -> None:
        active, lanes = machine.active, rows.addressing(machine)
        words = machine.memory.load(access, lanes.index, addresses_of(machine, lanes, address))
        halves = words.view(U16).take(rows.index(active.count // WARP))
        machine.write_all(targets, active.to_all_lanes(halves.view(U32)))

    return run


@instruction("stmatrix")
def store_matrices(decoder: Decoder) -> Run:
    rows = _MatrixRows(decoder, 90)
    address, sources = decoder.address(), decoder.sources(U32, rows.count)
    access = Access(decoder.op.instruction, "write", rows.space, 4, 4, address.offset)
    decoder.op.payload = sources

    def run(machine: Machine) -> None:
        active, lanes = machine.active, rows.addressing(machine)
        words = np.empty((4, lanes.count), U32)
        halves = active.take(machine.read_all(sources, U32)).view(U16)
        words.view(U16).put(rows.index(active.count // WARP), halves)
        machine.memory.store(access, lanes.index, addresses_of(machine, lanes, address), words)

    return run
