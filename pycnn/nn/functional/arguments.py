"""The forms that arguments of the ops on feature maps may take."""

from collections.abc import Callable, Sequence
from functools import wraps
from operator import index as as_integer
from typing import Any, TypeAlias, TypeVar, cast

from pycnn.core import Tensor
from pycnn.problems.window import Pair

Size: TypeAlias = int | Sequence[int]
Op = TypeVar("Op", bound=Callable[..., Any])


def pair(name: str, value: Any) -> Pair:
    if type(value) is int:
        return value, value
    if type(value) is tuple and len(value) == 2 and type(value[0]) is type(value[1]) is int:
        return value
    return cast(Pair, sizes(name, value, 2))


def sizes(name: str, value: Any, count: int) -> tuple[int, ...]:
    """So many integers, from one for them all or one for each."""
    if type(value) is int:
        return (value,) * count
    values = value if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, count) or not all(hasattr(each, "__index__") for each in values):
        several = {1: "", 2: " or a pair of them", 3: " or three of them"}[count]
        raise ValueError(f"The {name} must be an integer{several}, not {value!r}.")
    return tuple(map(as_integer, values)) * (count // len(values))


def require_tensor(op: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{op}: expected a tensor, not {type(value).__name__}. Make one with pycnn.tensor."
        )


def _over(*axes: str) -> Callable[[Op], Op]:
    """Lets an op on a batch (N, C, *axes) take a single example (C, *axes) too."""
    rank, example = len(axes) + 2, ", ".join(("C", *axes))

    def decorate(op: Op) -> Op:
        @wraps(op)
        def checked(input: Tensor, *args: Any, **options: Any) -> Any:
            require_tensor(op.__name__, input)
            if len(input.shape) == rank:
                return op(input, *args, **options)
            if len(input.shape) != rank - 1:
                raise ValueError(
                    f"{op.__name__}: the input must be (N, {example}) or ({example}), "
                    f"not {input.shape}."
                )
            result = op(input.unsqueeze(0), *args, **options)
            if isinstance(result, Tensor):
                return result.squeeze(0)
            return tuple(each.squeeze(0) for each in result)

        return cast(Op, checked)

    return decorate


over_signals, over_images, over_volumes = _over("L"), _over("H", "W"), _over("D", "H", "W")
