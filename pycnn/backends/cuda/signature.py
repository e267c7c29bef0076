"""A compiled kernel's parameter types, as kernels/cuda/signature.cuh spelt them out."""

import re
from collections.abc import Iterator
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from pycnn.backends.cuda.arch import MAX_THREADS
from pycnn.dtypes import DType, bfloat16

# An instruction that may touch global memory, if need be through a generic address.
_GLOBAL_ACCESS = re.compile(r"\s(?:(?:ld|st|atom|red)\.(?!param|shared|local)|cp\.|call\b)")


class Signature(NamedTuple):
    # A struct with one field for each parameter. A pointer is a uint64 whose metadata holds
    # "const" and "pointee", the latter None for void and structs.
    parameters: DType
    sizes: tuple[int, ...]  # of the parameters, according to the PTX
    max_threads: int  # from __launch_bounds__
    waits: bool  # it can overlap its predecessor: it waits first, and no load may be hoisted


def _types(tokens: Iterator[str]) -> Iterator[DType]:
    for token in tokens:
        if token == "}":
            return
        if token == "{":
            yield _struct(tokens)
        elif token in "*&":
            pointee = next(_types(tokens))
            facts = {"const": token == "&", "pointee": None if pointee.fields else pointee}
            yield np.dtype(np.uint64, metadata=facts)
        elif token == "v":
            yield np.dtype([("opaque", np.uint8)])
        else:
            yield bfloat16 if token == "g2" else np.dtype(token)


def _struct(tokens: Iterator[str]) -> DType:
    return np.dtype([("", member) for member in _types(tokens)], align=True)


def _numbers(pattern: str, ptx: str) -> list[int]:
    found = re.search(pattern, ptx)
    return [int(number) for number in found[1].split(",")] if found else []


@cache
def read_signature(ptx: str) -> Signature:
    text = bytes(_numbers(r"pycnn_signature\[\d+\] = \{(.*?)\}", ptx)).partition(b"\0")[0]
    header = ptx.partition(".entry ")[2].partition(")")[0]
    declared = re.findall(r"\.param .*?\.[bfsu](\d+) .*?(?:\[(\d+)\])?,?$", header, re.MULTILINE)
    return Signature(
        _struct(iter(re.findall(r"[{}*&v]|\w\d", text.decode()))),
        tuple(int(bits) // 8 * int(count or 1) for bits, count in declared),
        prod(_numbers(r"\.maxntid ([\d, ]+)", ptx) or [MAX_THREADS]),
        _waits_first(ptx),
    )


def _waits_first(ptx: str) -> bool:
    before, wait, _ = ptx.partition(".entry ")[2].partition("griddepcontrol.wait")
    return bool(wait) and not _GLOBAL_ACCESS.search(before) and "ld.global.nc" not in ptx
