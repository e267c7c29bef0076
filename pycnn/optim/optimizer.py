"""What all optimisers share: groups of parameters, and state that can be saved."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pycnn.core import Tensor
from pycnn.core.context import context
from pycnn.dtypes import accumulator
from pycnn.nn.module import clear_gradients

Group = dict[str, Any]
Closure = Callable[[], Any]
# PyTorch's options that change the mathematics in ways that are not offered here.
_UNSUPPORTED = ("amsgrad", "maximize", "differentiable")


class Optimizer:
    def __init__(self, params: Iterable[Any], defaults: Group) -> None:
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        if isinstance(params, Tensor):
            raise TypeError("An optimiser takes a list of tensors, or of groups, not one tensor.")
        given = list(params)
        if not given:
            raise ValueError("The optimiser was given no parameters.")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        params = param_group["params"]
        if isinstance(params, set):
            raise TypeError("Parameters need an order that repeats, so they cannot be a set.")
        params = [params] if isinstance(params, Tensor) else list(params)
        if not all(isinstance(param, Tensor) and param.is_leaf for param in params):
            raise TypeError("An optimiser's parameters must be leaf tensors.")
        if len({*params, *self._parameters()}) < len([*params, *self._parameters()]):
            raise ValueError("A parameter appears more than once among the optimiser's groups.")
        group = {**self.defaults, **param_group, "params": params}
        self._validate(group)
        self.param_groups.append(group)

    def _validate(self, group: Group) -> None:
        """Raises if a group's options are not ones that `step` can honour."""

    def _require_supported(self, group: Group, numbers: Iterable[float]) -> None:
        name = type(self).__name__
        if asked := [option for option in _UNSUPPORTED if group.get(option)]:
            raise ValueError(f"{name}: {asked[0]} is not supported.")
        if not all(value >= 0 for value in numbers):
            options = {option: group[option] for option in self.defaults}
            raise ValueError(f"{name}: no option may be negative or NaN, as in {options}.")

    def _parameters(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def _watch_groups(self) -> None:
        if context.recorder is not None:
            members = self._members()
            context.recorder.watch(*self._parameters())
            context.recorder.require(lambda: self._members() == members)

    def _watch_state(self) -> None:
        if (recorder := context.recorder) is not None:
            state = self.state
            recorder.watch(state, *state.values())
            recorder.require(lambda: self.state is state)

    def _members(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.param_groups]

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._watch_groups()
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Closure | None = None) -> Any:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's form, with parameters by number. `pycnn.save` stores it as it is."""
        numbers = {param: number for number, param in enumerate(self._parameters())}
        return {
            "state": {at: dict(self.state[p]) for p, at in numbers.items() if self.state.get(p)},
            "param_groups": [
                {**group, "params": [numbers[param] for param in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["param_groups"]
        theirs, ours = ([len(each["params"]) for each in x] for x in (saved, self.param_groups))
        if theirs != ours:
            raise ValueError(f"The saved groups have {theirs} parameters, but these have {ours}.")
        numbers = [number for group in saved for number in group["params"]]
        state = {
            param: self._restored(param, state_dict["state"][number])
            for number, param in zip(numbers, self._parameters(), strict=True)
            if number in state_dict["state"]
        }
        groups = [
            {**self.defaults, **options, "params": group["params"]}
            for options, group in zip(saved, self.param_groups, strict=True)
        ]
        for group in groups:
            self._validate(group)
        for group, options in zip(self.param_groups, groups, strict=True):
            group.update(options)
        self.state.clear()
        self.state.update(state)

    def _restored(self, param: Tensor, saved: Any) -> Any:
        """A copy of a parameter's saved state, beside that parameter."""
        if isinstance(saved, Tensor):
            dtype = accumulator(param.dtype) if saved.is_floating_point() else saved.dtype
            return saved.to(param.device, dtype, copy=True)
        if isinstance(saved, dict):
            return {name: Optimizer._restored(self, param, item) for name, item in saved.items()}
        if isinstance(saved, list):
            return [Optimizer._restored(self, param, item) for item in saved]
        return saved

    def __repr__(self) -> str:
        groups = [{**group, "params": len(group["params"])} for group in self.param_groups]
        return f"{type(self).__name__}({groups})"
