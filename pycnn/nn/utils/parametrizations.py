"""Weight norm and spectral norm as parametrisations."""

from typing import Any

from pycnn.core import Tensor
from pycnn.nn import functional as F
from pycnn.nn.module import Module
from pycnn.nn.utils.parametrize import M, register_parametrization
from pycnn.nn.utils.weight_norms import PowerIteration, lengths, output_dim, scaled_to

# Steps of power iteration that are taken at once, so that the first estimate is a fair one.
_WARM_UP = 15


class _WeightNorm(Module):
    def __init__(self, dim: int | None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, g: Tensor, v: Tensor) -> Tensor:
        return scaled_to(g, v, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return lengths(weight, self.dim), weight


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, iteration: PowerIteration) -> None:
        super().__init__()
        self.iteration = iteration
        if weight.ndim > 1:
            for name, vector in zip(("_u", "_v"), iteration.start(weight), strict=True):
                self.register_buffer(name, vector)
            iteration.normalised(weight, self._u, self._v, _WARM_UP, True)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return F.normalize(weight, dim=0, eps=self.iteration.eps)
        steps = self.iteration.steps * self.training
        return self.iteration.normalised(weight, self._u, self._v, steps, True)


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Trains the weight's length apart from its direction. It loads the older keys too."""
    register_parametrization(module, name, _WeightNorm(dim))
    module._register_load_state_dict_pre_hook(_Renaming(name))
    return module


class _Renaming:
    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, state: dict[str, Any], prefix: str, *ignored: Any) -> None:
        for at, suffix in enumerate("gv"):
            if (key := f"{prefix}{self.name}_{suffix}") in state:
                state[f"{prefix}parametrizations.{self.name}.original{at}"] = state.pop(key)


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Divides the weight by its largest singular value."""
    iteration = PowerIteration(output_dim(module, dim), n_power_iterations, eps)
    return register_parametrization(module, name, _SpectralNorm(getattr(module, name), iteration))
