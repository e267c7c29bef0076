"""Plans for Sort: kernels/cuda/sort.cu."""

from math import prod

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.cuda.ops.base import BLOCK, flat, launch, plan, pointers
from pycnn.backends.plan import ceil_div, composed, power_of_two, round_up
from pycnn.problems import Sort

_MAX_TILE = 1024


@plan.register
def _sort(problem: Sort, arch: Arch) -> Plan:
    if problem.parts():
        return composed(problem, lambda part: plan(part, arch))
    outer, length, inner = problem.shape
    lines, padded = (outer * inner, length, inner), power_of_two(length)
    tile = min(padded, _MAX_TILE)
    slots, threads = outer * inner * round_up(length, tile), max(BLOCK, tile)
    constants = problem.dtype, problem.descending, arch.index_type(slots)
    merges = (padded // tile).bit_length() - 1
    # The rounds go back and forth between the outputs and scratch, and end in the outputs.
    spare = tuple(each._replace(name=f"spare_{each.name}") for each in problem.outputs)
    sides = pointers("y", "indices"), pointers(*(each.name for each in spare))
    args = (lines, tile, *pointers("x"), *sides[merges % 2])
    launches = [launch("sort:sort_tiles", constants, args, (ceil_div(slots, threads),), threads)]
    for done in range(merges):
        left = merges - done
        args = (lines, tile << done, *sides[left % 2], *sides[(left - 1) % 2])
        launches.append(flat("sort:merge_runs", constants, args, prod(problem.shape)))
    return Plan("sort", tuple(launches), spare if merges else ())
