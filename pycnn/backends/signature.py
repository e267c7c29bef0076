"""A kernel's parameter types, as kernels/common/signature.h spells them out."""

import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from pycnn.backends.plan import round_up
from pycnn.dtypes import DType, bfloat16


class Scalar(NamedTuple):
    dtype: DType
    size: int
    alignment: int


class Address(NamedTuple):
    const: bool
    pointee: DType | None  # None for void and for structs
    size: int = 8
    alignment: int = 8


class Struct(NamedTuple):
    members: tuple["CType", ...]  # with arrays written out
    offsets: tuple[int, ...]
    size: int
    alignment: int


class Span(NamedTuple):
    """A std::span. Its size is that of its length, which its items follow."""

    item: "CType"
    size: int = 8
    alignment: int = 8


CType: TypeAlias = Scalar | Address | Struct | Span


def parse(text: str) -> Struct:
    """The parameters, laid out as a struct."""
    return _struct(iter(re.findall(r"[{}*&v[]|\w\d", text)))


def _types(tokens: Iterator[str]) -> Iterator[CType]:
    for token in tokens:
        if token == "}":
            return
        if token in "{v":
            yield _struct(tokens if token == "{" else iter(()))
        elif token == "[":
            yield Span(next(_types(tokens)))
        elif token in "*&":
            pointee = next(_types(tokens))
            yield Address(token == "&", pointee.dtype if isinstance(pointee, Scalar) else None)
        else:
            dtype = bfloat16 if token == "g2" else np.dtype(token)
            yield Scalar(dtype, dtype.itemsize, dtype.itemsize)


def _struct(tokens: Iterator[str]) -> Struct:
    members, offsets, end = tuple(_types(tokens)), [], 0
    for member in members:
        offsets.append(round_up(end, member.alignment))
        end = offsets[-1] + member.size
    alignment = max((member.alignment for member in members), default=1)
    return Struct(members, tuple(offsets), round_up(end, alignment), alignment)
