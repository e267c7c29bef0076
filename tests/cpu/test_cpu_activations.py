"""The activations that are compiled into the CPU's epilogues."""

import numpy as np
import pytest
from test_cpu_winograd import needs_bfloat16

from pycnn import _native
from pycnn import problems as p
from pycnn.backends.cpu import CpuDevice
from pycnn.backends.cpu.expression import activation_of
from pycnn.check import execute, verify
from pycnn.dtypes import bfloat16, float32
from pycnn.reference.elementwise import evaluate

CURVES = {"silu": "", "gelu": "", "hardswish": "", "leaky_relu": ", 0.2"}
DENSE = p.ConvShape.checked((2, 6, 7, 5), (83, 6, 3, 3), padding=(1, 1))
DEPTHWISE = p.ConvShape.checked((2, 70, 9, 8), (70, 1, 3, 3), (2, 2), (1, 1), groups=70)
IMAGES = (3, 5, 6, 21)


@pytest.fixture(params=_native.instruction_sets())
def device(request):
    return CpuDevice(request.param, 1)


@pytest.fixture
def dtype(device):
    return bfloat16 if device.target.has_bfloat16 else float32


def is_compiled(text, gradient=False):
    return activation_of(p.BatchNorm(IMAGES, float32), text, float32, gradient).code is None


@pytest.mark.parametrize(("op", "rest"), CURVES.items())
def test_a_curve_in_each_kernel(device, dtype, op, rest):
    for text in (f"{op}(x0{rest})", f"{op}(x0{rest}), x0", f"s = x1 + x0; {op}(s{rest}), s"):
        assert is_compiled(text)
        verify(device, p.Conv(DENSE, dtype, epilogue=p.Epilogue(True, True, text)))
        verify(device, p.Conv(DENSE, dtype, epilogue=p.Epilogue(True, activation=text)))
        verify(device, p.Conv(DEPTHWISE, dtype, epilogue=p.Epilogue(True, activation=text)))
        verify(device, p.BatchNorm(IMAGES, dtype, activation=text))
    for args, eps in (("x0, x1", None), ("x0 + x2, x1", None), ("x0 + x1, z", 1e-5)):
        text = f"{op}_grad({args}{rest})"
        assert is_compiled(text, gradient=True)
        for shape in (DENSE, DEPTHWISE):
            verify(device, p.ConvDgrad(shape, dtype, activation_grad=p.ActivationGrad(text, eps)))
    verify(device, p.BatchNormSums(IMAGES, dtype, activation_grad=f"{op}_grad(x0, z{rest})"))


@pytest.mark.parametrize(
    "text",
    [
        *("x1", "x0 + 1", "x0 + x0", "x1 + x2", "silu(x1)", "silu(x0 * x1)", "silu(relu(x0))"),
        *("silu(x0 + x1), x0", "relu(x0), x0", "leaky_relu(x0, x1)", "silu_grad(x0, x1)"),
    ],
)
def test_what_only_looks_like_a_compiled_form_is_interpreted(text):
    assert not is_compiled(text)
    verify(CpuDevice(), p.BatchNorm(IMAGES, float32, activation=text))


@needs_bfloat16
@pytest.mark.parametrize("text", ["silu(x0)", "gelu(x0)", "silu_grad(x0, x1)", "gelu_grad(x0, x1)"])
def test_the_short_formulas_of_16_bits_are_right_for_every_number(text):
    every = np.arange(1 << 16, dtype=np.uint16).view(bfloat16)
    shape, one = p.ConvShape.dense(every.size, 1, 1), np.ones((1, 1, 1, 1), bfloat16)
    x = every.reshape(shape.x)
    if "grad" in text:
        problem = p.ConvDgrad(shape, bfloat16, activation_grad=p.ActivationGrad(text))
        values, args = {"dy": np.ones_like(x), "w": one, "x1": x}, [1.0, x]
    else:
        problem = p.Conv(shape, bfloat16, epilogue=p.Epilogue(activation=text))
        values, args = {"x": x, "w": one}, [x]
    (got,) = execute(CpuDevice(), problem, values).values()
    with np.errstate(all="ignore"):
        (expected,) = evaluate(text, args)
        got, x = got.astype(float), x.astype(float)
    # Rounding to 16 bits alone is worth up to 3.9e-3.
    np.testing.assert_allclose(got, expected, rtol=4.2e-3, atol=1e-4)
    tiny = (abs(x) < 1) & (abs(x) > 1e-30) & ("grad" not in text)
    np.testing.assert_allclose(got[tiny], expected[tiny], rtol=4.2e-3)
    assert (abs(got[(x < -20) & np.isfinite(x)]) < 1e-7).all()
