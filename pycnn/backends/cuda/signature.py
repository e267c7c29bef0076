"""What a compiled kernel's PTX says of how it may be launched."""

import re
from functools import cache
from math import prod
from typing import NamedTuple

from pycnn.backends.cuda.arch import MAX_THREADS
from pycnn.backends.signature import Struct, parse

# An instruction that may touch global memory, if need be through a generic address.
_GLOBAL_ACCESS = re.compile(r"\s(?:(?:ld|st|atom|red)\.(?!param|shared|local)|cp\.|call\b)")


class Signature(NamedTuple):
    parameters: Struct
    sizes: tuple[int, ...]  # of the parameters, according to the PTX
    max_threads: int  # from __launch_bounds__
    waits: bool  # it can overlap its predecessor: it waits first, and no load may be hoisted


def _numbers(pattern: str, ptx: str) -> list[int]:
    found = re.search(pattern, ptx)
    return [int(number) for number in found[1].split(",")] if found else []


@cache
def read_signature(ptx: str) -> Signature:
    text = bytes(_numbers(r"pycnn_signature\[\d+\] = \{(.*?)\}", ptx)).partition(b"\0")[0]
    header = ptx.partition(".entry ")[2].partition(")")[0]
    declared = re.findall(r"\.param .*?\.[bfsu](\d+) .*?(?:\[(\d+)\])?,?$", header, re.MULTILINE)
    return Signature(
        parse(text.decode()),
        tuple(int(bits) // 8 * int(count or 1) for bits, count in declared),
        prod(_numbers(r"\.maxntid ([\d, ]+)", ptx) or [MAX_THREADS]),
        _waits_first(ptx),
    )


def _waits_first(ptx: str) -> bool:
    before, wait, _ = ptx.partition(".entry ")[2].partition("griddepcontrol.wait")
    return bool(wait) and not _GLOBAL_ACCESS.search(before) and "ld.global.nc" not in ptx
