"""Expressions as the CPU runs them: see kernels/cpu/expression.h and activation.h."""

import struct
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from pycnn.backends.plan import Pointer, pointer_to
from pycnn.dtypes import DType, int64
from pycnn.problems import Problem
from pycnn.problems.expression import ARITY, Expression, Node, is_number, number_of, parse

_FIRST_INPUT, _FIRST_TEMPORARY = 4, 12
_OPCODES = {op: code for code, op in enumerate(ARITY)} | {"end": -1, "number": -2}
_CLAMPS, _CURVES = ("copy", "relu", "relu6"), ("leaky_relu", "hardswish", "silu", "gelu")
_FORMS = (*_CLAMPS, *_CURVES, "interpreted")


def as_real(number: float, real: DType) -> float:
    if real == int64 and not -(2**63) <= number < 2**63:
        raise OverflowError(f"The constant {number} does not fit in a 64-bit integer.")
    return int(number) if real == int64 else float(number)


@lru_cache(1024)
def assembled(text: str, real: DType) -> bytes:
    """Instructions that read every input before they write a result, which may lie over one."""
    parsed, code = parse(text), []
    slots = {f"x{at}": _FIRST_INPUT + at for at in range(parsed.arity)}
    slots["z"] = _FIRST_TEMPORARY - 1
    fresh = count(_FIRST_TEMPORARY)
    free: list[int] = []

    def emit(op: str, result: int, *args: int, number: float = 0) -> None:
        with np.errstate(over="ignore"):
            value = real.type(as_real(number, real)).item()
        fields = _OPCODES[op], result, *(*args, 0, 0, 0)[:3], value
        code.append(struct.pack(f"5h{real.char}", *fields))

    for name in sorted(filter(is_number, parsed.names)):
        slots[name] = next(fresh)
        emit("number", slots[name], number=number_of(name))
    nodes, results = _with_copies(parsed)
    last_reader = {arg: at for at, node in enumerate(nodes) for arg in node.args}
    for at, (op, args) in enumerate(nodes):
        spent = {arg for arg in args if arg[0] == "t" and last_reader[arg] == at} - set(results)
        free += sorted(slots[arg] for arg in spent)
        name = f"t{at}"
        if at == len(nodes) - 1 and name in results:
            slots[name] = results.index(name)
        else:
            slots[name] = free.pop() if free else next(fresh)
        emit(op, slots[name], *map(slots.__getitem__, args))
    for slot, name in enumerate(results):
        if slots[name] != slot:
            emit("copy", slot, slots[name])
    emit("end", 0)
    return b"".join(code)


def _with_copies(parsed: Expression) -> tuple[list[Node], list[str]]:
    """A result that is an input or a number gets a node too."""
    nodes, results = list(parsed.nodes), list(parsed.results)
    for at, name in enumerate(results):
        if name[0] != "t":
            results[at] = f"t{len(nodes)}"
            nodes.append(Node("copy", (name,)))
    return nodes, results


class Activation(NamedTuple):
    form: int = 0
    is_gradient: bool = False
    slope: float = 0.0
    x1: Pointer | None = None
    x2: Pointer | None = None
    x3: Pointer | None = None
    second: Pointer | None = None
    code: bytes | None = None


def _compiled(parsed: Expression, gradient: bool) -> Activation | None:
    """The form that stands for the expression: one function of x0, or of x0 plus a tensor."""
    nodes = {f"t{at}": node for at, node in enumerate(parsed.nodes)}
    result, *kept = parsed.results
    is_applied = result in nodes and nodes[result].op != "add"
    op, (total, *others) = nodes[result] if is_applied else Node("copy", (result,))
    form = op.removesuffix("_grad") if gradient else op
    if form not in _FORMS or (gradient and op == form != "copy"):
        return None
    if kept and (gradient or form not in _CURVES or kept != [total]):
        return None
    added = [each for each in nodes[total].args if each != "x0"] if total in nodes else []
    if total != "x0" and (len(added) != 1 or nodes[total] not in _sums_of(*added)):
        return None
    slope = others.pop() if form == "leaky_relu" else "0"
    tested = [each for each in others if each != "z"]
    if not is_number(slope) or not {*added, *tested} <= {"x1", "x2", "x3"}:
        return None
    x1, x2 = (Pointer(names[0]) if names else None for names in (added, tested))
    second = Pointer("y1") if kept else None
    return Activation(_FORMS.index(form), op != form, number_of(slope), x1, x2, None, second)


def _sums_of(term: str) -> tuple[Node, Node]:
    return Node("add", ("x0", term)), Node("add", (term, "x0"))


def activation_of(
    problem: Problem, text: str | None, real: DType, gradient: bool = False
) -> Activation:
    if text is None:
        return Activation()
    if compiled := _compiled(parse(text), gradient):
        return compiled
    x1, x2, x3, y1 = (pointer_to(problem, name) for name in ("x1", "x2", "x3", "y1"))
    code = assembled(text, real)
    return Activation(_FORMS.index("interpreted"), x1=x1, x2=x2, x3=x3, second=y1, code=code)
