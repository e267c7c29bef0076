"""Gives one kernel a flat body, with calls inlined, and gives its variables addresses."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field

import numpy as np

from pycnn.sim.allocation import GAP, LOCAL_WINDOW, PARAM_WINDOW, Allocation, window_origin
from pycnn.sim.fault import Fault, Unsupported
from pycnn.sim.parser import literal_bits, split_list
from pycnn.sim.syntax import Function, Instruction, Module, Scope, Variable
from pycnn.sim.types import UNSIGNED, round_up

SHARED_START = 1024  # as on recent GPUs; it also makes a null shared address fault
GAP_BYTES = 128  # one row of banks, so that gaps change no bank number

# Like a loaded module's, these keep their contents from one launch to the next.
_module_variables: weakref.WeakKeyDictionary[Variable, Allocation] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Frame:
    """One inlined copy of a function."""

    function: Function
    caller: Frame | None = None
    arguments: dict[Variable, Variable] = field(default_factory=dict)  # formal to actual
    places: list[int] = field(default_factory=list)  # in the flat body, and one for the end

    def is_inside(self, function: Function) -> bool:
        return self.function is function or bool(self.caller and self.caller.is_inside(function))


class Layout:
    """The variables of one memory space, with gaps between them that catch overruns."""

    def __init__(self, gap: int = GAP_BYTES) -> None:
        self.gap = gap
        self.offsets: dict[Variable, int] = {}
        self.nbytes = 0

    def place(self, variable: Variable) -> int:
        if variable not in self.offsets:
            start = round_up(self.nbytes + self.gap, variable.align) if self.offsets else 0
            self.offsets[variable] = start
            self.nbytes = start + variable.nbytes
        return self.offsets[variable]

    def initial_states(self, extra_bytes: int = 0) -> np.ndarray:
        """The state of each byte at the start, with `extra_bytes` added to the last variable."""
        states = np.full(round_up(self.nbytes + extra_bytes, GAP_BYTES), GAP, np.uint8)
        for variable, offset in self.offsets.items():
            states[offset : offset + variable.nbytes] = 0
        states[self.nbytes : self.nbytes + extra_bytes] = 0
        return states


class Linked:
    """A kernel's instructions, each with its frame, and the layouts of its memory spaces."""

    def __init__(self, module: Module, kernel: Function) -> None:
        self.module, self.kernel = module, kernel
        self.body: list[tuple[Instruction, Frame]] = []
        self._inline(Frame(kernel))
        self.parameters, self.local, self.shared = Layout(gap=0), Layout(gap=16), Layout()
        for parameter in kernel.parameters:
            self.parameters.place(parameter)
        self._dynamic_shared = self._lay_out_shared()

    def address(self, variable: Variable, frame: Frame) -> tuple[str, int]:
        """The space in which a variable really lies, and its address there."""
        variable = frame.arguments.get(variable, variable)
        if variable in self.parameters.offsets:
            return "param", window_origin(PARAM_WINDOW) + self.parameters.offsets[variable]
        if variable.space in ("local", "param"):  # the arguments of calls are private to a thread
            return "local", window_origin(LOCAL_WINDOW) + self.local.place(variable)
        if variable.space == "shared":
            placed = variable if variable.nbytes else self._dynamic_shared
            return "shared", SHARED_START + self.shared.place(placed)
        return variable.space, _module_variable(variable).address

    def _inline(self, frame: Frame) -> None:
        for instruction in frame.function.body:
            frame.places.append(len(self.body))
            self.body.append((instruction, frame))
            if instruction.opcode in ("call", "call.uni") and (
                callee := self._callee(instruction, frame)
            ):
                self._inline(callee)
        frame.places.append(len(self.body))

    def _callee(self, call: Instruction, caller: Frame) -> Frame | None:
        function = self.module.functions.get(called_name(call))
        if not function:
            return None
        if caller.is_inside(function):
            raise Fault(f"Unsupported PTX {call}: the call is recursive.")
        names = split_list(" ".join(text for text in call.operands if text.startswith("(")))
        actual = [find_variable(call.scope, name) for name in names]
        formal = function.results + function.parameters
        if len(actual) != len(formal) or not all(actual):
            raise Fault(f"Unsupported PTX {call}: each argument must be a .param variable.")
        return Frame(function, caller, {f: a for f, a in zip(formal, actual, strict=True) if a})

    def _lay_out_shared(self) -> Variable:
        """Place the static variables in use, then the start that all dynamic ones share."""
        scopes = dict.fromkeys(instruction.scope for instruction, _ in self.body)
        visible = dict.fromkeys(outer for scope in scopes for outer in scope.outwards())
        text = " ".join(" ".join(instruction.operands) for instruction, _ in self.body)
        used = [
            variable
            for scope in visible
            for variable in scope.variables.values()
            if variable.space == "shared" and variable.name in text
        ]
        for variable in used:
            if variable.nbytes:
                self.shared.place(variable)
        align = max((variable.align for variable in used if not variable.nbytes), default=1)
        dynamic = Variable("dynamic", "shared", UNSIGNED[1], 0, align, [])
        self.shared.place(dynamic)
        return dynamic


def called_name(call: Instruction) -> str:
    return next((text for text in call.operands if not text.startswith("(")), "")


def find_variable(scope: Scope, name: str) -> Variable | None:
    return next((s.variables[name] for s in scope.outwards() if name in s.variables), None)


def _module_variable(variable: Variable) -> Allocation:
    if variable not in _module_variables:
        if not variable.nbytes:
            raise Unsupported(f"{variable.name} is defined in another module")
        words = np.zeros(variable.nbytes, np.uint8).view(UNSIGNED[variable.dtype.itemsize])
        words[: len(variable.initial)] = [literal_bits(x, variable.dtype) for x in variable.initial]
        allocation = _module_variables[variable] = Allocation(variable.nbytes)
        allocation.write(words)
        allocation.storage.writable = variable.space != "const"
    return _module_variables[variable]
