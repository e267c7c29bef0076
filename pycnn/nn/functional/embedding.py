"""Looking up rows of a table."""

from pycnn.core import Tensor
from pycnn.core.elementwise import cast, where
from pycnn.core.gathering import take
from pycnn.core.primitives.orders import as_rows
from pycnn.core.tape import tracks
from pycnn.dtypes import int32, int64
from pycnn.nn.functional.arguments import require_tensor


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that the input's integers name. Row `padding_idx` gets no gradient."""
    require_tensor("embedding", input)
    if weight.ndim != 2:
        raise ValueError(f"embedding: the weight must be a matrix, not {weight.shape}.")
    if input.dtype not in (int32, int64):
        raise TypeError(f"embedding: the input must be integers, not {input.dtype}. Use .long().")
    if len(input.shape) != 1:
        rows = embedding(as_rows(input, (input.numel(),)), weight, padding_idx)
        return as_rows(rows, (*input.shape, weight.shape[1]))
    numbers = cast(input, int64)
    rows = take(weight, 0, numbers, wraps=False)
    if padding_idx is not None:
        padding = checked_padding(padding_idx, len(weight))
        if tracks(weight):
            rows = where((numbers == padding).unsqueeze(1), rows.detach(), rows)
    return rows


def checked_padding(index: int, rows: int) -> int:
    if not -rows <= index < rows:
        raise IndexError(f"embedding: padding_idx {index} is not one of {rows} rows.")
    return index % rows
