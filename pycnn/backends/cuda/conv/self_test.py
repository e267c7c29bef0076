"""Proves the wgmma kernels on a GPU before `auto` may choose them.

The proof runs in a child process, where a fault cannot spoil this one's context. Its verdict is
stored for each kind of card and driver, and each version of the kernels. A child that times
out, or finds the card full or taken, reaches no verdict, so the next process tries again.
"""

from __future__ import annotations

import re
import shlex
import sys
import warnings
from dataclasses import replace
from functools import cache as remembered
from typing import TYPE_CHECKING, cast

from pycnn import children
from pycnn.backends import get_device
from pycnn.backends.cuda import cache, compiler, conv
from pycnn.backends.cuda.arch import MIB
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.cuda.trial import KernelFault, Trial
from pycnn.dtypes import bfloat16, float16
from pycnn.problems import ActivationGrad, Conv, ConvDgrad, ConvPass, ConvShape, ConvWgrad, Epilogue

if TYPE_CHECKING:
    from pycnn.backends.cuda.device import CudaDevice

COMMAND = (sys.executable, "-P", "-m", "pycnn.backends.cuda.conv.self_test")
MAX_SECONDS = 60
_KIND = "self-tests"  # of cache entry
_VERDICT = "wgmma self-test: "

# Ragged, padded, strided one way, and with more steps than any ring has stages.
_SHAPE = ConvShape.checked((3, 136, 9, 11), (136, 136, 3, 3), (1, 2), (1, 1))
# Strided the other way, in groups that are narrower than a TMA box.
_NARROW = ConvShape.checked((2, 48, 59, 10), (32, 24, 3, 3), (2, 1), (1, 1), groups=2)
# With no stride, so that a box can have a halo.
_PLAIN = ConvShape.checked((5, 72, 14, 11), (72, 72, 3, 3), (1, 1), (1, 1))
_RELU_GRAD = ActivationGrad("relu_grad(x0 + x1, x2)")
# Each layout of the operands in each form of the kernel, and each way to store a result.
CASES: tuple[tuple[ConvPass, str], ...] = (
    (Conv(_SHAPE, bfloat16, epilogue=Epilogue(bias=True, statistics=True)), "wgmma boxes"),
    (ConvDgrad(_SHAPE, float16), "wgmma boxes"),
    (ConvWgrad(_SHAPE, bfloat16), "wgmma boxes"),
    (Conv(_NARROW, float16, epilogue=Epilogue(pool=True, activation="relu")), "ping-pong boxes"),
    (ConvDgrad(_NARROW, bfloat16), "ping-pong boxes"),
    (ConvWgrad(_NARROW, float16), "ping-pong boxes"),
    (Conv(_PLAIN, float16, epilogue=Epilogue(statistics=True)), "ping-pong halo resident"),
    (ConvDgrad(_PLAIN, bfloat16, activation_grad=_RELU_GRAD), "wgmma halo boxes"),
    (ConvWgrad(_PLAIN, bfloat16), "wgmma halo boxes"),
)


def _plans(device: CudaDevice) -> list[tuple[ConvPass, Plan, Plan]]:
    """Each problem with its wgmma plan and its direct one. On two SMs, blocks take many tiles."""
    arch = device.arch._replace(sms=2, max_workspace=16 * MIB)

    def first(problem: ConvPass, algorithm: str, form: str = "") -> Plan:
        offered = conv.plans(replace(problem, algorithm=algorithm), arch)
        return next(plan for plan in offered if form in re.sub(r" \d+x\d+", "", plan.name))

    return [(each, first(each, "wgmma", form), first(each, "direct")) for each, form in CASES]


def _key(device: CudaDevice) -> str:
    facts = device.describe()
    kernels = [
        compiler.key_of(launch.unit, device.arch.name, True)
        for _, plan, _ in _plans(device)
        for launch in plan.launches
    ]
    return cache.digest(facts["name"], facts.get("driver"), kernels)


def failure(device: CudaDevice) -> str:
    """Runs the proof in this process. An error that says nothing about the kernels is raised."""
    cases = _plans(device)
    device.compile(plan for _, *plans in cases for plan in plans)
    try:
        found = [Trial(device, problem, direct).mismatch(plan) for problem, plan, direct in cases]
    except KernelFault as fault:
        return str(fault)
    return "; ".join(filter(None, found))


@remembered
def passed(device: CudaDevice) -> bool:
    verdict = cache.load(_KIND, _key(device))
    try:
        verdict = _failure_in_child(device.name) if verdict is None else verdict
    except OSError as error:
        cause = str(error).splitlines()[-1]
        _warn(
            f"could not be tested on {device} ({cause})",
            f"To test them while nothing else uses the GPU: {shlex.join([*COMMAND, device.name])}",
        )
        return False
    if verdict:
        _warn(
            f"failed their self-test on {device} ({verdict})",
            f"Please report this. To try again, delete {cache.folder() / _KIND}.",
        )
    return not verdict


def _warn(what: str, advice: str) -> None:
    message = f"The wgmma kernels {what}, so large layers use slower ones. {advice}"
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def _failure_in_child(device_name: str) -> str:
    status, output = children.run([*COMMAND, device_name], children.same_imports(), MAX_SECONDS)
    if status is None:
        raise TimeoutError(f"it timed out after {MAX_SECONDS} seconds")
    # Its status is no guide: after a kernel's fault, freeing memory at exit fails too.
    if not (said := re.search(f"^{_VERDICT}(.*)", output, re.MULTILINE)):
        raise ChildProcessError(output.strip() or f"exit status {status}")
    return said[1].removeprefix("passed")


def _main(device: CudaDevice) -> None:
    key, verdict = _key(device), failure(device)
    cache.store(_KIND, key, verdict)
    print(_VERDICT + (verdict or "passed"), flush=True)


if __name__ == "__main__":
    _main(cast("CudaDevice", get_device(sys.argv[1])))
