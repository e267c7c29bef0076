"""Plans for Take and Scatter: kernels/cuda/indexing.cu."""

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.launch import Launch, Plan
from pycnn.backends.cuda.ops.base import flat, in_turn, index_type, pack_width, plan, pointers
from pycnn.backends.plan import composed
from pycnn.dtypes import int32, int64
from pycnn.problems import Map, Operand, Part, Scatter, Sort, Take, View


@plan.register
def _take(problem: Take, arch: Arch) -> Plan:
    return in_turn(_per_pack(problem, arch, "take", "y", "x", "indices", "fault", "y"))


@plan.register
def _scatter(problem: Scatter, arch: Arch) -> Plan:
    if problem.parts():
        return composed(problem, lambda part: plan(part, arch))
    if problem.accumulate and problem.count > 1:
        return _sorted_sum(problem, arch)
    index, indices = index_type(problem, arch), problem.operand("indices")
    n, count, c = indices.shape
    winners = Operand("winners", (n, problem.size, c), int32 if index == "int" else int64, "update")
    by = indices.size, count, problem.size, c, problem.lowest
    args = (by, *pointers("indices", "fault", "winners"))
    launches = (
        *composed(problem, lambda part: plan(part, arch), [_fill(winners, -1)]).launches,
        flat("indexing:scatter_claim", (index,), args, indices.size),
        _per_pack(problem, arch, "scatter_collect", "y", "x", "winners", "y"),
    )
    return Plan("scatter", launches, (winners,))


def _sorted_sum(problem: Scatter, arch: Arch) -> Plan:
    indices = problem.operand("indices")
    (n, count, c), keys = indices.shape, "wrapped" if problem.wraps else "indices"
    sort = Part(Sort(n, count, c, int64), {"x": keys, "y": "sorted", "indices": "origins"})
    first = composed(problem, lambda part: plan(part, arch), [sort, _fill(problem.outputs[0], 0)])
    add = _per_pack(problem, arch, "scatter_add", "x", "x", "sorted", "origins", "fault", "y")
    args = (indices.size, problem.lowest, *pointers("indices", keys))
    wrap = flat("indexing:wrap_indices", (index_type(problem, arch),), args, indices.size)
    return in_turn(*[wrap] * problem.wraps, *first.launches, add, scratch=first.scratch)


def _fill(buffer: Operand, value: int) -> Part:
    fill = Map("copy", (buffer.size,), (value,), View(buffer.dtype, buffer.size, (1,)))
    return Part(fill, {"y": buffer.name})


def _per_pack(problem: Scatter | Take, arch: Arch, kernel: str, over: str, *buffers: str) -> Launch:
    """A thread for each pack of the operand `over`."""
    width = pack_width(problem.dtype, problem.c) if problem.shared else 1
    size = problem.operand(over).size
    constants = problem.dtype, width, problem.shared, index_type(problem, arch)
    args = ((size, problem.count, problem.size, problem.c, problem.lowest), *pointers(*buffers))
    return flat(f"indexing:{kernel}", constants, args, size // width)
