"""The copies that a GPU's kernels do in passing leave the bits of eager code."""

import numpy as np
import pytest

import pycnn
import pycnn.nn.functional as F
from pycnn.compile.report import title

pytest.importorskip("cuda.bindings", reason="the simulator needs NVRTC")


def flattened(x, w, v):
    logits = F.linear(F.conv2d(x, w).flatten(1), v)
    loss = F.cross_entropy(logits, pycnn.arange(len(x), device=x.device))
    return loss.detach(), *pycnn.autograd.grad(loss, [w, v])


def image_is_kept(x, w, v):
    image = F.conv2d(x, w).detach()
    return image, image.flatten(1) + 0


def several_draws(x, w, v):
    return F.dropout(F.conv2d(x, w).detach()), pycnn.rand_like(x), F.dropout(x)


@pytest.mark.parametrize(
    ("function", "absorbed"),
    [
        (flattened, ["Conv transposed", "CrossEntropy narrow", "ConvDgrad transposed"]),
        (image_is_kept, []),
        (several_draws, ["Draw"]),
    ],
)
def test_absorbed_copies_change_no_bit(function, absorbed, rng):
    def outcome(wrapped):
        pycnn.manual_seed(0)
        with pycnn.precision("bfloat16"):
            results = [each for _ in range(3) for each in wrapped(x, w, v)]
        return [each.numpy().tobytes() for each in (*results, pycnn.rand(3, device="sim"))]

    x, w, v = (
        pycnn.tensor(rng.standard_normal(shape, np.float32), device="sim", requires_grad=tracked)
        for shape, tracked in (((3, 2, 5, 4), False), ((6, 2, 2, 2), True), ((5, 72), True))
    )
    compiled = pycnn.compile(function)
    assert outcome(compiled) == outcome(function)
    titles = [title(row.problem) for row in compiled.plan().rows]
    words = "transposed", "narrow", "Draw"
    assert [each for each in titles if any(word in each for word in words)] == absorbed
