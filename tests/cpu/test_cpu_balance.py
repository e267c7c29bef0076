"""Plans keep 16 and 64 threads evenly busy, by counts of what each share is dealt."""

from functools import cache
from unittest.mock import patch

import pytest

import pycnn
import pycnn.nn.functional as F
from pycnn.backends.cpu import CpuDevice
from pycnn.backends.cpu.conv.division import Division, Panels
from pycnn.backends.cpu.planner import plan_for
from pycnn.backends.cpu.target import Target
from pycnn.models import ARCHITECTURES
from pycnn.problems import Conv, ConvPass, Window

PRODUCTS = (
    "direct",
    "winograd_3",
    "winograd_5",
    "winograd_wgrad",
    "gemm",
    "dots",
    "depthwise",
    "sparse",
)
FLOPS_PER_BYTE = 8  # roughly, for a core that streams from memory


@cache
def problems_of(name, batch):
    """Those of a compiled training step, which is planned but not run."""
    net = ARCHITECTURES[name]
    model = net.build(pycnn.nn)
    x, y = pycnn.empty(batch, *net.batch_shape[1:]), pycnn.zeros(batch, dtype=pycnn.int64)
    step = pycnn.compile(lambda: F.cross_entropy(model(x), y).backward())
    with patch.object(CpuDevice, "branched_sequence", lambda *args: lambda *moved: None):
        step()
    return [each.problem for each in step._programs.latest.graph]


def largest_run(sizes, parts):
    """The part of their sum that is in the largest of the runs into which Share::of cuts them."""
    cuts = [len(sizes) * part // parts for part in range(parts + 1)]
    return max(sum(sizes[cuts[part] : cuts[part + 1]]) for part in range(parts)) / sum(sizes)


def largest_share(launch):
    """The part of a launch that its busiest thread does."""
    kinds = list(map(type, launch.args))
    found = dict(zip(kinds, launch.args, strict=True))
    if Division in found:
        division, height = found[Division], found[Window].rows.out
        bands = [min(division.rows, height - top) for top in range(0, height, division.rows)]
        units, splits = bands * launch.args[0].number, division.filter_splits
    elif launch.kernel == "gemm":
        rows, _, splits = launch.args[kinds.index(Panels) - 1 :][:3]
        units = [1] * rows
    elif launch.kernel.startswith("depthwise"):
        units, splits = [1] * (launch.args[0].number * found[Window].rows.out), 1
    elif launch.kernel == "sparse_dgrad":
        units, splits = [1] * launch.args[0].number, 1
    else:  # the others deal out single elements or pixels
        return 1 / launch.threads
    panels = found[Panels].number if Panels in found else splits
    return largest_run(units, launch.threads // splits) * largest_run([1] * panels, splits)


def use_of_threads(problems, target):
    """The work, over what the threads could do while each problem's busiest one does its own."""
    work = possible = 0
    for problem in problems:
        launches = plan_for(problem, target).launches
        if isinstance(problem, ConvPass):
            launches = [each for each in launches if each.kernel.startswith(PRODUCTS)]
        else:
            launches = sorted(launches, key=lambda launch: launch.threads)[-1:]
        cost = problem.flops + FLOPS_PER_BYTE * problem.traffic
        work += cost
        possible += cost * target.threads * max(map(largest_share, launches))
    return work / possible


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize(
    ("name", "batch"),
    [
        ("deep-mnist", 50),
        ("cifar-vgg", 128),
        ("speedrun", 128),
        ("resnet18", 16),
        ("mobilenetv2", 20),
    ],
)
def test_a_training_step_divides_evenly(name, batch, threads):
    use = use_of_threads(problems_of(name, batch), Target("avx512", threads))
    assert use >= {16: 0.9, 64: 0.8}[threads]


def test_one_image_of_resnet18_divides_among_16_threads():
    forward = [each for each in problems_of("resnet18", 1) if isinstance(each, Conv)]
    assert use_of_threads(forward, Target("avx512", 16, fixed_weights=True)) >= 0.8


def test_a_step_that_is_too_small_counts_as_uneven():
    assert use_of_threads(problems_of("lenet5", 1), Target("avx512", 64)) < 0.1
