"""The forms that arguments of the 2-D ops may take."""

from collections.abc import Callable, Sequence
from functools import wraps
from numbers import Integral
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
    values = value if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, 2) or not all(isinstance(each, Integral) for each in values):
        raise ValueError(f"The {name} must be an integer or a pair of them, not {value!r}.")
    return int(values[0]), int(values[-1])


def require_tensor(op: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{op}: expected a tensor, not {type(value).__name__}. Make one with pycnn.tensor."
        )


def over_images(op: Op) -> Op:
    """Lets an op on a batch (N, C, H, W) take a single image (C, H, W) too."""

    @wraps(op)
    def checked(input: Tensor, *args: Any, **options: Any) -> Any:
        require_tensor(op.__name__, input)
        if len(input.shape) == 4:
            return op(input, *args, **options)
        if len(input.shape) != 3:
            raise ValueError(
                f"{op.__name__}: the input must be (N, C, H, W) or (C, H, W), not {input.shape}."
            )
        result = op(input.unsqueeze(0), *args, **options)
        if isinstance(result, Tensor):
            return result.squeeze(0)
        return tuple(each.squeeze(0) for each in result)

    return cast(Op, checked)
