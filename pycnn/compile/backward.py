"""Gradients through a compiled function: its backward pass as a second program, behind one node.

Both passes are fused as one graph, so the forward program stores only what the backward one reads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from operator import attrgetter
from typing import Any

from pycnn.autograd.function import ByOutput
from pycnn.compile.arena import copy
from pycnn.compile.guard import Doubt
from pycnn.compile.program import BACKWARD, Binding
from pycnn.compile.recording import Recording
from pycnn.compile.results import Result, Templates
from pycnn.compile.trace import Ends
from pycnn.core import Tensor, tape
from pycnn.core.context import context, setting
from pycnn.core.creation import zeros
from pycnn.core.primitives.base import Applied
from pycnn.core.recorder import interrupt_recording
from pycnn.core.tape import Node, Saved, source_of

# Runs a call's Python again, if that changes nothing, and gives the tensors that it returns.
Rerun = Callable[[], list[Tensor] | None]
_VERSION = attrgetter("version")


def history(tensor: Tensor, stops: Any = ()) -> tuple[list[Node], list[Any]]:
    """The nodes behind a tensor, and the leaves or stops at which they end."""
    nodes: dict[Node, None] = {}
    ends: dict[int, Any] = {}
    unseen = [source_of(tensor)]
    while unseen:
        source = unseen.pop()
        if not isinstance(source, Node) or id(source) in stops:
            ends[id(source)] = source
        elif source not in nodes:
            nodes[source] = None
            unseen += source.sources
    return list(nodes), [end for end in ends.values() if end is not None]


@contextmanager
def _stopping_at(ends: Sequence[Any], nodes: Iterable[Node]) -> Iterator[list[_Stop]]:
    """Cuts a graph at its ends, whose hooks and histories belong to the caller's own backward."""
    stops = {id(end): _Stop() for end in ends}
    whole = {node: node.sources for node in nodes}
    for node, sources in whole.items():
        node.sources = [stops.get(id(source), source) for source in sources]  # type: ignore[misc]
    try:
        yield list(stops.values())
    finally:
        for node, sources in whole.items():
            node.sources = sources


def is_spent(tensor: Tensor, arguments: Sequence[Tensor]) -> bool:
    """Whether backward could only raise, as on the loss that a training step returns."""
    for node in history(tensor, set(map(id, map(source_of, arguments))))[0]:
        if node.saved is None:
            return True
        for each in node.saved[: getattr(node.backward, "second_order_from", None)]:
            if type(each) is Saved and each.root.version - each.root.releases != each.version:
                return True
    return False


def spent() -> Node:
    node = Node("compile", (None,), None)
    node.saved = None
    return node


class Backward:
    """For the results that have a history, by their places among all results."""

    def __init__(
        self,
        recording: Recording,
        templates: Templates,
        live: dict[int, Tensor],
        returned: list[Tensor],
    ) -> None:
        self.programs = recording.programs
        self._live: dict[int, Tensor] = live
        self.outputs, places = list(live), list(map(id, returned))
        if not set(map(id, live.values())).issubset(places):
            raise Doubt("it leaves a gradient that has a history")
        self.among_returned = [places.index(id(each)) for each in live.values()]
        owners = {id(source_of(each)): each for each in recording.arguments if each.requires_grad}
        ends: dict[int, Any] = {}
        self.reached: list[set[int]] = []  # for each output, the places of the ends behind it
        self._nodes: set[Node] = set()
        roots = [each.root for each in templates.made]
        for tensor in live.values():
            nodes, found = history(tensor, owners)
            if not nodes or roots.count(tensor.root) > 1:
                raise Doubt("it returns a new leaf, or two views of a tensor that has a history")
            if any(type(node) is not Applied or node._hooks or node.retained for node in nodes):
                raise Doubt("its backward pass runs Python, in a Function or a hook")
            ends.update((id(end), end) for end in found)
            self.reached.append({list(ends).index(id(end)) for end in found})
            self._nodes.update(nodes)
        self._ends = list(ends.values())
        tensors = [owners.get(id(end), end) for end in self._ends]
        # A leaf that the function made for itself is gone, and its gradient with it.
        self.sources = [
            templates.of(each) if templates.is_older(each) else None for each in tensors
        ]
        if None in self.sources:
            raise Doubt("its results depend on a leaf that cannot be watched")

    def record(self, recording: Recording, ends: Ends, results: Sequence[Result]) -> Ends:
        trace = recording.trace
        assert trace
        first, self.forms = len(trace.steps), trace.forms
        seeds, numbers = [], []
        for tensor in self._live.values():
            nbytes = prod(tensor.shape) * tensor.dtype.itemsize
            fake: Any = recording.allocate(tensor.device, nbytes)
            fake.number = trace.new_buffer(nbytes, tensor.dtype)
            numbers.append(fake.number)
            seeds.append((source_of(tensor), Tensor(fake, tensor.shape, tensor.dtype)))
        with _stopping_at(self._ends, self._nodes) as stops, setting("recorder", recording):
            found = tape.propagate(seeds, retain=True)
            gradients = map(found.get, stops)
            self.gradients = [
                None if each is None else Result.of(_own(each, recording)) for each in gradients
            ]
        self.seeds = [(n, *each.form[:2]) for n, (_, each) in zip(numbers, seeds, strict=True)]
        del self._live, self._nodes, self._ends
        kept = {each.number for each in (*results, *filter(None, self.gradients))}
        return Ends(ends.inputs, tuple(sorted(kept)), first, tuple(numbers))

    def attach(
        self,
        binding: Binding,
        constants: Sequence[float],
        inputs: list[Tensor],
        made: list[Tensor],
        rerun: Rerun,
    ) -> None:
        node = _Pass(self, binding, constants, inputs, rerun)
        for position, at in enumerate(self.outputs):
            made[at]._node = node if len(self.outputs) == 1 else _Output(node, position)
            made[at]._requires_grad = True


def _roots(sources: Sequence[Any]) -> list[Any]:
    """The storage of each leaf. An assignment to `.data` replaces it, but not in the program."""
    return [getattr(each, "root", ()) for each in sources]


class _Stop:
    _hooks = None


def _own(gradient: Tensor, recording: Recording) -> Tensor:
    return gradient if getattr(gradient.root, "owner", None) is recording else gradient.clone()


class _Output(Node):
    __slots__ = ()

    def __init__(self, whole: Node, position: int) -> None:
        super().__init__(whole.name, [whole], position)

    def pull(self, gradient: Any, wanted: Sequence[bool], retain: bool) -> list[Any]:
        return [ByOutput({self.backward: gradient})]


class _Pass(Node):
    """One call's claim on the backward program. What it saved stays in the arena while it can."""

    __slots__ = ("binding", "constants", "kept", "rerun", "roots", "used", "versions")

    def __init__(
        self,
        plan: Backward,
        binding: Binding,
        constants: Sequence[float],
        inputs: list[Tensor],
        rerun: Rerun,
    ) -> None:
        program = binding.program
        sources = [source_of(source(inputs)) for source in plan.sources if source]
        outside = [binding.storages[each] for each in program.saved if each in binding.storages]
        super().__init__("compile", sources, plan, outside)
        self.binding, self.constants, self.roots = binding, constants, _roots(sources)
        self.used = [*binding.outside.values(), *(each.root for each in inputs)]
        self.rerun, self.versions = rerun, list(map(_VERSION, self.used))
        inner = {each: (each, dtype) for each, dtype in program.saved.items() if not each.outside}
        self.kept = program.arena.lend_all(inner, binding.memory)

    def pull(self, gradient: Any, wanted: Sequence[bool], retain: bool) -> list[Any]:
        interrupt_recording("the backward pass of an earlier call")
        plan = self.backward
        given = gradient if isinstance(gradient, ByOutput) else {0: gradient}
        for storage, version in self.take_saved(retain):
            if storage.version - storage.releases != version:
                raise self.stale()
        if (roots := _roots(self.sources)) != self.roots:
            replaced = set(self.roots).difference(roots)
            if not replaced.isdisjoint(map(self.binding.storages.get, self.binding.program.saved)):
                raise self.stale()
        if context.grad_enabled:
            found = self._differentiable(given)
        else:
            with plan.programs.lock:
                found = self._replayed(given)
        if not retain:
            self.saved, self.kept, self.used, self.rerun = None, {}, [], lambda: None
        reached = set().union(*(plan.reached[position] for position in given))
        return [each if at in reached else None for at, each in enumerate(found)]

    def _replayed(self, given: dict[int, Tensor]) -> list[Tensor | None]:
        plan, binding, program = self.backward, self.binding, self.binding.program
        device, arena = program.device, program.arena
        with setting("recorder", None):
            seeds = [
                given[at].storage if at in given else zeros(shape, dtype=dtype, device=device).root
                for at, (_, shape, dtype) in enumerate(plan.seeds)
            ]
            memory = binding.bind()
            arena.reclaim(but=set(self.kept.values()))
            for buffer, storage in self.kept.items():
                if storage.borrowed_as is None:
                    copy(device, storage.memory, memory[buffer], program.saved[buffer])
            for seed, (number, _, dtype) in zip(seeds, plan.seeds, strict=True):
                if (buffer := program.buffers[number]) in memory:
                    copy(device, seed.memory, memory[buffer], dtype)
            binding.run(self.constants, BACKWARD)
        numbers = (each.number for each in plan.gradients if each)
        wanted = {number: (program.buffers[number], plan.forms[number][1]) for number in numbers}
        homes = arena.lend_all(wanted, memory)
        return [each and Tensor(homes[each.number], *each[1:]) for each in plan.gradients]

    def _differentiable(self, given: dict[int, Tensor]) -> list[Tensor | None]:
        unchanged = list(map(_VERSION, self.used)) == self.versions
        returned = self.rerun() if unchanged else None
        if returned is None:
            raise RuntimeError(
                "create_graph=True cannot pass through a compiled call that changes state, as "
                "dropout and batch norm do, or whose state has changed since. "
                "Compile the whole step, or use the module itself here."
            )
        outputs = [returned[at] for at in self.backward.among_returned]
        ends = set(map(id, self.sources))
        nodes = [node for each in outputs for node in history(each, ends)[0]]
        seeds = [(source_of(outputs[at]), each) for at, each in given.items()]
        with _stopping_at(self.sources, nodes) as stops:
            return list(map(tape.propagate(seeds, retain=True, create_graph=True).get, stops))
