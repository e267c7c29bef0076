"""Plans for Update: kernels/cuda/update.cu."""

from itertools import accumulate

from pycnn.backends.cuda.arch import WARP, Arch
from pycnn.backends.cuda.launch import TICKETS, Launch, Plan
from pycnn.backends.cuda.ops.base import BLOCK, launch, pack_width, plan
from pycnn.backends.plan import Pointer, ceil_div, pointer_to, power_of_two
from pycnn.problems import Update

# The most fit in 4096 bytes of kernel parameters. Small groups share one compiled kernel.
_MAX_TENSORS, _MIN_TENSORS = 64, 16
_BUFFERS = ("grad", "param", "steps", "m", "v", "weight_copy")


@plan.register
def _update(problem: Update, arch: Arch) -> Plan:
    numbers = range(len(problem.sizes))
    groups = (numbers[first : first + _MAX_TENSORS] for first in numbers[::_MAX_TENSORS])
    return Plan("update", tuple(_launch(problem, group) for group in groups))


def _launch(problem: Update, group: range) -> Launch:
    known = {operand.name: Pointer(operand.name) for operand in problem.operands}
    tensors = [(*(known.get(f"{name}{i}") for name in _BUFFERS), problem.sizes[i]) for i in group]
    per_block = BLOCK * pack_width(problem.dtype)
    *firsts, blocks = accumulate(
        (max(1, ceil_div(problem.sizes[i], per_block)) for i in group), initial=0
    )
    room = power_of_two(max(len(group), _MIN_TENSORS))
    spare = room - len(group)
    args = (
        (*tensors, *[(None,) * len(_BUFFERS) + (0,)] * spare, *firsts, *[blocks] * spare),
        *(Pointer("settings"), pointer_to(problem, "guard"), pointer_to(problem, "fault"), TICKETS),
    )
    weight_copy = problem.dtype if problem.weight_copy is None else problem.weight_copy
    constants = f"Rule::{problem.rule}", problem.dtype, weight_copy, room
    return launch("update:update", constants, args, (blocks,), BLOCK + WARP)
