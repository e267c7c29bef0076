"""A module's state_dict, and its loading."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from pycnn.core import Parameter, Tensor
from pycnn.core.context import no_grad
from pycnn.core.creation import tensor
from pycnn.nn.hooks import RemovableHandle
from pycnn.nn.members import Members

Hook = Callable[..., Any]
_EXTRA = "_extra_state"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


class Stateful(Members):
    """The part of Module that saves and loads. Each submodule is asked for its own share."""

    _version = 1  # comes back to `_load_from_state_dict`, for layers whose keys have changed

    def __init__(self) -> None:
        super().__init__()
        self._state_dict_pre_hooks: OrderedDict[Any, Hook] = OrderedDict()
        self._state_dict_hooks: OrderedDict[Any, Hook] = OrderedDict()
        self._load_state_dict_pre_hooks: OrderedDict[Any, Hook] = OrderedDict()
        self._load_state_dict_post_hooks: OrderedDict[Any, Hook] = OrderedDict()

    def register_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        return RemovableHandle(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        return RemovableHandle(self._state_dict_hooks, hook)

    def register_load_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        return self._register_load_state_dict_pre_hook(hook, with_module=True)

    def register_load_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        return RemovableHandle(self._load_state_dict_post_hooks, hook)

    _register_state_dict_hook = register_state_dict_post_hook

    def _register_load_state_dict_pre_hook(
        self, hook: Hook, with_module: bool = False
    ) -> RemovableHandle:
        bound = partial(hook, self) if with_module else hook
        return RemovableHandle(self._load_state_dict_pre_hooks, bound)

    def get_extra_state(self) -> Any:
        """A subclass gives this and `set_extra_state` to keep more than tensors in its state."""
        raise NotImplementedError(f"{type(self).__name__} has no extra state.")

    def set_extra_state(self, state: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no extra state.")

    def state_dict(
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The parameters and buffers by name. They share storage with the module's own."""
        if destination is None:
            destination = OrderedDict()
            destination._metadata = {}
        metadata = {"version": self._version}
        getattr(destination, "_metadata", {})[prefix[:-1]] = metadata
        for hook in self._state_dict_pre_hooks.values():
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                path = f"{prefix}{name}."
                child.state_dict(destination=destination, prefix=path, keep_vars=keep_vars)
        for hook in self._state_dict_hooks.values():
            if (changed := hook(self, destination, prefix, metadata)) is not None:
                destination = changed
        return destination

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, own in _persistent(self).items():
            destination[prefix + name] = own if keep_vars else own.detach()
        if type(self).get_extra_state is not Stateful.get_extra_state:
            destination[prefix + _EXTRA] = self.get_extra_state()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copies in tensors or arrays, from any device. No tensor changes unless all of them fit.

        With `assign`, the module takes the tensors themselves in place of its own.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict takes a dict, not {type(state_dict).__name__}.")
        keys, metadata = IncompatibleKeys([], []), getattr(state_dict, "_metadata", {})
        faults: list[str] = []

        def load(module: Stateful, state: dict[str, Any], prefix: str) -> None:
            local = {**metadata.get(prefix[:-1], {}), "assign_to_params_buffers": assign}
            module._load_from_state_dict(state, prefix, local, True, *keys, faults)
            for name, child in module._modules.items():
                if child is not None:
                    path = f"{prefix}{name}."
                    load(child, {key: state[key] for key in state if key.startswith(path)}, path)
            for hook in module._load_state_dict_post_hooks.values():
                hook(module, keys)

        with _undone_on_error(self):
            load(self, dict(state_dict), "")
            if strict:
                kinds = zip(("missing", "unexpected"), keys, strict=True)
                faults[:0] = [f"{kind} {names}" for kind, names in kinds if names]
            if faults:
                name = type(self).__name__
                raise RuntimeError(f"The state does not fit {name}: {'; '.join(faults)}.")
        return keys

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Loads this module's own tensors, and adds what does not fit to the three lists."""
        reports = missing_keys, unexpected_keys, error_msgs
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, *reports)
        expected = _persistent(self)
        for name, own in expected.items():
            if (key := prefix + name) not in state_dict:
                continue
            if not isinstance(given := state_dict[key], Tensor):
                given = tensor(given, device="cpu")
            if given.shape == (1,) and not own.shape:
                given = given.reshape(())
            if given.shape != own.shape:
                error_msgs.append(f"{key} has shape {given.shape}, not {own.shape}")
            elif not local_metadata.get("assign_to_params_buffers"):
                with no_grad():
                    own.copy_(given)
            elif isinstance(own, Parameter):
                given = given if isinstance(given, Parameter) else Parameter(given)
                setattr(self, name, given.requires_grad_(own.requires_grad))
            else:
                setattr(self, name, given)
        names = list(expected)
        if type(self).set_extra_state is not Stateful.set_extra_state:
            names.append(_EXTRA)
            if prefix + _EXTRA in state_dict:
                self.set_extra_state(state_dict[prefix + _EXTRA])
        if strict:
            missing_keys += [prefix + name for name in names if prefix + name not in state_dict]
            for key in state_dict:
                name, dot, _ = key.removeprefix(prefix).partition(".")
                if key.startswith(prefix) and name not in (self._modules if dot else names):
                    unexpected_keys.append(key)


def _persistent(module: Members) -> dict[str, Tensor]:
    own, passing = module._parameters | module._buffers, module._non_persistent_buffers_set
    return {name: own[name] for name in own if own[name] is not None and name not in passing}


@contextmanager
def _undone_on_error(root: Members) -> Iterator[None]:
    """Overrides and hooks decide what fits as the loading goes, so it cannot be checked first."""
    modules = [module for _, module in root.named_modules()]
    tables = [(t, dict(t)) for each in modules for t in (each._parameters, each._buffers)]
    values = [(own, own.detach().clone()) for each in modules for own in _persistent(each).values()]
    try:
        yield
    except Exception:
        for table, members in tables:
            table.update(members)
        for own, value in values:
            if own.shape == value.shape:
                own.detach().copy_(value)
            else:
                own.data = value
        raise
