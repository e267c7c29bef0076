"""The names through which a piece of code can reach anything outside its own frame."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]  # a relative one starts with a dot


@lru_cache(4096)
def names(code: CodeType) -> Names:
    """A name counts as an attribute unless its instruction is known to mean something else."""
    variables, attributes, imports = set[str](), set[str](), set[str]()
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for at, instruction in enumerate(instructions):
        op, name = instruction.opname, instruction.argval
        if op == "IMPORT_NAME":
            imports.add(name if instructions[at - 2].argval == 0 else f".{name}")
        elif op == "MATCH_CLASS":  # its patterns name attributes by strings
            attributes.add("__dict__")
        elif instruction.opcode in dis.hasname:
            (variables if "GLOBAL" in op or op.endswith("_NAME") else attributes).add(name)
    return Names(frozenset(variables), frozenset(attributes), frozenset(imports))


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of all functions, classes and comprehensions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)
