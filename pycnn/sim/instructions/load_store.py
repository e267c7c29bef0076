"""ld and st."""

import numpy as np

from pycnn.sim.allocation import PARAM_WINDOW, window_origin
from pycnn.sim.decoder import Address, Decoder, Run, instruction
from pycnn.sim.fault import Unsupported
from pycnn.sim.lanes import Lanes
from pycnn.sim.machine import Machine
from pycnn.sim.memory import Access
from pycnn.sim.polling import Polls
from pycnn.sim.types import SCALARS, SIGNED, U64, UNSIGNED

SHARED = ("shared", "shared::cta", "shared::cluster")
SCOPES = ("cta", "cluster", "gpu", "sys")
PREFETCH_SIZES = ("L2::64B", "L2::128B", "L2::256B")
_CACHING = ("ca", "cg", "cs", "lu", "cv", "wb", "wt")
_EVICTION = tuple(f"L1::evict_{when}" for when in ("normal", "unchanged", "first", "last"))


def decode_space(decoder: Decoder, *others: str) -> str | None:
    space = decoder.option("global", *SHARED, *others)
    return space and space.partition("::")[0]


def base_addresses(machine: Machine, address: Address) -> np.ndarray:
    """Signed, because a 32-bit base may lie below zero and be brought back by its offset."""
    return machine.read(address.base, SIGNED[machine.registers[address.base].itemsize])


def addresses_of(machine: Machine, lanes: Lanes, address: Address) -> np.ndarray:
    return lanes.take(base_addresses(machine, address))


def skip_cache_policy(decoder: Decoder) -> None:
    if decoder.option("L2::cache_hint"):
        decoder.source(U64, decoder.operands.pop())


class _Form:
    """The modifiers that loads and stores share."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.space = decode_space(decoder, "local", "const", "param", "param::entry", "param::func")
        self.order = decoder.option("weak", "volatile", "relaxed", "acquire", "release") or "weak"
        self.scope = None if self.order in ("weak", "volatile") else decoder.choice(*SCOPES)
        for hints in (_CACHING, (*_EVICTION, "L1::no_allocate"), PREFETCH_SIZES):
            decoder.option(*hints)
        skip_cache_policy(decoder)
        self.count = int((decoder.option("v2", "v4") or "v1")[1:])
        self.dtype = decoder.type(SCALARS)

    def access(self, verb: str, address: Address) -> Access:
        space = address.space if self.space in (None, "param") and address.space else self.space
        # Volatile is how threads signal through global memory; in shared memory it excuses no race.
        is_atomic = self.order != "weak" and (self.order, space) != ("volatile", "shared")
        instruction, width = self.decoder.op.instruction, self.dtype.itemsize
        return Access(instruction, verb, space, width, self.count, address.offset, is_atomic)


@instruction("ld", "ldu")
def load(decoder: Decoder) -> Run:
    decoder.option("nc")
    form = _Form(decoder)
    dtype, op = form.dtype, decoder.op
    targets = [decoder.target(dtype, text, or_wider=True) for text in decoder.vector(form.count)]
    address = decoder.address()
    access = form.access("read", address)
    register = SIGNED[max(decoder.slots.dtypes[slot].itemsize for slot in targets)]
    extends = register.itemsize > dtype.itemsize
    element = dtype if dtype.kind == "i" else UNSIGNED[dtype.itemsize]
    if address.space == "param":
        return _load_parameter(decoder, address, targets, element, register)
    op.has_effects, op.access = True, access

    def run(machine: Machine) -> None:
        active = machine.active
        addresses = addresses_of(machine, active, address)
        values = machine.memory.load(access, active.index, addresses)
        if access.is_atomic:
            machine.clocks.order_atomics(active.index, publishes=False, observes=True)
        if form.order != "weak":
            machine.unit(Polls).note(op, addresses, values)
        if extends:
            values = values.view(element).astype(register)
        machine.write_all(targets, active.to_all_lanes(values))

    return run


def _load_parameter(
    decoder: Decoder, address: Address, targets: list[int], element: np.dtype, register: np.dtype
) -> Run:
    """A named kernel parameter is the same for all lanes, and can be checked now."""
    start = decoder.slots.constants[address.base] + address.offset - window_origin(PARAM_WINDOW)
    stop = start + len(targets) * element.itemsize
    if start < 0 or stop > decoder.linked.parameters.nbytes or start % element.itemsize:
        raise Unsupported("the read is misaligned or out-of-bounds")

    def run(machine: Machine) -> None:
        values = machine.launch.parameters.data[start:stop].view(element).astype(register)
        machine.write_all(targets, values[:, None].repeat(machine.size, axis=1))

    return run


@instruction("st")
def store(decoder: Decoder) -> Run:
    form = _Form(decoder)
    address = decoder.address()
    access, word = form.access("write", address), UNSIGNED[form.dtype.itemsize]
    sources = [
        decoder.source(form.dtype, text, or_wider=True) for text in decoder.vector(form.count)
    ]
    held_as = [(slot, UNSIGNED[decoder.slots.dtypes[slot].itemsize]) for slot in sources]
    decoder.op.has_effects = True
    if access.space in ("shared", "local"):  # compilers spill and stage padding along with data
        decoder.op.payload = set(sources) - {address.base}

    def run(machine: Machine) -> None:
        active = machine.active
        if form.order == "release":
            machine.clocks.fence(active, form.scope)
        values = np.array([machine.read(slot, dtype) for slot, dtype in held_as], word)
        addresses = addresses_of(machine, active, address)
        machine.memory.store(access, active.index, addresses, active.take(values))
        if access.is_atomic:
            machine.clocks.order_atomics(active.index, publishes=True, observes=False)

    return run
