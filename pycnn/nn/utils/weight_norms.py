"""The mathematics of weight norm and spectral norm. PyTorch has two ways to attach each."""

from pycnn.core import Tensor
from pycnn.core.context import no_grad
from pycnn.core.layout import checked_dim
from pycnn.core.random import randn
from pycnn.nn import functional as F
from pycnn.nn.module import Module


def lengths(v: Tensor, dim: int | None) -> Tensor:
    """The norm of each slice along `dim`. As in PyTorch, -1 too means the norm of the whole."""
    if dim is None or dim == -1:
        return v.norm()
    kept = checked_dim("weight_norm", dim, v.ndim)
    return v.norm(2, [d for d in range(v.ndim) if d != kept], True) if v.ndim > 1 else v.abs()


def scaled_to(g: Tensor, v: Tensor, dim: int | None) -> Tensor:
    return v * (g / lengths(v, dim))


def output_dim(module: Module, dim: int | None) -> int:
    return int(getattr(module, "transposed", False)) if dim is None else dim


class PowerIteration:
    """Estimates the largest singular value of a weight, as a matrix with a row for each `dim`."""

    def __init__(self, dim: int, steps: int, eps: float) -> None:
        if steps < 1:
            raise ValueError(f"spectral_norm: n_power_iterations must be positive, not {steps}.")
        self.dim, self.steps, self.eps = dim, steps, eps

    def _matrix(self, weight: Tensor) -> Tensor:
        return (weight.movedim(self.dim, 0) if self.dim else weight).reshape(
            weight.size(self.dim), -1
        )

    def start(self, weight: Tensor) -> list[Tensor]:
        """The left and right vectors, u and v."""
        rows = weight.size(self.dim)
        noise = (
            randn(n, dtype=weight.dtype, device=weight.device)
            for n in (rows, weight.numel() // rows)
        )
        return [F.normalize(each, dim=0, eps=self.eps) for each in noise]

    def normalised(self, weight: Tensor, u: Tensor, v: Tensor, steps: int, u_first: bool) -> Tensor:
        """The weight over that value, after moving u and v in place by so many steps."""
        matrix = self._matrix(weight)
        with no_grad():
            for half in range(u_first, 2 * steps + u_first):
                moved, product = (u, F.linear(v, matrix)) if half % 2 else (v, u @ matrix)
                moved.copy_(F.normalize(product, dim=0, eps=self.eps))
        # Copies, as a second forward pass may move the vectors before the first one's backward.
        return weight / (u.clone() * F.linear(v.clone(), matrix)).sum()
