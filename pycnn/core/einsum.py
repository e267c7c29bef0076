"""Einstein summation, as permutes, sums and matrix products, from left to right."""

from __future__ import annotations

import re
from math import prod
from typing import TYPE_CHECKING, Any

from pycnn.core.creation import arange
from pycnn.core.layout import broadcast_shape

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor

# A letter, or for a dimension under an ellipsis, how far from that one's end it is.
Labels = list[str | int]

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


def einsum(equation: str, *operands: Any) -> Tensor:
    tensors = (
        operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    )
    inputs, output = _parsed(equation, tensors)
    (x, labels), *rest = map(_distinct, tensors, inputs)
    for at, (other, theirs) in enumerate(rest):
        needed = {*output, *(label for _, later in rest[at + 1 :] for label in later)}
        x, labels = _summed(x, labels, {*needed, *theirs})
        x, labels = _contracted(x, labels, *_summed(other, theirs, {*needed, *labels}), needed)
    x, labels = _summed(x, labels, set(output))
    return x.permute([labels.index(label) for label in output])


def _parsed(equation: str, tensors: Any) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(tensors) or not all(re.fullmatch(_TERM, term) for term in (*terms, right)):
        raise ValueError(f"einsum: {equation!r} is not an equation for {len(tensors)} tensors.")
    spare = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, tensors, strict=True)]
    for term, x, count in zip(terms, tensors, spare, strict=True):
        if count < 0 or (count and "..." not in term):
            raise ValueError(f"einsum: {term!r} does not name the dimensions of {x.shape}.")
    letters = sorted(filter(str.isalpha, left))
    if not arrow:
        right = "..." + "".join(letter for letter in letters if letters.count(letter) == 1)
    wanted = right.replace("...", "")
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(letters):
        raise ValueError(
            f"einsum: the result {right!r} must name letters of the inputs, once each."
        )
    return list(map(_labels, terms, spare)), _labels(right, max(spare))


def _labels(term: str, spare: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    return [*before, *range(spare if ellipsis else 0, 0, -1), *after]


def _distinct(x: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
    """Takes the diagonal of dimensions that share a label."""
    for label in dict.fromkeys(labels):
        if len(dims := [dim for dim, each in enumerate(labels) if each == label]) > 1:
            if len({x.shape[dim] for dim in dims}) > 1:
                raise ValueError(f"einsum: the dimensions {label!r} of {x.shape} differ in size.")
            others = [dim for dim in range(x.ndim) if dim not in dims]
            diagonal = (arange(x.shape[dims[0]], device=x.device),) * len(dims)
            x, labels = (
                x.permute(dims + others)[diagonal],
                [label, *(labels[dim] for dim in others)],
            )
    return x, labels


def _summed(x: Tensor, labels: Labels, needed: set[Any]) -> tuple[Tensor, Labels]:
    dims = [dim for dim, label in enumerate(labels) if label not in needed]
    return (x.sum(dims) if dims else x), [label for label in labels if label in needed]


def _contracted(
    a: Tensor, left: Labels, b: Tensor, right: Labels, needed: set[Any]
) -> tuple[Tensor, Labels]:
    sizes = dict(zip(left, a.shape, strict=True))
    for label, size in zip(right, b.shape, strict=True):
        (sizes[label],) = broadcast_shape("einsum", (sizes.get(label, 1),), (size,))
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]

    def matrices(x: Tensor, labels: Labels, *groups: Labels) -> Tensor:
        order = [labels.index(label) for group in groups for label in group]
        x = x.expand([sizes[label] for label in labels]).permute(order)
        return x.reshape([prod(sizes[label] for label in group) for group in groups])

    a, b = matrices(a, left, batch, rows, inner), matrices(b, right, batch, inner, columns)
    if not inner:
        product = a * b
    elif a.is_floating_point():
        product = a @ b if batch else a[0] @ b[0]
    else:
        product = (a.unsqueeze(3) * b.unsqueeze(1)).sum(2, dtype=a.dtype)
    labels = batch + rows + columns
    return product.reshape([sizes[label] for label in labels]), labels
