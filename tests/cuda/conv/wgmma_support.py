"""What the tests of the Hopper kernels share."""

import re
from typing import NamedTuple

from pycnn.backends.cuda import conv
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.launch import Plan
from pycnn.dtypes import bfloat16
from pycnn.problems import ActivationGrad, Conv, ConvDgrad, ConvPass, Epilogue

HOPPER = ARCHS["sm_90a"]
# With so few SMs, each block takes several tiles and its ring wraps between them too.
SMALL_HOPPER = HOPPER._replace(sms=3)

FUSED = {
    "relu_then_statistics": lambda shape: Conv(
        shape, bfloat16, "wgmma", epilogue=Epilogue(True, activation="relu", statistics=True)
    ),
    "gradient_sums": lambda shape: ConvDgrad(
        shape, bfloat16, "wgmma", activation_grad=ActivationGrad("relu_grad(x0 + x1, x2)", 1e-5)
    ),
}


class Case(NamedTuple):
    shape: str
    kind: str
    fused: bool
    problem: ConvPass
    plan: Plan


def wgmma_launch(plan):
    (launch,) = (each for each in plan.launches if each.kernel == "conv_wgmma")
    return launch


def form(plan):
    """Which of "ping-pong", "halo" and "resident" it is, or "then" for unfused statistics."""
    return " ".join(re.findall("ping-pong|halo|resident|then", plan.name))


def plan_of(problem, wanted, arch=SMALL_HOPPER):
    return next(plan for plan in conv.plans(problem, arch) if form(plan) == wanted)
