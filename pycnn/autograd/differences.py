"""Gradients by the tape, and their comparison with central differences."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pycnn.core import Tensor, host, tape
from pycnn.core.context import enable_grad, no_grad, setting
from pycnn.core.creation import tensor, zeros_like
from pycnn.dtypes import Array, float64

# Changes of the outputs are compared along this many random directions.
_DIRECTIONS = 2


class GradcheckError(RuntimeError):
    """A gradient differs from the finite differences of its function."""


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, Tensor) else [value]


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradients of the outputs with respect to the inputs. No leaf's `grad` changes."""
    roots, given = _paired(outputs, grad_outputs)
    seeds = [(tape.source_of(y), tape.seed_for(y, dy)) for y, dy in zip(roots, given, strict=True)]
    sources = [tape.source_of(each) for each in _listed(inputs)]
    if not sources or not all(each._requires_grad for each in _listed(inputs)):
        raise RuntimeError("grad: there must be inputs, and each must require a gradient.")
    retain = create_graph if retain_graph is None else retain_graph
    found = tape.propagate(seeds, retain, set(sources), create_graph)
    gradients: list[Tensor | None] = []
    owned = None if retain else {seed.root for _, seed in seeds}
    for at, (source, x) in enumerate(zip(sources, _listed(inputs), strict=True)):
        if source in found:
            with setting("grad_enabled", create_graph):
                gradients.append(tape.adopted(found[source], x, owned))
        elif materialize_grads:
            gradients.append(zeros_like(x, requires_grad=create_graph))
        elif allow_unused:
            gradients.append(None)
        else:
            raise RuntimeError(f"grad: the outputs do not use input {at}. Pass allow_unused=True.")
    return tuple(gradients)


def backward(
    tensors: Tensor | Sequence[Tensor],
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensor | Sequence[Tensor] | None = None,
) -> None:
    """`Tensor.backward` for several tensors at once."""
    owners = None if inputs is None else _listed(inputs)
    tape.backward(*_paired(tensors, grad_tensors), retain_graph, create_graph, owners)


def _paired(outputs: Any, gradients: Any) -> tuple[list[Tensor], list[Tensor | None]]:
    roots = _listed(outputs)
    return roots, [None] * len(roots) if gradients is None else _listed(gradients)


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-7,
    rtol: float = 1e-5,
    raise_exception: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Checks the gradient of `func(*inputs)` for every element of each input that requires one.

    Those inputs must be float64. The bounds are tighter than PyTorch's, to catch a 0.1% error.
    `fast_mode` moves each input along a few random directions, rather than element by element.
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
    for (at, x), table in zip(varied.items(), analytic, strict=True):
        moves = rng.standard_normal((_DIRECTIONS, x.numel())) if fast_mode else None
        got = table if moves is None else np.inner(table, moves)
        expected = _by_differences(func, args, x, moves, directions, eps)
        wrong = ~(np.abs(got - expected) <= atol + rtol * np.abs(expected)) | np.isinf(expected)
        if wrong.any():
            if not raise_exception:
                return False
            row, move = np.argwhere(wrong)[0]
            element = tuple(map(int, np.unravel_index(0 if fast_mode else move, x.shape)))
            raise GradcheckError(
                f"gradcheck: the gradient of input {at} is wrong. "
                f"{'Along a random direction' if fast_mode else f'At element {element}'}, backward "
                f"gives {got[row, move]:.9g} and finite differences give {expected[row, move]:.9g}."
            )
    return True


def gradgradcheck(func: Callable[..., Any], inputs: Any, **options: Any) -> bool:
    """`gradcheck` of the gradient of `func`, with respect to the inputs and to its own seeds."""
    args, rng = _listed(inputs), np.random.default_rng(1)
    varied = [x for x in args if isinstance(x, Tensor) and x.requires_grad]

    def outputs() -> list[Tensor]:
        return [y for y in _real_outputs(func, args) if y.requires_grad]

    with enable_grad():
        seeds = [tensor(rng.standard_normal(y.shape), y.dtype, y.device, True) for y in outputs()]

    @enable_grad()
    def gradients(*_: Tensor) -> Any:
        return grad(outputs(), varied, seeds, create_graph=True, materialize_grads=True)

    return gradcheck(gradients, [*varied, *seeds], **options)


def _real_outputs(func: Callable[..., Any], args: list[Any]) -> list[Tensor]:
    outputs = [y for y in _listed(func(*args)) if isinstance(y, Tensor) and y.is_floating_point()]
    if not outputs:
        raise ValueError("gradcheck: the function must return a floating-point tensor.")
    return outputs


def _by_tape(outputs: list[Tensor], inputs: list[Tensor], directions: list[Array]) -> list[Array]:
    rows = [np.zeros((_DIRECTIONS, x.numel())) for x in inputs]
    tracked = [(y, dy) for y, dy in zip(outputs, directions, strict=True) if y.requires_grad]
    for row in range(_DIRECTIONS):
        seeds = [tensor(np.asarray(dy[row]), device=y.device) for y, dy in tracked]
        found = grad([y for y, _ in tracked], inputs, seeds, True, allow_unused=True)
        for table, gradient in zip(rows, found, strict=True):
            table[row] = 0 if gradient is None else gradient.numpy().ravel()
    return rows


@no_grad()
def _by_differences(
    func: Callable[..., Any],
    args: list[Any],
    x: Tensor,
    moves: Array | None,
    directions: list[Array],
    eps: float,
) -> Array:
    """Changes x where it lies, so that `func` may also reach it as a module's parameter."""
    original = host.read(x)

    def outputs_at(move: Array) -> list[Array]:
        x.copy_(tensor(np.asarray(original + move.reshape(x.shape)), device=x.device))
        return [y.numpy().astype(float64) for y in _real_outputs(func, args)]

    table = np.zeros((_DIRECTIONS, x.numel() if moves is None else len(moves)))
    try:
        for at in range(table.shape[1]):
            move = eps * (np.eye(1, x.numel(), at) if moves is None else moves[at])
            ends = zip(directions, outputs_at(move), outputs_at(-move), strict=True)
            table[:, at] = sum(np.tensordot(dy, high - low, high.ndim) for dy, high, low in ends)
    finally:
        x.copy_(tensor(original, device=x.device))
    return table / (2 * eps)
