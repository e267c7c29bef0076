"""What a function's code refers to: chains such as `self.model.scale`, read from its bytecode."""

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple


class Chain(NamedTuple):
    is_global: bool
    root: str
    attributes: list[str]


_ROOTS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "STORE_DEREF", "STORE_GLOBAL")
_LINKS = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_BETWEEN_LINKS = ("COPY", "EXTENDED_ARG")


@lru_cache(1024)
def chains(code: CodeType) -> list[Chain]:
    found: list[Chain] = []
    growing = False
    for instruction in dis.get_instructions(code):
        op, value = instruction.opname, instruction.argval
        if growing and op in _LINKS:
            found[-1].attributes.append(value)
        elif any(root in op for root in _ROOTS):  # some Pythons merge two instructions into one
            names = value if isinstance(value, tuple) else (value,)
            found += [Chain("GLOBAL" in op, name, []) for name in names]
            growing = True
        elif op not in _BETWEEN_LINKS:
            growing = False
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return found + [chain for each in inner for chain in chains(each)]
