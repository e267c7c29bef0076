"""What a compiled training step launches and moves on an H100 in bfloat16, from its plans."""

from dataclasses import replace
from types import ModuleType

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


def with_activation(layers, name):
    def varied(nn, *sizes):
        other = ModuleType("nn")
        vars(other).update(vars(nn), ReLU=getattr(nn, name), GELU=getattr(nn, name))
        return layers(other, *sizes)

    return varied


def with_another_stem(layers, _):
    def varied(nn, shape, classes):
        model = layers(nn, shape, classes)
        model[0] = nn.Conv2d(shape[0], model[0].out_channels, 3, model[0].stride, 1)
        return model

    return varied


# With the bytes that commit 747a5a9 moved by the same count, in 80 to 385 launches.
@pytest.mark.parametrize(
    ("name", "variant", "earlier_bytes"),
    [
        ("speedrun", None, 3_598_258_972),
        ("speedrun", "SiLU", 5_602_677_532),
        ("speedrun", "ELU", 7_607_096_092),
        ("speedrun", "stem", 4_310_324_620),
        ("resnet18", None, 11_590_186_196),
        ("resnet18", "SiLU", 20_607_415_508),
        ("resnet18", "ELU", 27_697_886_420),
        ("resnet18", "stem", 11_579_976_164),
    ],
)
def test_large_nets_take_few_launches_and_bytes(monkeypatch, name, variant, earlier_bytes):
    batch_size, launches, saving = {"speedrun": (1024, 58, 0.25), "resnet18": (128, 135, 0.15)}[
        name
    ]
    row = count_variant(monkeypatch, name, variant, batch_size)
    assert row["launches"] <= launches and row["bytes"] <= (1 - saving) * earlier_bytes


@pytest.mark.parametrize("variant", ["SiLU", "ELU", "stem"])
@pytest.mark.parametrize(("name", "batch_size"), [("lenet5", 64), ("deep-mnist", 50)])
def test_other_small_nets_gain_alike(monkeypatch, name, batch_size, variant):
    """An activation that needs its input keeps its gradient apart behind Flatten."""
    assert count_variant(monkeypatch, name, variant, batch_size)["launches"] <= 18


def count_variant(monkeypatch, name, variant, batch_size):
    if variant:
        net, vary = nets.NETS[name], with_another_stem if variant == "stem" else with_activation
        monkeypatch.setitem(nets.NETS, name, replace(net, layers=vary(net.layers, variant)))
    return count(name, batch_size)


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
