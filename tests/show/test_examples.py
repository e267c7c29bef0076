"""Each example, in miniature."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pycnn

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        names = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines(), names

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def colours(tmp_path, rng):
    """Noisy 32x32 images, each class with one channel brighter."""
    labels = np.arange(48) % 3
    images = rng.integers(0, 100, (48, 32, 32, 3)) + 150 * np.eye(3)[labels, None, None]
    x, path = images.astype(np.uint8), tmp_path / "colours.npz"
    np.savez(path, x_train=x[:36], y_train=labels[:36], x_test=x[36:], y_test=labels[36:])
    return path


def test_hand_set_filters(example):
    step = np.full((9, 12, 3), 64, np.uint8)
    step[:, 6:] = 128
    Image.fromarray(step).save("step.png")
    example("hand_set_filters.py", "step.png")
    panels = np.asarray(Image.open("filtered.png"))[4, :, 0].reshape(4, 12)
    assert panels[:, 4:8].tolist() == [
        [64, 64, 128, 128],
        [0, 128, 128, 0],
        [64, 0, 192, 128],
        [68, 84, 108, 124],
    ]


def test_custom_op(example):
    pytest.importorskip("cuda.bindings", reason="its kernels need NVRTC")
    printed, names = example("custom_op.py")
    assert printed[-1] == "gradcheck passes: True"
    x = np.linspace(-5, 5, 200)  # more than one block
    y = names["Swish"].apply(pycnn.tensor(x, device=names["DEVICE"]))
    np.testing.assert_allclose(y.numpy(), x / (1 + np.exp(-x)), rtol=1e-12)


def test_relu_vs_tanh(example, colours):
    printed, _ = example("relu_vs_tanh.py", "--data", colours, "--epochs", 6, "--rates", 0.03)
    assert [line.split(":")[0] for line in printed] == ["ReLU", "Tanh"]
    assert all(line.endswith("steps at rate 0.03") for line in printed)


def test_transfer_learning(example, colours):
    pycnn.fit("lenet5", colours, epochs=15, out="parent", progress=False)
    model = "--model", "lenet5", "--weights", "parent/model.safetensors", "--epochs", 3
    printed, _ = example("transfer_learning.py", "--data", colours, "--sizes", 2, 4, *model)
    assert [line.split()[:2] for line in printed[1:]] == [["2", "100.0%"], ["4", "100.0%"]]
