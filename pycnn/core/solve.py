"""Running any problem on tensors."""

from pycnn.core import layout
from pycnn.core.storage import run, run_checked
from pycnn.core.tensor import Tensor
from pycnn.problems import Problem
from pycnn.problems.base import FAULT


def solve(problem: Problem, *inputs: Tensor) -> list[Tensor]:
    """A problem's outputs, without gradients, from its inputs other than `fault`.

    An (N, H, W, C) operand is an (N, C, H, W) tensor, as that is how such a tensor is stored.
    """
    operands = [operand for operand in problem.inputs if operand != FAULT]
    for operand, tensor in zip(operands, inputs, strict=True):
        if (tensor.numel(), tensor.dtype) != (operand.size, operand.dtype):
            raise ValueError(
                f"{type(problem).__name__}: {operand.name} must be {operand.dtype} of shape "
                f"{layout.visible_shape(operand.shape)}, not {tensor.dtype} of {tensor.shape}."
            )
    launch = run_checked if FAULT in problem.inputs else run
    made = launch(problem, inputs[0].device, *[tensor.storage for tensor in inputs])
    return [
        Tensor(storage, layout.visible_shape(operand.shape), operand.dtype)
        for operand, storage in zip(problem.outputs, made, strict=True)
    ]
