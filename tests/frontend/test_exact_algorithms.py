"""One switch keeps every product to a plain sum over its own window."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pycnn
import pycnn.nn.functional as F
from pycnn.backends import get_device
from pycnn.dtypes import bfloat16, float32
from pycnn.problems import Conv, ConvDgrad, ConvShape, ConvWgrad


@pytest.fixture(autouse=True)
def switched_off_afterwards():
    yield
    pycnn.use_exact_algorithms(False)


def ties(values):
    """Whether all the outputs away from the edges are equal, channel by channel."""
    inner = values.detach().float().numpy()[:, :, 2:-2, 2:-2]
    return bool((inner == inner[:1, :, :1, :1]).all())


@pytest.mark.parametrize("wrap", [lambda function: function, pycnn.compile])
def test_equal_windows_tie_in_both_passes_and_every_thread(wrap):
    pycnn.manual_seed(0)
    w, colour = pycnn.randn(64, 64, 3, 3), pycnn.randn(1, 64, 1, 1)

    @wrap
    def passes():
        x = (colour * pycnn.ones(4, 64, 16, 16)).requires_grad_()
        y = F.conv2d(x, w, padding=1)
        return y.detach(), pycnn.autograd.grad((y * colour).sum(), x)[0]

    for exact in (False, True, False):
        pycnn.use_exact_algorithms(exact)
        with ThreadPoolExecutor(1) as other:
            results = [passes(), passes(), passes(), other.submit(passes).result()]
        assert [ties(each) for pair in results for each in pair] == [exact] * 8


def test_equal_windows_tie_on_any_device(device, rng):
    pycnn.use_exact_algorithms()
    x = pycnn.tensor(np.tile(rng.random((1, 16, 1, 1), np.float32), (2, 1, 9, 9)), device=device)
    assert ties(F.conv2d(x, pycnn.randn(24, 16, 3, 3, device=device), padding=1))


@pytest.mark.parametrize("kind", [Conv, ConvDgrad, ConvWgrad])
@pytest.mark.parametrize("dtype", [float32, bfloat16])
@pytest.mark.parametrize("name", ["cpu", "sim:sm_90a"])
def test_no_plan_of_a_large_layer_mixes_windows_or_splits_factors(name, dtype, kind):
    shape = ConvShape.checked((64, 128, 28, 28), (128, 128, 3, 3), padding=(1, 1))
    names = " ".join(plan.name for plan in get_device(name).plans(kind(shape, dtype, "exact")))
    assert not any(word in names.lower() for word in ("winograd", "wgmma", "tf32"))


def test_the_switch_takes_only_a_bool():
    with pytest.raises(TypeError, match="True or False"):
        pycnn.use_exact_algorithms("off")
