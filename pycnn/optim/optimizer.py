"""What all optimisers share: groups of parameters, and state that can be saved."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from typing import Any

from pycnn.core import Tensor
from pycnn.core.creation import empty_like
from pycnn.core.recorder import eagerly
from pycnn.dtypes import DType, accumulator
from pycnn.nn.assignment_order import in_assignment_order
from pycnn.nn.module import clear_gradients
from pycnn.saving import NumberedByAssignment

Group = dict[str, Any]
Closure = Callable[[], Any]
# PyTorch's options that change the mathematics in ways that are not offered here.
_UNSUPPORTED = ("amsgrad", "maximize", "differentiable")
# The default of an option that each group must give.
required: Any = object()


class Optimizer:
    # Once a state is loaded: the groups' rates as they came, and as new schedulers left them.
    _resumed_rates: tuple[list[Group], list[Group]] | None = None

    def __init__(self, params: Iterable[Any], defaults: Group) -> None:
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Any, Any] = defaultdict(dict)
        if isinstance(params, Tensor):
            raise TypeError("An optimiser takes a list of tensors, or of groups, not one tensor.")
        given = list(params)
        if not given:
            raise ValueError("The optimiser was given no parameters.")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """The dict itself becomes the group, so later changes to it count."""
        params = param_group["params"]
        if isinstance(params, set):
            raise TypeError("Parameters need an order that repeats, so they cannot be a set.")
        params = [params] if isinstance(params, Tensor) else list(params)
        if params and all(isinstance(each, tuple) for each in params):
            param_group["param_names"], params = map(list, zip(*params, strict=True))
        if not all(isinstance(param, Tensor) and param.is_leaf for param in params):
            raise TypeError("An optimiser's parameters must be leaf tensors of pycnn.")
        if len(set(everything := [*params, *parameters_of(self)])) < len(everything):
            raise ValueError("A parameter appears more than once among the optimiser's groups.")
        param_group["params"] = params
        for name, default in self.defaults.items():
            if param_group.setdefault(name, default) is required:
                raise ValueError(f"{type(self).__name__}: each group needs a value for {name}.")
        self._check_param_group(param_group)
        self.param_groups.append(param_group)

    def _check_param_group(self, group: Group) -> None:
        """Raises if a group's options are not ones that `step` can honour."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(parameters_of(self), set_to_none)

    def step(self, closure: Closure | None = None) -> Any:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's form, with parameters by number. `pycnn.save` stores it as it is."""
        numbers = {param: number for number, param in enumerate(parameters_of(self))}
        return {
            "state": {
                numbers[key] if isinstance(key, Tensor) else key: value
                for key, value in self.state.items()
                if not isinstance(key, Tensor) or key in numbers
            },
            "param_groups": [
                {name: group[name] for name in group if name != "params"}
                | {"params": [numbers[param] for param in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved, kept = deepcopy(state_dict["param_groups"]), state_dict["state"]
        theirs, ours = ([len(each["params"]) for each in x] for x in (saved, self.param_groups))
        if theirs != ours:
            raise ValueError(f"The saved groups have {theirs} parameters, but these have {ours}.")
        params: dict[int, Tensor] = {}
        groups = []
        for options, group in zip(saved, self.param_groups, strict=True):
            numbers, order = options["params"], group["params"]
            if isinstance(numbers, NumberedByAssignment):
                order = _as_numbered(order, [kept.get(number) for number in numbers])
                options = group | options  # that format leaves out some of a group's keys
            params.update(zip(numbers, order, strict=True))
            names = {"param_names": group["param_names"]} if "param_names" in group else {}
            groups.append(names | options | {"params": group["params"]})
            self._check_param_group(groups[-1])
        state: dict[Any, Any] = defaultdict(dict)
        for key, value in kept.items():
            param = params.get(key)
            if param is None:
                state[key] = value
            else:
                state[param] = self._restore_param_state(param, value)
        self.__setstate__({"state": state, "param_groups": groups})
        self._resumed_rates = rates_of(self), rates_of(self)

    def _restore_param_state(self, param: Tensor, saved: Any) -> Any:
        return copied_beside(param, saved, param.dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        groups = [{**group, "params": len(group["params"])} for group in self.param_groups]
        return f"{type(self).__name__}({groups})"


# Helpers are functions, not methods, so that no name in a user's optimiser can hide one.


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


def rates_of(optimizer: Optimizer) -> list[Group]:
    """A copy of the options that schedulers change."""
    return [
        {
            name: value.item() if isinstance(value, Tensor) else value
            for name, value in group.items()
            if name in ("lr", "momentum", "betas")
        }
        for group in optimizer.param_groups
    ]


def copied_beside(param: Tensor, saved: Any, dtype: DType, key: Any = None) -> Any:
    """A copy of saved state on a parameter's device, with all tensors but `step` in one type."""
    if isinstance(saved, Tensor):
        if param.layout is not None and saved.shape == param.shape and key != "step":
            return empty_like(param, dtype=dtype).copy_(saved.detach())
        return saved.detach().to(param.device, saved.dtype if key == "step" else dtype, copy=True)
    if isinstance(saved, dict):
        return {name: copied_beside(param, item, dtype, name) for name, item in saved.items()}
    if isinstance(saved, list | tuple):
        return type(saved)(copied_beside(param, item, dtype) for item in saved)
    return saved


def restored_moments(param: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
    """A copy of a built-in optimiser's state, whose running averages are float32 or wider."""
    for name, value in saved.items():
        if isinstance(value, Tensor) and value.shape not in (param.shape, ()):
            raise ValueError(
                f"The saved {name} has shape {value.shape}, but its parameter {param.shape}."
            )
    return copied_beside(param, saved, accumulator(param.dtype))


def _as_numbered(params: list[Tensor], states: list[Any]) -> list[Tensor]:
    """The parameters in the order in which a file of the first format has their states."""
    former = in_assignment_order(params)
    fits = all(
        value.shape != now.shape or value.shape in (then.shape, ())
        for now, then, state in zip(params, former, states, strict=True)
        for value in (state.values() if isinstance(state, dict) else [state])
        if isinstance(value, Tensor)
    )
    return former if fits else params  # a list that was written out by hand has not changed


def unsupported(group: Group) -> list[str]:
    return [option for option in _UNSUPPORTED if group.get(option)]


def require_supported(optimizer: Optimizer, group: Group, options: Iterable[str]) -> None:
    """Checks a built-in optimiser's group, whose `options` are numbers or pairs of them."""
    name = type(optimizer).__name__
    if asked := unsupported(group):
        raise ValueError(f"{name}: {asked[0]} is not supported.")
    for option in options:
        if (value := group.get(option)) is None:
            raise ValueError(f"{name}: the group has no {option}. Is it another optimiser's?")
        with eagerly():
            if not all(x >= 0 for x in (value if isinstance(value, tuple | list) else [value])):
                raise ValueError(f"{name}: no option may be negative or NaN, as {option}={value}.")
