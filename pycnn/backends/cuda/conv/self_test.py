"""Proves the wgmma kernels on a GPU before `auto` may choose them.

The proof runs in a child process, where a fault cannot spoil this one's context. Its verdict is
stored for each kind of card and driver, and each version of the kernels.
"""

from __future__ import annotations

import os
import subprocess
import sys
import warnings
from dataclasses import replace
from functools import cache as remembered
from typing import TYPE_CHECKING, cast

from pycnn.backends import get_device
from pycnn.backends.cuda import cache, compiler, conv
from pycnn.backends.cuda.arch import MIB
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.cuda.trial import Trial
from pycnn.dtypes import bfloat16, float16
from pycnn.problems import Conv, ConvDgrad, ConvPass, ConvShape, ConvWgrad, Epilogue

if TYPE_CHECKING:
    from pycnn.backends.cuda.device import CudaDevice

COMMAND = (sys.executable, "-P", "-m", "pycnn.backends.cuda.conv.self_test")
MOST_SECONDS = 120
_KIND = "self-tests"  # of cache entry

# Ragged, padded, strided one way, and with more steps than any ring has stages.
_SHAPE = ConvShape.checked((3, 136, 9, 11), (136, 136, 3, 3), (1, 2), (1, 1))
# Each layout of the operands, and between them each width of the instruction.
CASES: tuple[tuple[ConvPass, str], ...] = (
    (Conv(_SHAPE, bfloat16, epilogue=Epilogue(bias=True, statistics=True)), "256x128"),
    (ConvDgrad(_SHAPE, float16), "128x64"),
    (ConvWgrad(_SHAPE, bfloat16), "128x256"),
)


def _plans(device: CudaDevice) -> list[tuple[ConvPass, Plan, Plan]]:
    """Each problem with its wgmma plan and its direct one. Two SMs must take several tiles each."""
    arch = device.arch._replace(sms=2, max_workspace=16 * MIB)

    def first(problem: ConvPass, algorithm: str, tile: str = "") -> Plan:
        offered = conv.plans(replace(problem, algorithm=algorithm), arch)
        return next(plan for plan in offered if tile in plan.name)

    return [(each, first(each, "wgmma", tile), first(each, "direct")) for each, tile in CASES]


def differences(device: CudaDevice) -> list[str]:
    """Runs the proof in this process."""
    cases = _plans(device)
    device.compile(plan for _, *plans in cases for plan in plans)
    found = (Trial(device, problem, direct).difference(plan) for problem, plan, direct in cases)
    return [difference for difference in found if difference]


@remembered
def passed(device: CudaDevice) -> bool:
    facts = device.describe()
    kernels = [
        compiler.key_of(plan.launches[0].unit, device.arch.name, True)
        for _, plan, _ in _plans(device)
    ]
    key = cache.digest(facts["name"], facts.get("driver"), kernels)
    if (failure := cache.load(_KIND, key)) is None:
        failure = _failure(device.name)
        cache.store(_KIND, key, failure)
    if failure:
        warnings.warn(
            f"The wgmma kernels failed their self-test on {device} ({failure}), so large layers "
            f"use slower ones. Please report this. To try again, delete {cache.folder() / _KIND}.",
            RuntimeWarning,
            stacklevel=2,
        )
    return not failure


def _failure(device_name: str) -> str:
    """The child's last words, or nothing if it passed."""
    # It must import what this process does, and not a namesake in the working folder.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        child = subprocess.run(
            [*COMMAND, device_name], capture_output=True, text=True, env=env, timeout=MOST_SECONDS
        )
    except (subprocess.TimeoutExpired, OSError) as error:
        return str(error)
    last_line = child.stderr.strip().rpartition("\n")[-1]
    return f"exit status {child.returncode}: {last_line}" if child.returncode else ""


if __name__ == "__main__":
    sys.exit("; ".join(differences(cast("CudaDevice", get_device(sys.argv[1])))) or 0)
