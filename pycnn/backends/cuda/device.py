"""All of the CUDA back end that a GPU and the simulator have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import lt
from typing import Any, NamedTuple, Protocol

import numpy as np

from pycnn.backends import Call, Device, Memory
from pycnn.backends.cuda import cache, compiler, ops
from pycnn.backends.cuda.arch import MIB, Arch
from pycnn.backends.cuda.binding import Binding
from pycnn.backends.cuda.branches import BRANCHES, Place, Use, assign_branches
from pycnn.backends.cuda.launch import TICKET_COUNTERS, Plan
from pycnn.backends.cuda.settings import whole_number
from pycnn.backends.cuda.tuner import Tuner
from pycnn.backends.device import Slots
from pycnn.dtypes import uint8
from pycnn.problems import ConvPass, Map, Problem

# Starts a plan's launches, given the addresses of its buffers and a stream.
LoadedPlan = Callable[[Sequence[int], int], None]
# Allocates the scratch buffers of each of some plans that run one after another.
Scratch = Callable[[], Sequence[Sequence[Memory]]]


class Launcher(Protocol):
    name: str
    readdresses: bool  # whether it can point a recorded plan to other buffers
    overlaps: bool  # whether it lets a kernel start before the one before it ends

    def load(self, bindings: Sequence[Binding]) -> LoadedPlan: ...


class BoundCall(NamedTuple):
    problem: Problem
    plan: Plan
    loaded: LoadedPlan
    addresses: list[int]
    memory: tuple[Memory, ...]  # held, as neither an address nor a CUDA graph keeps it alive
    place: Place


class MemoryUse(NamedTuple):
    now: int
    peak: int


class CudaDevice(Device):
    """Its Memory also has an `address`. Subclasses supply that memory and a launcher."""

    needs_cubins: bool

    def __init__(self, name: str, arch: Arch, launcher: Launcher, candidates: int) -> None:
        super().__init__(name)
        cap = whole_number("PYCNN_WORKSPACE_MIB", arch.max_workspace // MIB)
        self.arch = arch._replace(max_workspace=cap * MIB)
        self.launcher = launcher
        self.tuner = Tuner(self, candidates)
        zeros = np.zeros(TICKET_COUNTERS.shape, TICKET_COUNTERS.dtype)
        self._tickets = [self.upload(zeros) for _ in range(BRANCHES)]

    @abstractmethod
    def memory_use(self) -> MemoryUse:
        """In bytes."""

    @abstractmethod
    def trusts_wgmma(self) -> bool:
        """Whether `auto` may choose the convolutions that use Hopper's own instructions."""

    @abstractmethod
    def _start(self, loaded: LoadedPlan, addresses: Sequence[int]) -> None:
        """Runs a plan after all work so far."""

    @abstractmethod
    def _scratch(self, plans: Sequence[Plan]) -> Scratch: ...

    @abstractmethod
    def _record(
        self, bound: Sequence[BoundCall], movable: Sequence[Slots], raced: bool
    ) -> Callable[..., None]:
        """A function that replays the calls, and holds on to them.

        If `raced`, it may try other ways to launch them, which give the same bits.
        """

    def _position(self, memory: Any) -> int:
        """Where the memory starts, on a scale on which shared bytes have one position."""
        return memory.address

    def temporary_memory(self) -> AbstractContextManager[None]:
        """Inside, this thread allocates from a separate pool, which is emptied on leaving.

        Drop the buffers first. One that is still held stays valid, and goes at the next emptying.
        """
        return nullcontext()

    def empty_cache(self) -> None:
        """Gives memory that is kept for reuse back to the driver."""

    def cap_workspace(self, nbytes: int) -> None:
        """From now on, convolutions use only plans whose scratch fits in so many bytes."""
        if nbytes < 0:
            raise ValueError(f"The workspace cap must not be negative, but is {nbytes}.")
        self.arch = self.arch._replace(max_workspace=nbytes)
        self.forget_plans()

    def plans(self, problem: Problem) -> list[Plan]:
        if not isinstance(problem, ConvPass):
            return [ops.plan(problem, self.arch)]
        from pycnn.backends.cuda import conv

        offered, cap = conv.plans(problem, self.arch, self.trusts_wgmma), self.arch.max_workspace
        if fitting := [plan for plan in offered if plan.workspace <= cap]:
            return fitting
        raise ValueError(
            f"{problem} needs a workspace of {min(plan.workspace for plan in offered)} bytes, but "
            f"the cap is {cap}. Raise it with PYCNN_WORKSPACE_MIB or device.cap_workspace()."
        )

    def plan(self, problem: Problem) -> Plan:
        return self.tuner.choose(problem)

    def compile(self, plans: Iterable[Plan]) -> None:
        """Compiles the plans' kernels in parallel, ahead of their use."""
        kernels = (launch.unit for plan in plans for launch in plan.launches if all(launch.grid))
        compiler.compile_all(kernels, self.arch.name, self.needs_cubins)

    def prepare(self, problem: Problem, plan: Plan) -> Callable[..., None]:
        loaded = self._load(problem, plan)
        sizes = [operand.nbytes for operand in problem.operands]
        allocate = self._scratch([plan])

        def run(*buffers: Memory) -> None:
            scratch = allocate()[0] if plan.scratch else ()
            self._start(
                loaded, self._addresses(problem, sizes, buffers, (*scratch, self._tickets[0]))
            )

        return run

    def sequence(self, calls: Sequence[Call]) -> Callable[[], None]:
        return self.planned_sequence(calls, self._plans_for(calls))

    def branched_sequence(
        self, calls: Sequence[Call], movable: Sequence[Slots] = ()
    ) -> Callable[..., None]:
        plans = self._plans_for(calls)
        launches = [len(plans[call.problem].launches) for call in calls]
        placed = assign_branches(list(map(self._uses, calls)), launches)
        turns = {call: at for at, call in enumerate(placed)}
        calls, places = [calls[call] for call in placed], list(placed.values())
        movable = [[(turns[call], operand) for call, operand in slots] for slots in movable]
        if self.launcher.readdresses or not movable:
            return self.planned_sequence(calls, plans, places, movable)
        return self._with_copies(self.planned_sequence(calls, plans, places), calls, movable)

    def planned_sequence(
        self,
        calls: Sequence[Call],
        plans: dict[Problem, Plan],
        places: Sequence[Place] = (),
        movable: Sequence[Slots] = (),
    ) -> Callable[..., None]:
        """As `sequence`, but with the given plan for each problem, and place for each call."""
        placed = list(zip(calls, places or [Place()] * len(calls), strict=True))
        loaded = {problem: self._load(problem, plan) for problem, plan in plans.items()}
        private = {}
        for branch, tickets in enumerate(self._tickets):
            own = {call.problem: plans[call.problem] for call, at in placed if at.branch == branch}
            for problem, scratch in zip(own, self._scratch(list(own.values()))(), strict=True):
                private[branch, problem] = *scratch, tickets
        bound = []
        for (problem, buffers), place in placed:
            sizes, rest = [each.nbytes for each in problem.operands], private[place.branch, problem]
            addresses = self._addresses(problem, sizes, buffers, rest)
            plan, held = plans[problem], (*buffers, *rest)
            bound.append(BoundCall(problem, plan, loaded[problem], addresses, held, place))
        return self._record(bound, movable, raced=bool(places))

    def describe(self) -> dict[str, Any]:
        return {
            "architecture": self.arch.name,
            "sms": self.arch.sms,
            "l2_bytes": self.arch.l2_bytes,
            "launcher": self.launcher.name,
            "nvrtc": "{}.{}".format(*compiler.version()),
            "cache": str(cache.folder()),
        }

    def _with_copies(
        self, replay: Callable[[], None], calls: Sequence[Call], movable: Sequence[Slots]
    ) -> Callable[..., None]:
        """Copies in the movable buffers that the calls only read, and copies out the others."""
        copies = []
        for slots in movable:
            call, at = min(slots)
            operand, own = calls[call].problem.operands[at], calls[call].buffers[at]
            copies.append((Map.dense("copy", operand.nbytes, uint8), own, operand.access == "read"))

        def run(*moved: Memory) -> None:
            for (copy, own, inward), given in zip(copies, moved, strict=True):
                if inward and given is not own:
                    self.run(copy, given, own)
            replay()
            for (copy, own, inward), given in zip(copies, moved, strict=True):
                if not inward:
                    self.run(copy, own, given)

        return run

    def _plans_for(self, calls: Sequence[Call]) -> dict[Problem, Plan]:
        problems = list(dict.fromkeys(call.problem for call in calls))
        self.compile(plan for problem in problems for plan in self.tuner.needed_for(problem))
        return {problem: self.plan(problem) for problem in problems}

    def _uses(self, call: Call) -> list[Use]:
        starts = zip(call.problem.operands, map(self._position, call.buffers), strict=False)
        return [Use(at, at + each.nbytes, each.access != "read") for each, at in starts]

    def _load(self, problem: Problem, plan: Plan) -> LoadedPlan:
        buffers, arch = (*plan.buffers(problem), TICKET_COUNTERS), self.arch
        launches = [launch for launch in plan.launches if all(launch.grid)]
        if len(launches) > 1:
            self.compile([plan])
        bindings = []
        for launch in launches:
            compiled = compiler.compile_kernel(launch.unit, arch.name, cubin=self.needs_cubins)
            bindings.append(Binding(launch, compiled, buffers, arch))
        return self.launcher.load(bindings)

    def _addresses(
        self, problem: Problem, sizes: list[int], buffers: Sequence[Any], private: Sequence[Any]
    ) -> list[int]:
        """`private` is the plan's scratch, and then the ticket counters."""
        given = [buffer.nbytes for buffer in buffers]
        if given != sizes and (len(given) != len(sizes) or any(map(lt, given, sizes))):
            raise ValueError(f"{problem} needs buffers of {sizes} bytes, not {given}.")
        return [buffer.address for buffer in (*buffers, *private)]
