"""The Hopper kernels as they are compiled: their instructions and registers."""

import re
from dataclasses import replace

import pytest
from conv_support import covering, passes
from wgmma_support import FUSED, HOPPER, Case, form, wgmma_launch

from pycnn.backends.arguments import LaunchError
from pycnn.backends.cuda import compiler, conv, open_device
from pycnn.bench.suites import SUITES, layer
from pycnn.check import verify
from pycnn.dtypes import bfloat16
from pycnn.problems import Conv


def large_layers():
    found = {}
    for suite in ("resnet50", "vgg16", "models", "dense", "deepbench", "speedrun"):
        fused = suite == "speedrun"
        for label, shape in SUITES[suite].items():
            others = {name: make(shape) for name, make in FUSED.items() if suite == "resnet50"}
            for kind, problem in (passes(shape, bfloat16, fused) | others).items():
                problem = replace(problem, algorithm="auto")
                plan = conv.plans(problem, HOPPER, lambda: True)[0]
                if plan.name.startswith("wgmma"):
                    found[f"{suite}-{label}-{kind}"] = Case(label, kind, fused, problem, plan)
    return found


@pytest.mark.parametrize(
    "case", covering(large_layers(), lambda case: [form(case.plan), case[1:3]])
)
def test_wgmma_machine_code(case):
    compiled = compiler.compile_kernel(wgmma_launch(case.plan).unit, HOPPER.name, cubin=True)
    code = compiler.sass(compiled)
    assert "HGMMA" in code
    assert "UTMALDG" in code
    assert "BPT.TRAP" in code, "waits are bounded"
    assert compiled.local_bytes == 0
    assert "Performance Loss" not in compiled.log
    # With fewer, the consumers would wait for ever for the registers that they ask for.
    asked = dict(re.findall(r"setmaxnreg\.(\w+)\S+ (\d+)", compiled.ptx))
    needed = (int(asked["dec"]) + 2 * int(asked["inc"])) / 3
    assert compiled.registers == needed == wgmma_launch(case.plan).min_registers


def test_a_kernel_that_would_wait_for_registers_is_never_launched(machine, edit_source):
    edit_source(
        "cuda/conv/wgmma.cu", "__launch_bounds__(3 * Warpgroup::kThreads, 1)", "__maxnreg__(160)"
    )
    problem = Conv(layer(2, 8, (12, 10), 24, 5), bfloat16, "wgmma")
    with pytest.raises(LaunchError, match="160 registers, and would hang with fewer than 168"):
        verify(open_device("cuda:0"), problem, conv.plans(problem, HOPPER)[0])
    assert not machine.launches
