"""Plans: how a back end carries out a problem, as printable data."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

from pycnn.problems import Operand, Part, Problem

# Enough for a cache line on the CPU and for any vector access on a GPU.
ALIGNMENT = 256


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class Pointer(NamedTuple):
    """A kernel argument: the address of element `offset` of an operand or a scratch buffer."""

    name: str
    offset: int = 0


@dataclass(frozen=True)
class Launch:
    """One call of a kernel. An argument is a Pointer, None, a number, or a tuple of arguments."""

    kernel: str
    args: tuple[Any, ...]

    def renamed(self, names: dict[str, str]) -> Self:
        def rename(arg: Any) -> Any:
            if isinstance(arg, Pointer):
                return Pointer(names.get(arg.name, arg.name), arg.offset)
            if isinstance(arg, tuple):
                return getattr(arg, "_make", type(arg))(map(rename, arg))
            return arg

        return replace(self, args=rename(self.args))


L = TypeVar("L", bound=Launch)


@dataclass(frozen=True)
class Plan(Generic[L]):
    """Launches that, run in order, solve a problem. Scratch starts with arbitrary contents."""

    name: str  # the algorithm, then its tile sizes; unique among a problem's plans
    launches: tuple[L, ...]
    scratch: tuple[Operand, ...] = ()

    @property
    def workspace(self) -> int:
        return sum(round_up(buffer.nbytes, ALIGNMENT) for buffer in self.scratch)

    def buffers(self, problem: Problem) -> tuple[Operand, ...]:
        """All that the launches may point to: the problem's operands, then the scratch."""
        return (*problem.operands, *(buffer._replace(access="update") for buffer in self.scratch))

    def scratch_offsets(self) -> Iterator[tuple[Operand, int]]:
        """Each scratch buffer, with its byte offset in a workspace."""
        offset = 0
        for buffer in self.scratch:
            yield buffer, offset
            offset += round_up(buffer.nbytes, ALIGNMENT)

    def __str__(self) -> str:
        kernels = ", ".join(launch.kernel for launch in self.launches)
        return f"{self.name} [{kernels}], {self.workspace} bytes of workspace"


def pointers(problem: Problem) -> list[Pointer]:
    return [Pointer(operand.name) for operand in problem.operands]


def pointer_to(problem: Problem, name: str) -> Pointer | None:
    """The pointer to an optional operand: null if this problem goes without it."""
    return Pointer(name) if any(operand.name == name for operand in problem.operands) else None


def composed(
    problem: Problem, planner: Callable[[Problem], Plan[L]], parts: Iterable[Part] | None = None
) -> Plan[L]:
    """Solves a problem through parts (its own, by default), with what they hand on in scratch."""
    known = {operand.name for operand in problem.operands}
    titles: list[str] = []
    launches: list[L] = []
    scratch: list[Operand] = []
    for index, part in enumerate(problem.parts() if parts is None else parts):
        for operand in part.problem.operands:
            if (name := part.name_of(operand)) not in known:
                known.add(name)
                scratch.append(operand._replace(name=name))
        plan = planner(part.problem)
        private = {buffer.name: f"{index}.{buffer.name}" for buffer in plan.scratch}
        scratch += [buffer._replace(name=private[buffer.name]) for buffer in plan.scratch]
        launches += [launch.renamed(part.aliases | private) for launch in plan.launches]
        titles.append(plan.name)
    return Plan(" + ".join(titles), tuple(launches), tuple(scratch))
