"""The names through which a piece of code can reach anything outside its own frame."""

import dis
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

# Names that let code read attributes which it does not spell out.
_LOOKUPS = {"getattr", "hasattr"}
REFLECTIVE = {*_LOOKUPS, "setattr", "delattr", "vars", "dir", "format", "format_map", "__dict__"}
REFLECTIVE |= {"__getattribute__", "__setattr__", "__delattr__"}
_STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE"}
_STORES |= {"DELETE_ATTR", "DELETE_GLOBAL", "DELETE_SUBSCR", "DELETE_DEREF"}
_SETTERS = {"setattr", "delattr", "__setattr__", "__delattr__", "vars", "__dict__"}


class Names(NamedTuple):
    globals: set[str]
    attributes: set[str]
    imports: set[str]  # a relative one starts with a dot
    # Whose attributes it may read without naming them: "anything", "self" (its first argument).
    reflects_on: set[str]
    assigns: bool  # to an attribute, an item or a variable outside its frame


class _Op(NamedTuple):
    name: str
    value: Any
    growth: int | None  # of the stack; None for a jump


@lru_cache(4096)
def names(code: CodeType) -> Names:
    """A name counts as an attribute unless its instruction is known to mean something else."""
    ops = list(_ops(code))
    assigns = any(
        op.name in _STORES or (op.name == "STORE_DEREF" and op.value in code.co_freevars)
        for op in ops
    )
    found = Names(set(), set(), set(), set(), assigns or not _SETTERS.isdisjoint(code.co_names))
    for at, (op, name, _) in enumerate(ops):
        if op == "IMPORT_NAME":
            found.imports.add(name if ops[at - 2].value == 0 else f".{name}")
        elif op == "MATCH_CLASS":  # its patterns name attributes by strings
            found.reflects_on.add("anything")
        elif dis.opmap.get(op) in dis.hasname:
            (found.globals if "GLOBAL" in op or op.endswith("_NAME") else found.attributes).add(
                name
            )
            if op == "LOAD_GLOBAL" and name in _LOOKUPS:
                _add_lookup(found, code, ops, _arguments(ops[at + 1 :]))
            elif name in REFLECTIVE and not _is_plain_format(ops[at - 1], name):
                found.reflects_on.add("anything")
    return found


def _ops(code: CodeType) -> Iterator[_Op]:
    for each in dis.get_instructions(code):
        if each.opname.count("LOAD_FAST") == 2:  # some Pythons merge two instructions into one
            yield from (_Op("LOAD_FAST", name, 1) for name in each.argval)
        elif each.opname != "EXTENDED_ARG":
            jumps = each.opcode in dis.hasjrel or each.opcode in dis.hasjabs
            growth = None if jumps else dis.stack_effect(each.opcode, each.arg)
            yield _Op(each.opname, each.argval, growth)


def _arguments(ops: list[_Op]) -> list[list[_Op]]:
    """The instructions of each argument of the call that they begin; none if it is not plain."""
    ends: dict[int, int] = {}  # where the stack last had each depth
    depth = 0
    for at, op in enumerate(ops):
        if op.growth is None:
            break
        if depth + op.growth <= 0:
            if op.name not in ("PRECALL", "CALL") or op.value != depth:
                break
            bounds = [0, *(ends.get(number + 1, 0) for number in range(depth))]
            return [ops[start:end] for start, end in pairwise(bounds)]
        depth += op.growth
        ends[depth] = at + 1
    return []


def _add_lookup(found: Names, code: CodeType, ops: list[_Op], arguments: list[list[_Op]]) -> None:
    """Most calls of `getattr` have a constant name, or look at `self`."""
    first = code.co_varnames[0] if code.co_argcount else None
    match arguments:
        case [_, [_Op("LOAD_CONST", str(name), _)], *_]:
            found.attributes.add(name)
            found.reflects_on.update(["anything"] * (name in REFLECTIVE))
        case [[_Op(op, name, _)], _, *_] if op.startswith("LOAD_FAST") and name == first:
            stored = (each.value for each in ops if "STORE_FAST" in each.name)
            is_kept = all(name not in (x if isinstance(x, tuple) else (x,)) for x in stored)
            found.reflects_on.add("self" if is_kept else "anything")
        case _:
            found.reflects_on.add("anything")


def _is_plain_format(op: _Op, method: str) -> bool:
    """Whether it loads a format string that has no field such as `{0.name}`."""
    is_text = method == "format" and op.name == "LOAD_CONST" and isinstance(op.value, str)
    return is_text and not re.search(r"\{[^{}:]*\.", op.value)


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of all functions, classes and comprehensions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)
