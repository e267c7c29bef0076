"""Decodes one instruction: a closure over register slots, and what it reads and writes.

The modules of `instructions` register a builder for each mnemonic. A builder takes the modifiers
and operands that it understands from a Decoder, and whatever is left over is refused.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from pycnn.sim.fault import Unsupported
from pycnn.sim.lanes import Lanes
from pycnn.sim.linker import Frame, Linked, find_variable
from pycnn.sim.parser import literal_bits, split_list
from pycnn.sim.special import SPECIAL_REGISTERS
from pycnn.sim.syntax import Instruction, Scope
from pycnn.sim.types import PRED, U64, UNSIGNED

if TYPE_CHECKING:
    from pycnn.sim.machine import Machine
    from pycnn.sim.memory import Access

Run = Callable[["Machine"], None]
# Gives those of the lanes that have arrived that may go on.
WaitCondition = Callable[["Machine", Lanes], Lanes]
Builder = Callable[["Decoder"], Run]

EXIT = -1
_ADDRESS = re.compile(r"\[\s*([%\w$]+)\s*(?:\+\s*(-?\w+))?\s*\]")
_OPCODE_PART = re.compile(r"cp\.async(?:\.bulk)?|[^.]+")
_builders: dict[tuple[str, str | None], Builder] = {}


def instruction(
    *mnemonics: str, types: Iterable[str | None] = (None,)
) -> Callable[[Builder], Builder]:
    """Register a builder; with `types`, only for opcodes that end in one of them."""

    def register(builder: Builder) -> Builder:
        _builders.update({(name, last): builder for name in mnemonics for last in types})
        return builder

    return register


def do_nothing(machine: Machine) -> None:
    """The body of an instruction whose whole effect is on scheduling."""


@dataclass(eq=False, slots=True)
class DecodedOp:
    instruction: Instruction
    run: Run = do_nothing
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    guard: int | None = None  # the slot of a predicate
    guard_negated: bool = False
    jumps: list[int] = field(default_factory=list)  # places in the flat body, or EXIT
    selector: int | None = None  # the slot that chooses among several jumps
    wait_condition: WaitCondition | None = None
    wait_key: object = None  # lanes that ended one wait would end the next with an equal key
    has_effects: bool = False  # on anything but registers
    payload: Collection[int] = ()  # reads that may be undefined without harm
    copied: int | None = None  # the source of a plain move
    holds: Collection[int] = ()  # registers that stay in use until a wait
    access: Access | None = None  # of a load, whose word k goes to writes[k]


class Slots:
    """Numbers a kernel's registers, constants and special registers."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.dtypes: list[np.dtype] = []
        self.constants: dict[int, int] = {}  # slot to bits
        self.specials: dict[int, str] = {}
        self.by_key: dict[object, int] = {}

    def slot(self, key: object, name: str, dtype: np.dtype) -> int:
        if key not in self.by_key:
            self.by_key[key] = len(self.names)
            self.names.append(name)
            self.dtypes.append(dtype)
        return self.by_key[key]

    def register(self, scope: Scope, name: str) -> int | None:
        slot = self.by_key.get((scope, name))
        if slot is None:
            if name in scope.registers:
                return self.slot((scope, name), name, scope.registers[name])
            return self.register(scope.parent, name) if scope.parent else None
        return slot

    def constant(self, bits: int, dtype: np.dtype) -> int:
        slot = self.slot((bits, dtype), str(bits), dtype)
        self.constants[slot] = bits
        return slot

    def special(self, name: str, dtype: np.dtype) -> int:
        slot = self.slot((name, dtype), name, dtype)
        self.specials[slot] = name
        return slot


@dataclass(frozen=True, slots=True)
class Address:
    base: int  # a slot
    offset: int
    space: str | None  # known if the base is a variable's name


class Decoder:
    """The modifiers and operands of one instruction, consumed from left to right."""

    def __init__(self, source: Instruction, frame: Frame, linked: Linked, slots: Slots) -> None:
        self.frame, self.linked, self.slots = frame, linked, slots
        self.op, self.scope = DecodedOp(source), source.scope
        self.mnemonic, *self.modifiers = _OPCODE_PART.findall(source.opcode)
        self.operands = source.operands.copy()

    def decode(self) -> DecodedOp:
        last = self.modifiers[-1] if self.modifiers else None
        builder = _builders.get((self.mnemonic, last)) or _builders.get((self.mnemonic, None))
        if not builder:
            raise Unsupported("the instruction is unknown")
        if guard := self.op.instruction.guard:
            self.op.guard = self.source(PRED, guard.lstrip("!"))
            self.op.guard_negated = guard.startswith("!")
        self.op.run = builder(self)
        if self.modifiers:
            raise Unsupported(f"the modifier .{self.modifiers[0]} is unknown here")
        if self.operands:
            raise Unsupported(f"the operand {self.operands[0]} is one too many")
        return self.op

    def option(self, *choices: str) -> str | None:
        """Consume the first modifier that is among `choices`, if there is one."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def choice(self, *choices: str) -> str:
        if modifier := self.option(*choices):
            return modifier
        raise Unsupported(f"expected one of the modifiers {', '.join(choices)}")

    def require(self, *modifiers: str) -> None:
        for modifier in modifiers:
            self.choice(modifier)

    def type(self, types: Mapping[str, np.dtype]) -> np.dtype:
        return types[self.choice(*types)]

    @property
    def architecture(self) -> int:
        return int(re.sub(r"\D", "", self.linked.module.target) or 0)

    def needs_architecture(self, minimum: int) -> None:
        if self.architecture < minimum:
            target = self.linked.module.target
            raise Unsupported(f"it needs sm_{minimum}, but the target is {target}")

    def operand(self) -> str:
        if not self.operands:
            raise Unsupported("an operand is missing")
        return self.operands.pop(0)

    def next_is_vector(self) -> bool:
        return bool(self.operands) and self.operands[0].startswith("{")

    def vector(self, length: int | None = None) -> list[str]:
        items = split_list(self.operand())
        if length not in (None, len(items)):
            raise Unsupported(f"expected a vector of {length} operands, got {len(items)}")
        return items

    def integer(self) -> int:
        return int(self.operand(), 0)

    def source(self, dtype: np.dtype, text: str | None = None, or_wider: bool = False) -> int:
        """The slot of a register, literal, special register or variable's address."""
        text = text or self.operand()
        slot = self.slots.register(self.scope, text)
        if slot is not None:
            self._check_width(slot, dtype, or_wider)
            self.op.reads.append(slot)
            return slot
        if text in SPECIAL_REGISTERS:
            return self.slots.special(text, dtype)
        if text[0] in "-0123456789":
            bits = literal_bits(text, dtype)
            return self.slots.constant(int(bits != 0) if dtype is PRED else bits, dtype)
        name, _, offset = text.partition("+")
        address = self._variable(name.strip())[1] + int(offset or "0", 0)
        if address >> 8 * dtype.itemsize:
            raise Unsupported(f"the address of {name} needs 64 bits")
        return self.slots.constant(address, dtype)

    def target(self, dtype: np.dtype, text: str | None = None, or_wider: bool = False) -> int:
        text = text or self.operand()
        if text == "_":
            slot = self.slots.slot(("_", dtype), text, dtype)
        elif (found := self.slots.register(self.scope, text)) is not None:
            slot = found
            self._check_width(slot, dtype, or_wider)
        else:
            raise Unsupported(f"{text} is not a register")
        self.op.writes.append(slot)
        return slot

    def sources(self, dtype: np.dtype, length: int | None = None) -> list[int]:
        return [self.source(dtype, text) for text in self.vector(length)]

    def targets(self, dtype: np.dtype, length: int | None = None) -> list[int]:
        return [self.target(dtype, text) for text in self.vector(length)]

    def target_pair(self, dtype: np.dtype) -> tuple[int, int]:
        """The slots of "d" or "d|p"."""
        first, _, second = self.operand().partition("|")
        return self.target(dtype, first.strip()), self.target(PRED, second.strip() or "_")

    def negatable_predicate(self) -> tuple[int, bool]:
        text = self.operand()
        return self.source(PRED, text.lstrip("!")), text.startswith("!")

    def address(self, text: str | None = None) -> Address:
        match = _ADDRESS.fullmatch(text or self.operand())
        if not match:
            raise Unsupported("expected an address of the form [base+offset]")
        base, offset = match[1], int(match[2] or "0", 0)
        if self.slots.register(self.scope, base) is not None or base.isdigit():
            return Address(self.source(UNSIGNED[4], base, or_wider=True), offset, None)
        space, address = self._variable(base)
        return Address(self.slots.constant(address, U64), offset, space)

    def label(self, name: str) -> int:
        for scope in self.scope.outwards():
            if name in scope.labels:
                return self.frame.places[scope.labels[name]]
        raise Unsupported(f"{name} is not a label")

    def _variable(self, name: str) -> tuple[str, int]:
        if variable := find_variable(self.scope, name):
            return self.linked.address(variable, self.frame)
        raise Unsupported(f"the operand {name} is unknown")

    def _check_width(self, slot: int, dtype: np.dtype, or_wider: bool) -> None:
        declared = self.slots.dtypes[slot]
        excess = declared.itemsize - dtype.itemsize
        if excess < 0 or (excess and not or_wider) or (declared is PRED) != (dtype is PRED):
            raise Unsupported(f"{self.slots.names[slot]} is not a register for {dtype}")
