"""Random numbers. Each generator is a seed and a count of draws, so its state is easy to keep.

Tensors, masks and crops come from a stream in device memory, which a compiled step can advance.
Initial weights and the order of a data set come from a second stream, on the host.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from math import prod
from operator import index as as_integer
from typing import Any, Self, Unpack

import ml_dtypes
import numpy as np

from pycnn.backends import Device, get_device
from pycnn.core.context import context, no_grad
from pycnn.core.creation import Options, as_dtype, checked_shape, options_of, tensor
from pycnn.core.recorder import interrupt_recording
from pycnn.core.storage import CACHED, Storage, run
from pycnn.core.tensor import Tensor
from pycnn.dtypes import FLOATS, DType, bool_, float32, float64, int64
from pycnn.problems import Draw, Random, RandomIntegers, Shape, Sort

_DRAW = Draw()
_uniform, _normal = lru_cache(CACHED)(Random.uniform), lru_cache(CACHED)(Random.normal)
_integers = lru_cache(CACHED)(RandomIntegers)


class _Streams:
    """The host's stream, and a (seed, count of draws) on each device that has asked for one."""

    def __init__(self, seed: int | None = None) -> None:
        self.states: dict[Device, Storage] = {}
        self.restart(_any_seed() if seed is None else seed)

    def restart(self, seed: int) -> None:
        self.seed, self.host_draws = as_integer(seed) % 2**63, 0
        for state in self.states.values():
            state.write(np.array([self.seed, 0], int64))

    def on(self, device: Device) -> Storage:
        if device not in self.states:
            fresh = Storage(device, device.upload(np.array([self.seed, 0], int64)))
            self.states.setdefault(device, fresh)  # another thread may have been quicker
        return self.states[device]

    def save(self, *devices: Device) -> Tensor:
        on_devices = [n for device in devices for n in self.on(device).read((2,), int64)]
        return tensor([self.seed, self.host_draws, *on_devices], int64, "cpu")

    def restore(self, state: Tensor, device: Device) -> None:
        if state.shape not in ((4,), (6,)) or state.dtype != int64:
            raise ValueError(
                "A generator's state is the int64 values from get_rng_state or get_state, "
                f"not {state.shape} {state.dtype}."
            )
        self.seed, self.host_draws, *counts = state.tolist()
        self.on(device).write(np.array(counts[:2], int64))
        if counts[2:]:
            self.on(get_device("cpu")).write(np.array(counts[2:], int64))


def _any_seed() -> int:
    return int.from_bytes(os.urandom(8)) // 2


class Generator:
    """Random numbers apart from those that `manual_seed` restarts, for tensors on any device."""

    def __init__(self, device: str | Device | None = None) -> None:
        self.device = get_device(device)
        self._streams = _Streams()

    def manual_seed(self, seed: int) -> Self:
        interrupt_recording("manual_seed")
        self._streams.restart(seed)
        return self

    def seed(self) -> int:
        """Restarts from a seed that the system picks, and returns it."""
        return self.manual_seed(_any_seed()).initial_seed()

    def initial_seed(self) -> int:
        return self._streams.seed

    def get_state(self) -> Tensor:
        return self._streams.save(self.device)

    def set_state(self, new_state: Tensor) -> Self:
        self._streams.restore(new_state, self.device)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.device.name,), self.get_state().tolist()

    def __setstate__(self, state: list[int]) -> None:
        self.set_state(tensor(state, int64, "cpu"))


_global_streams = _Streams()
_default_streams = ContextVar("default_streams", default=_global_streams)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Gives this thread default generators of its own, and leaves the global ones as they are."""
    interrupt_recording("seeding")
    token = _default_streams.set(_Streams(seed))
    try:
        yield
    finally:
        _default_streams.reset(token)


def _streams_of(generator: Generator | None) -> _Streams:
    if generator is None:
        streams = _default_streams.get()
        if context.recorder is not None:
            context.recorder.require(lambda: _default_streams.get() is streams)
        return streams
    if not isinstance(generator, Generator):
        raise TypeError(f"The generator must be a pycnn.Generator, not {type(generator)}.")
    return generator._streams


def manual_seed(seed: int) -> None:
    """Restarts the default generators. One seed gives the same numbers on every device."""
    interrupt_recording("manual_seed")
    _default_streams.get().restart(seed)


def seed_device(seed: int, device: Device) -> None:
    _default_streams.get().on(device).write(np.array([as_integer(seed) % 2**63, 0], int64))


def initial_seed() -> int:
    interrupt_recording("reading the seed")
    return _default_streams.get().seed


def get_rng_state(device: str | Device | None = None) -> Tensor:
    """Of the host's stream and that device's; by default, of the default device's and the CPU's."""
    chosen = get_device(device)
    cpu = [get_device("cpu")] if device is None and chosen.type != "cpu" else []
    return _default_streams.get().save(chosen, *cpu)


def set_rng_state(new_state: Tensor, device: str | Device | None = None) -> None:
    _default_streams.get().restore(new_state, get_device(device))


def draw_key(device: Device, generator: Generator | None = None) -> Tensor:
    """The `key` operand of a random problem: a new one at each call, and at each replay."""
    streams, home = _streams_of(generator), device if generator is None else generator.device
    key = Tensor(run(_DRAW, home, streams.on(home))[0], (), int64)
    return key if home is device else key.to(device)


def host_generator(generator: Generator | None = None) -> np.random.Generator:
    """NumPy's generator, seeded for one draw."""
    interrupt_recording("random numbers made on the host")
    streams = _streams_of(generator)
    streams.host_draws += 1
    return np.random.default_rng([streams.seed, streams.host_draws])


def _drawn(
    problem: Random | RandomIntegers, shape: Shape, generator: Generator | None, options: Options
) -> Tensor:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"A random tensor has no option {min(unknown)!r}.")
    device = get_device(options.get("device"))
    (storage,) = run(problem, device, draw_key(device, generator).storage)
    return _finished(Tensor(storage, shape, problem.outputs[0].dtype), options)


def _finished(result: Tensor, options: Options) -> Tensor:
    if (dtype := _dtype(options, result.dtype)) != result.dtype:
        result = result.to(dtype)
    return result.requires_grad_(options.get("requires_grad", False))


def _dtype(options: Options, default: DType) -> DType:
    return default if (dtype := options.get("dtype")) is None else as_dtype(dtype)


def _whole_numbers(dtype: DType) -> range:
    """The widest range of which the type holds every one."""
    if dtype in FLOATS:
        largest = 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
        return range(-largest, largest + 1)
    return range(2) if dtype == bool_ else range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)


def _require_held(op: str, low: int, high: int, dtype: DType) -> None:
    held = _whole_numbers(dtype)
    if low < held.start or high > held.stop:
        raise ValueError(f"{op}: {dtype} does not hold every number from {low} to {high - 1}.")


def rand(
    *sizes: Any,
    size: Sequence[int] = (),
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    shape = checked_shape(sizes or (size,))
    return _drawn(_uniform(prod(shape), _dtype(options, float32)), shape, generator, options)


def randn(
    *sizes: Any,
    size: Sequence[int] = (),
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    return normal(0.0, 1.0, checked_shape(sizes or (size,)), generator=generator, **options)


def normal(
    mean: Tensor | float = 0.0,
    std: Tensor | float = 1.0,
    size: Any = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Of two numbers and a size, or of tensors that broadcast; no gradient passes to them."""
    if isinstance(mean, Tensor) or isinstance(std, Tensor):
        if size is not None or options:
            raise TypeError("normal: a tensor for mean or std gives the size, type and device.")
        tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
        shape = np.broadcast_shapes(*(each.shape for each in tensors))
        with no_grad():
            return randn(shape, generator=generator, **options_of(tensors[0], {})) * std + mean
    if size is None:
        raise TypeError("normal: needs a size, unless mean or std is a tensor.")
    shape = checked_shape((size,))
    problem = _normal(prod(shape), _dtype(options, float32), mean, std)
    return _drawn(problem, shape, generator, options)


def randint(
    low: Any = None,
    high: Any = None,
    size: Any = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Called as randint(high, size) or randint(low, high, size)."""
    if size is None:
        high, size = None, high
    low, high = map(as_integer, (0, low) if high is None else (low or 0, high))
    _require_held("randint", low, high, _dtype(options, int64))
    shape = checked_shape((size,))
    return _drawn(_integers(prod(shape), low, high), shape, generator, options)


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The order that sorts random keys. No two of 32 bits are equal, so ties add no bias."""
    _require_held("randperm", 0, n, _dtype(options, int64))
    keys = randint(2**32, (n,), generator=generator, device=options.get("device"))
    _, order = run(Sort(1, keys.numel(), 1, int64), keys.device, keys.storage)
    return _finished(Tensor(order, keys.shape, int64), options)


def rand_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    return rand(input.shape, generator=generator, **options_of(input, options))


def randn_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    return randn(input.shape, generator=generator, **options_of(input, options))


def randint_like(
    input: Tensor,
    low: int | None = None,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    return randint(low, high, input.shape, generator=generator, **options_of(input, options))


def bernoulli(
    input: Tensor, p: Tensor | float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Ones with the chances in `p`, or else in the input, which gives the shape and type."""
    chances = input if p is None else p
    if not isinstance(chances, Tensor) and not 0 <= chances <= 1:
        raise ValueError(f"bernoulli: the probability must be from 0 to 1, not {chances}.")
    real = float64 if input.dtype == float64 else float32
    return (rand_like(input, generator=generator, dtype=real) < chances).to(input.dtype)


def uniform_(
    x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    problem = _uniform(x.numel(), x.dtype, float(low), float(high))
    return x.copy_(_drawn(problem, x.shape, generator, {"device": x.device}))


def normal_(
    x: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    options = options_of(x, {})
    return x.copy_(normal(float(mean), float(std), x.shape, generator=generator, **options))


def bernoulli_(x: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None) -> Tensor:
    return x.copy_(bernoulli(x, p, generator=generator))


def random_(
    x: Tensor,
    low: int | None = None,
    high: int | None = None,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Called with no bounds for all that the type holds from 0 on, with `high`, or with both."""
    if low is None and high is None:
        high = _whole_numbers(x.dtype).stop
    return x.copy_(randint_like(x, low, high, generator=generator))
