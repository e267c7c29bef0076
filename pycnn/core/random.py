"""Random numbers. Each generator is a seed and a count of draws, so its state is easy to keep."""

from __future__ import annotations

import os
from operator import index as as_integer
from typing import Any, Self, Unpack

import numpy as np

from pycnn.backends import Device, get_device
from pycnn.core.creation import Options, assign, checked_shape, computed, options_of, tensor
from pycnn.core.recorder import refuse_recording
from pycnn.core.storage import Storage, run
from pycnn.core.tensor import Tensor
from pycnn.dtypes import int64
from pycnn.problems import Draw

_DRAW = Draw()


class Generator:
    """A stream of random numbers on the host, apart from the one that `manual_seed` restarts."""

    def __init__(self) -> None:
        self.seed = int.from_bytes(os.urandom(8)) // 2
        self.host_draws = 0

    def manual_seed(self, seed: int) -> Self:
        self.seed, self.host_draws = as_integer(seed) % 2**63, 0
        return self


class _Generators(Generator):
    """The host's generator, for initial weights, and one on each device, for masks and crops."""

    def __init__(self) -> None:
        super().__init__()
        self.states: dict[Device, Storage] = {}

    def on(self, device: Device) -> Storage:
        if device not in self.states:
            self.states[device] = Storage(device, device.upload(np.array([self.seed, 0], int64)))
        return self.states[device]


_generators = _Generators()


def manual_seed(seed: int) -> None:
    """Restarts all generators. One seed gives the same numbers on every device."""
    refuse_recording("manual_seed")
    _generators.manual_seed(seed)
    for state in _generators.states.values():
        state.write(np.array([_generators.seed, 0], int64))


def get_rng_state(device: str | Device | None = None) -> Tensor:
    """The seed and the number of draws so far, of the host's generator and of that device's."""
    on_device = _generators.on(get_device(device)).read((2,), int64)
    return tensor([_generators.seed, _generators.host_draws, *on_device], int64, "cpu")


def set_rng_state(new_state: Tensor, device: str | Device | None = None) -> None:
    if new_state.shape != (4,) or new_state.dtype != int64:
        raise ValueError(
            f"set_rng_state: expected the four int64 values from get_rng_state, "
            f"not {new_state.shape} {new_state.dtype}."
        )
    _generators.seed, _generators.host_draws, *on_device = new_state.tolist()
    _generators.on(get_device(device)).write(np.array(on_device, int64))


def draw_key(device: Device) -> Tensor:
    """The `key` operand of a random problem: a new one at each call, and at each replay."""
    return Tensor(run(_DRAW, device, _generators.on(device))[0], (), int64)


def host_generator(generator: Generator | None = None) -> np.random.Generator:
    """NumPy's generator, seeded for one draw."""
    refuse_recording("random numbers made on the host")
    source = generator or _generators
    source.host_draws += 1
    return np.random.default_rng([source.seed, source.host_draws])


def fill_uniform(x: Tensor, low: float, high: float) -> Tensor:
    return assign(x, host_generator().random(x.shape, np.float32) * (high - low) + low)


def fill_normal(x: Tensor, mean: float, std: float) -> Tensor:
    return assign(x, host_generator().standard_normal(x.shape, np.float32) * std + mean)


def rand(*size: Any, **options: Unpack[Options]) -> Tensor:
    return computed(host_generator().random(checked_shape(size), np.float32), **options)


def randn(*size: Any, **options: Unpack[Options]) -> Tensor:
    return computed(host_generator().standard_normal(checked_shape(size), np.float32), **options)


def rand_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return rand(input.shape, **options_of(input, options))


def randn_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return randn(input.shape, **options_of(input, options))


def randint(low: int, high: Any = None, size: Any = None, **options: Unpack[Options]) -> Tensor:
    """Called as randint(high, size) or randint(low, high, size)."""
    if size is None:
        high, size = None, high
    return computed(host_generator().integers(low, high, checked_shape((size,))), **options)


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    return computed(host_generator(generator).permutation(n), **options)
