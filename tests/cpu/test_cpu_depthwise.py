"""Depthwise layers: every width of filter, stride and length of run, with ragged channels."""

import numpy as np
import pytest

from pycnn import _native
from pycnn import problems as p
from pycnn.backends.cpu import CpuDevice, target
from pycnn.check import sample, verify
from pycnn.dtypes import bfloat16, float32, float64

SETS = _native.instruction_sets()
VARIANTS = [(name, bfloat16 if name.endswith("bf16") else float32) for name in SETS]
VARIANTS.append(("baseline", float64))
EPILOGUES = [
    p.Epilogue(),
    p.Epilogue(bias=True, activation="relu6"),
    p.Epilogue(activation="relu", dropout=0.25),
    p.Epilogue(bias=True, statistics=True),
    p.Epilogue(bias=True, activation="tanh"),
]


def layer(channels, image, kernel, stride=1, dilation=1):
    x, w, padding = (2, channels, *image), (channels, 1, *kernel), (kernel[0] // 2, kernel[1] // 2)
    return p.ConvShape.checked(x, w, (stride,) * 2, padding, (dilation,) * 2, channels)


@pytest.mark.parametrize(("instruction_set", "dtype"), VARIANTS)
@pytest.mark.parametrize("taps", [1, 2, 3, 4, 5, 7, 9])
def test_every_slide(instruction_set, dtype, taps, monkeypatch):
    monkeypatch.setattr(target, "_WORK_PER_THREAD", 1)
    device, rng = CpuDevice(instruction_set, 3), np.random.default_rng(taps)
    forms = [(1, 1, 14), (1, 1, 23), (2, 1, 25), (2, 1, 30), (3, 1, 23), (1, 2, 19)]
    for at, (stride, dilation, width) in enumerate(forms):
        channels, rows = int(rng.choice([3, 16, 49, 81, 275])), int(rng.integers(1, 6))
        shape = layer(channels, (6, width), (rows, taps), stride, dilation)
        gradient = p.ActivationGrad("relu_grad") if at % 2 else None
        verify(device, p.Conv(shape, dtype, epilogue=EPILOGUES[(at + taps) % len(EPILOGUES)]))
        verify(device, p.ConvDgrad(shape, dtype, activation_grad=gradient))
        verify(device, p.ConvWgrad(shape, dtype))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("instruction_set", "dtype"), VARIANTS)
def test_a_nan_stays_in_the_windows_that_read_it(instruction_set, dtype):
    shape = layer(35, (5, 10), (3, 3))
    for problem in (p.Conv(shape, dtype, epilogue=EPILOGUES[1]), p.ConvWgrad(shape, dtype)):
        values = sample(problem, np.random.default_rng(0))
        values["x"][0, 2, 9, 3] = values["x"][1, 0, 0, 34] = np.nan
        values["x"][0, 4, 6, 8] = np.inf
        verify(CpuDevice(instruction_set), problem, values=values)
