"""Gradients by the tape, and their comparison with central differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pycnn.core import Tensor, layout, tape
from pycnn.core.context import enable_grad, no_grad
from pycnn.core.creation import tensor
from pycnn.dtypes import Array, float64

# Each input element is moved in turn, and the outputs are compared along this many directions.
_DIRECTIONS = 2


class GradcheckError(RuntimeError):
    """A gradient differs from the finite differences of its function."""


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value]


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool = False,
    *,
    allow_unused: bool = False,
) -> tuple[Any, ...]:
    """The gradients of the outputs with respect to the inputs. No `grad` attribute changes."""
    roots = _listed(outputs)
    given = [None] * len(roots) if grad_outputs is None else _listed(grad_outputs)
    seeds = [(tape.source_of(y), tape.seed_for(y, dy)) for y, dy in zip(roots, given, strict=True)]
    sources = [tape.source_of(each) for each in _listed(inputs)]
    found = tape.propagate(seeds, retain_graph, set(sources))
    for at, source in enumerate(sources):
        if source is None or (source not in found and not allow_unused):
            raise RuntimeError(f"grad: input {at} needs no gradient, or the outputs do not use it.")
    return tuple(found[source].clone() if source in found else None for source in sources)


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-7,
    rtol: float = 1e-5,
    raise_exception: bool = True,
) -> bool:
    """Checks the gradient of `func(*inputs)` for every element of each input that requires one.

    Those inputs must be float64. The bounds are tighter than PyTorch's, to catch a 0.1% error.
    """
    args = _listed(inputs)
    varied = {at: x for at, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
    if not varied or any(x.dtype != float64 for x in varied.values()):
        raise ValueError(
            "gradcheck: needs inputs with requires_grad=True, and each of those in float64, "
            "as finite differences are too noisy in fewer bits."
        )
    with enable_grad():
        outputs = _real_outputs(func, args)
    rng = np.random.default_rng(0)
    directions = [rng.standard_normal((_DIRECTIONS, *y.shape)) for y in outputs]
    analytic = _by_tape(outputs, list(varied.values()), directions)
    for (at, x), got in zip(varied.items(), analytic, strict=True):
        expected = _by_differences(func, args, x, directions, eps)
        wrong = ~(np.abs(got - expected) <= atol + rtol * np.abs(expected)) | np.isinf(expected)
        if wrong.any() and raise_exception:
            first = tuple(np.argwhere(wrong)[0].tolist())
            raise GradcheckError(
                f"gradcheck: the gradient of input {at} is wrong at {wrong.any(0).sum()} of "
                f"{x.numel()} elements. At {first[1:]}, backward gives {got[first]:.9g} and "
                f"finite differences give {expected[first]:.9g}."
            )
        if wrong.any():
            return False
    return True


def _real_outputs(func: Callable[..., Any], args: list[Any]) -> list[Tensor]:
    outputs = [y for y in _listed(func(*args)) if isinstance(y, Tensor) and y.is_floating_point()]
    if not outputs:
        raise ValueError("gradcheck: the function must return a floating-point tensor.")
    return outputs


def _by_tape(outputs: list[Tensor], inputs: list[Tensor], directions: list[Array]) -> list[Array]:
    rows = [np.zeros((_DIRECTIONS, *x.shape)) for x in inputs]
    tracked = [(y, dy) for y, dy in zip(outputs, directions, strict=True) if y.requires_grad]
    for row in range(_DIRECTIONS):
        seeds = [tensor(np.asarray(dy[row]), device=y.device) for y, dy in tracked]
        found = grad([y for y, _ in tracked], inputs, seeds, True, allow_unused=True)
        for table, gradient in zip(rows, found, strict=True):
            table[row] = 0 if gradient is None else gradient.numpy()
    return rows


@no_grad()
def _by_differences(
    func: Callable[..., Any], args: list[Any], x: Tensor, directions: list[Array], eps: float
) -> Array:
    """Changes x where it lies, so that `func` may also reach it as a module's parameter."""
    original = x.numpy()

    def outputs_at(index: tuple[int, ...], step: float) -> list[Array]:
        moved = original.copy()
        moved[index] += step
        x.storage.write(layout.to_stored(moved))
        return [y.numpy().astype(float64) for y in _real_outputs(func, args)]

    table = np.zeros((_DIRECTIONS, *x.shape))
    try:
        for index in np.ndindex(x.shape):
            ends = zip(directions, outputs_at(index, eps), outputs_at(index, -eps), strict=True)
            change = sum(np.tensordot(dy, high - low, high.ndim) for dy, high, low in ends)
            table[:, *index] = change / (2 * eps)
    finally:
        x.storage.write(layout.to_stored(original))
    return table
