"""A mistake gets an error that names its cause."""

import numpy as np
import pytest
from frontend_helpers import leaf

import pycnn
import pycnn.nn.functional as F
from pycnn import nn, ones, optim
from pycnn.utils import data


def weight():
    return leaf([1, 2], "cpu")


def whole(*values):
    return pycnn.tensor(values)


MISTAKES = {
    "3 channels but w": lambda: nn.Conv2d(2, 4, 3)(ones(1, 3, 5, 5)),
    r"must be \(N, C, H, W\)": lambda: nn.Conv2d(2, 4, 3)(ones(5, 5)),
    "float64 but the weights are float32": lambda: nn.Conv2d(1, 1, 1)(ones(1, 1, 1, 1).double()),
    "expected a tensor, not ndarray": lambda: nn.Conv2d(1, 1, 1)(np.ones((1, 1, 1, 1))),
    "linear: expected a tensor": lambda: nn.Linear(1, 1)(np.ones((1, 1), np.float32)),
    "different devices, cpu and sim": lambda: ones(2) + ones(2, device="sim"),
    "different devices, sim:sm_80 and cpu": lambda: nn.Linear(2, 2)(ones(1, 2, device="sim")),
    "no device 'gpu'": lambda: ones(2).to("gpu"),
    "algorithm is one of": lambda: F.conv2d(ones(1, 1, 3, 3), ones(1, 1, 3, 3), algorithm="fft"),
    "(?i)winograd": lambda: F.conv2d(
        ones(1, 1, 7, 7), ones(1, 1, 4, 4), None, 2, algorithm="winograd"
    ),
    "bias must have shape": lambda: F.linear(ones(1, 2), ones(3, 2), ones(2)),
    "padding_mode": lambda: nn.Conv2d(1, 1, 3, padding_mode="mirror"),
    "'same', 'valid' or a size": lambda: nn.Conv2d(1, 1, 3, padding="full"),
    "integer or a pair": lambda: F.max_pool2d(ones(1, 1, 4, 4), 1.5),
    "are not 2 groups": lambda: nn.Conv2d(3, 4, 1, groups=2),
    "output_padding": lambda: F.conv_transpose2d(ones(1, 1, 2, 2), ones(1, 1, 2, 2), None, 2, 0, 2),
    r"must be \(N, C, L\)": lambda: nn.Conv1d(2, 4, 3)(ones(1, 2, 5, 5)),
    r"conv3d: for x .* w must be": lambda: nn.Conv3d(2, 4, 1)(ones(1, 3, 2, 2, 2)),
    "max_pool1d: the kernel spans": lambda: F.max_pool1d(ones(1, 1, 2), 3),
    "in 2 groups": lambda: F.group_norm(ones(1, 3, 2), 2),
    "must end in the dimensions": lambda: nn.LayerNorm(3)(ones(3, 2)),
    "does not suit an input": lambda: F.interpolate(ones(1, 1, 2), 4, mode="bilinear"),
    "either a size or": lambda: F.interpolate(ones(1, 1, 2)),
    "label or index 5": lambda: nn.Embedding(5, 2)(whole(5)),
    "expanded or unfolded": lambda: ones(4).unfold(0, 2, 1).add_(1),
    "does not name the dimensions": lambda: pycnn.einsum("ij", ones(2)),
    "divided by zero": lambda: whole(1, 2) // whole(1, 0),
    "need flattening": lambda: nn.Linear(12, 2)(ones(1, 3, 2, 2)),
    "cannot be multiplied": lambda: ones(2, 3) @ ones(2, 3),
    r"\(2, 3\) and \(2,\) do not broadcast": lambda: ones(2, 3) + ones(2),
    "cannot be arranged": lambda: ones(2, 3).reshape(4, -1),
    "no dimension 2": lambda: ones(2, 3).sum(2),
    "empty dimension": lambda: ones(0).max(),
    "may differ only": lambda: pycnn.cat([ones(2, 3), ones(2, 4)]),
    "index 2 is out of range": lambda: ones(2)[2],
    "label or index -3": lambda: ones(2)[[0, -3]],
    "step of a slice": lambda: ones(2)[::-1],
    "An index is made of": lambda: ones(2, 2)[0, 1.0],
    "does not fit a tensor": lambda: ones(2, 2)[ones(4) > 0],
    "cannot be indexed by float32": lambda: ones(2)[ones(1)],
    "does not broadcast to": lambda: ones(3).__setitem__([0], ones(2)),
    "would not be trained": lambda: setattr(nn.Linear(1, 1), "weight", ones(1, 1)),
    "label or index 3": lambda: F.one_hot(whole(3), 3),
    "does not have 3 elements": lambda: ones(2).topk(3),
    "elements are one in memory": lambda: ones(1).expand(3).add_(1),
    "Use reshape, not view": lambda: ones(2, 3).t().view(-1).zero_(),
    "label or index 2": lambda: ones(3, 2)[[0], [2]],
    "300 does not fit": lambda: whole(1).byte().fill_(300),
    "no negative powers": lambda: whole(2) ** -1,
    "a dimension is an integer": lambda: ones(2, 2).sum(True),
    "need one length": lambda: data.TensorDataset(ones(2), ones(3)),
    "cannot be split": lambda: data.random_split(range(5), [2, 2]),
    "does not fit in place": lambda: ones(3).add_(ones(2, 3)),
    "cannot be stored in place": lambda: whole(1).mul_(0.5),
    "not a single value": lambda: bool(ones(2) > 0),
    "cannot hold complex": lambda: pycnn.tensor([1j]),
    "negative size": lambda: ones(-1),
    "tensor or a number, not ndarray": lambda: ones(2) + np.ones(2),
    "needs floating-point": lambda: whole(1, 2).softmax(0),
    "Only floating-point": lambda: whole(1).requires_grad_(),
    "needs a gradient argument": lambda: (weight() * 2).backward(),
    "does not depend on any": lambda: ones(1).backward(),
    "A leaf that requires": lambda: weight().add_(1),
    "gradient must have its tensor's": lambda: setattr(weight(), "grad", ones(3)),
    "labels must be integers": lambda: F.cross_entropy(ones(2, 3), ones(2)),
    r"labels of shape \(2,\)": lambda: F.cross_entropy(ones(2, 3), whole(0, 1, 2)),
    "label or index 7": lambda: F.nll_loss(ones(2, 3), whole(0, 7)),
    "label or index 9": lambda: F.max_unpool2d(ones(1, 1, 1), whole([[9]]), 2),
    "reduction is": lambda: F.mse_loss(ones(1), ones(1), reduction="average"),
    "probability must be": lambda: F.dropout(ones(1), 1.5),
    "number of channels": lambda: nn.BatchNorm2d(3)(ones(2, 4, 2, 2)),
    "must have 4 dimensions": lambda: nn.BatchNorm2d(3)(ones(2, 3)),
    "Expected a Module": lambda: nn.Sequential([nn.ReLU()]),
    "precision is one of": lambda: pycnn.precision("fp16"),
    "no parameters": lambda: optim.SGD([]),
    "more than once": lambda: optim.SGD([weight()] * 2),
    "must be leaf": lambda: optim.SGD([weight() * 2]),
    "may be negative": lambda: optim.Adam([weight()], lr=-1),
    "betas must be below 1": lambda: optim.Adam([weight()], betas=(0.9, 1)),
    "nesterov needs": lambda: optim.SGD([weight()], nesterov=True),
    "amsgrad is not supported": lambda: optim.Adam([{"params": weight(), "amsgrad": True}]),
    "argument 'amsgrad'": lambda: optim.Adam([weight()], amsgrad=True),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake_is_named(message):
    if "sim" in message.split(":")[0].split():
        pytest.importorskip("cuda.bindings", reason="the simulator needs NVRTC")
    with pytest.raises(
        (ValueError, TypeError, IndexError, ArithmeticError, RuntimeError), match=message
    ):
        MISTAKES[message]()
