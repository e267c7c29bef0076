"""A replay steps schedulers after all its other work. That must not show in a schedule's own code.

Which branches that code takes depends on the step, so all that it *could* run is looked at.
"""

from collections import deque
from collections.abc import Collection, Iterable
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from pycnn.compile.guard import Doubt, Guard, alike
from pycnn.compile.names import names, nested
from pycnn.compile.observer import Observer, origin
from pycnn.compile.reach import Reach
from pycnn.core import Tensor
from pycnn.nn import Module
from pycnn.optim import Optimizer
from pycnn.optim.lr_scheduler import LRScheduler

_CHANGED_BY_METHODS = list | dict | set | deque | np.ndarray | Tensor | Module | Optimizer


def guard_schedules(schedulers: Iterable[Any], shared: Collection[int], settled: bool) -> Guard:
    """Watches which code they run, or raises Doubt.

    `shared` has the ids of what the function can reach, and `settled` says whether all that was
    as the call leaves it when they were stepped.
    """
    reach = _possible_reach([part for each in schedulers for part in _parts(each)])
    codes = [code for code, _ in reach.observer.user.values()]
    if codes and not settled:
        raise Doubt("its schedule may read what it changes for a while")
    things = reach.seen.values()
    spaces = {id(vars(each)) for each in things if isinstance(each, SimpleNamespace)}
    changeable = {id(each) for each in things if isinstance(each, _CHANGED_BY_METHODS)} - spaces
    if any(names(code).assigns for code in codes) or not changeable.isdisjoint(shared):
        raise Doubt("its schedule may change what it reads")
    reach.guard.alike = lambda a, b: alike(a, b, by=lambda thing: isinstance(thing, int | float))
    return reach.guard


def _parts(thing: Any) -> list[Any]:
    """A scheduler's class and attributes, and those of the schedulers in it."""
    if isinstance(thing, LRScheduler):
        own = (each for each in vars(thing).values() if each is not thing.optimizer)
        return [type(thing), *(part for each in own for part in _parts(each))]
    if isinstance(thing, list | tuple) and any(isinstance(each, LRScheduler) for each in thing):
        return [part for each in thing for part in _parts(each)]
    return [thing]


def _possible_reach(roots: list[Any]) -> Reach:
    """As if every function that can be reached had run."""
    observer = Observer(print)
    observer.is_complete = True
    while True:
        reach, known = Reach(observer, roots), len(observer.user)
        for each in reach.seen.values():
            if type(each) is FunctionType and origin(each.__module__) == "user":
                for code in () if each.__name__ in _NOT_STEPS else nested(each.__code__):
                    observer.user[id(code), id(each.__globals__)] = code, each.__globals__
        if len(observer.user) == known:
            return reach


_NOT_STEPS = "__init__", "__post_init__", "__setstate__", "__repr__"
