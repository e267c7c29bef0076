"""What a compiled training step launches and moves on an H100 in bfloat16, from its plans."""

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="the simulator needs NVRTC")

import pycnn
from pycnn.backends import get_device
from pycnn.bench import nets, planning, workloads
from pycnn.bench.cases import Setup
from pycnn.bench.implementations.with_pycnn import Library
from pycnn.bench.nets import TrainingStep
from pycnn.models import Architecture, Recipe
from pycnn.models.stack import Stack

SETUP = Setup("sim:sm_90a", "bfloat16")


def count(name, batch_size=None):
    return planning.count(TrainingStep(name, "step", SETUP, batch_size))


def count_net(monkeypatch, layers, batch_shape):
    monkeypatch.setitem(nets.NETS, "net", Architecture("net", layers, batch_shape, 10, Recipe()))
    return count("net")


@pytest.mark.parametrize(
    ("name", "batch_size", "launches", "chain"),
    [("lenet5", 64, 17, 13), ("deep-mnist", 50, 15, 11)],
)
def test_small_nets_take_few_launches(name, batch_size, launches, chain):
    row = count(name, batch_size)
    assert row["launches"] <= launches and row["longest_chain"] <= chain


def test_the_count_is_what_the_simulator_launches(monkeypatch):
    def layers(nn, shape, classes):
        return Stack(nn, shape).conv(4, 3).relu().pool().flatten().dropout(0.5).classify(classes)

    row, device = count_net(monkeypatch, layers, (2, 1, 6, 6)), get_device(SETUP.device)
    batch = {"x": np.zeros((2, 1, 6, 6), np.float32), "labels": np.arange(2)}
    model = nets.NETS["net"].build(pycnn.nn).to(device)
    step = workloads.training_step(Library(SETUP, "compiled"), model, batch)
    step(), step()
    with device.counting() as counts:
        step()
    assert row["launches"] == counts.launches > row["longest_chain"]
    traffic = sum(each.problem.traffic for each in step.func.plan().rows)
    assert row["bytes"] == traffic
