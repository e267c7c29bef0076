"""Weight norm and spectral norm as hooks that set the weight before each forward pass."""

from typing import Any, TypeVar

from pycnn.core import Parameter, Tensor
from pycnn.nn.module import Module
from pycnn.nn.utils.weight_norms import PowerIteration, lengths, output_dim, scaled_to

M = TypeVar("M", bound=Module)


class _WeightHook:
    suffixes: tuple[str, ...]  # of the members that it adds

    def __init__(self, name: str) -> None:
        self.name = name

    def members(self, module: Module) -> list[Tensor]:
        return [getattr(module, f"{self.name}_{suffix}") for suffix in self.suffixes]

    def weight(self, module: Module, training: bool) -> Tensor:
        raise NotImplementedError

    def __call__(self, module: Module, args: Any) -> None:
        setattr(module, self.name, self.weight(module, module.training))

    def attach(self, module: Module, *members: Tensor) -> None:
        delattr(module, self.name)
        for suffix, member in zip(self.suffixes, members, strict=True):
            add: Any = (
                module.register_parameter
                if isinstance(member, Parameter)
                else module.register_buffer
            )
            add(f"{self.name}_{suffix}", member)
        module.register_forward_pre_hook(self)

    @classmethod
    def remove(cls, module: M, name: str) -> M:
        for key, hook in module._forward_pre_hooks.items():
            if isinstance(hook, cls) and hook.name == name:
                weight = hook.weight(module, training=False)
                for suffix in cls.suffixes:
                    delattr(module, f"{name}_{suffix}")
                setattr(module, name, Parameter(weight.detach()))
                del module._forward_pre_hooks[key]
                return module
        raise ValueError(f"The {name!r} of {type(module).__name__} has no such norm to remove.")


class _WeightNorm(_WeightHook):
    suffixes = ("g", "v")
    dim: int | None

    def weight(self, module: Module, training: bool) -> Tensor:
        g, v = self.members(module)
        return scaled_to(g, v, self.dim)


class _SpectralNorm(_WeightHook):
    suffixes = ("orig", "u", "v")
    iteration: PowerIteration

    def weight(self, module: Module, training: bool) -> Tensor:
        weight, u, v = self.members(module)
        return self.iteration.normalised(weight, u, v, self.iteration.steps * training, False)


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Trains the weight's length, `weight_g`, apart from its direction, `weight_v`."""
    hook, v = _WeightNorm(name), module.get_parameter(name).detach()
    hook.dim = dim
    hook.attach(module, Parameter(lengths(v, dim)), Parameter(v))
    hook(module, ())
    return module


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Divides the parameter `weight_orig` by its largest singular value."""
    hook, weight = _SpectralNorm(name), module.get_parameter(name)
    hook.iteration = PowerIteration(output_dim(module, dim), n_power_iterations, eps)
    hook.attach(module, weight, *hook.iteration.start(weight))
    setattr(module, name, weight.data)  # so that initialising it reaches the parameter
    return module


def remove_weight_norm(module: M, name: str = "weight") -> M:
    return _WeightNorm.remove(module, name)


def remove_spectral_norm(module: M, name: str = "weight") -> M:
    return _SpectralNorm.remove(module, name)
