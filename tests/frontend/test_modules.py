import copy
import subprocess
import sys

import numpy as np
import pytest
from frontend_helpers import assert_close, assert_same_state, small_net
from peers import optional

import pycnn
import pycnn.nn.functional as F
from pycnn import nn

torch = optional("torch")

LAYERS = {  # the arguments of each, given by position so that their order is tested too
    "Conv2d": (4, 6, (3, 2), 2, 1, 1, 2),
    "ConvTranspose2d": (4, 6, 3, 2, 1, 1, 2, False, 2),
    "Linear": (5, 3),
    "BatchNorm2d": (4, 1e-3, 0.3),
    "BatchNorm2d average": (4, 1e-5, None),
    "BatchNorm2d bare": (4, 1e-5, 0.1, False, False),
    "LocalResponseNorm": (3, 0.5, 0.6, 2.0),
    "MaxPool2d": (3, 2, 1, 1, False, True),
    "AvgPool2d": (3, 2, 1, True, False),
    "AdaptiveAvgPool2d": (1,),
    "AdaptiveMaxPool2d": ((2, 3),),
    "Flatten": (1, 2),
    "LeakyReLU": (0.3,),
    "Unflatten": (1, (2, -1)),
    "ZeroPad2d": (1,),
    "ELU": (0.5,),
    "GELU": ("tanh",),
    "Softmax": (2,),
    "LogSoftmax": (1,),
    **dict.fromkeys(["ReLU", "ReLU6", "SiLU", "Tanh", "Sigmoid", "Identity"], ()),
}


def twins(build):
    ours, theirs = build(nn), build(torch.nn)
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    return ours, theirs


@pytest.mark.parametrize("case", LAYERS)
def test_layer_matches_torch(case, rng):
    ours, theirs = twins(lambda m: getattr(m, case.split()[0])(*LAYERS[case]))
    for training in (True, True, False):
        x = rng.standard_normal((3, 4, 6, 5), np.float32)
        assert_close(ours.train(training)(pycnn.tensor(x)), theirs.train(training)(torch.tensor(x)))
    assert_same_state(ours, theirs)


@pytest.mark.parametrize(
    "name", ["CrossEntropyLoss", "NLLLoss", "MSELoss", "L1Loss", "BCEWithLogitsLoss"]
)
def test_loss_module_matches_torch(name, rng):
    x, weight = rng.standard_normal((4, 3), np.float32), np.float32([1, 2, 3])
    target = np.array([0, 2, 1, 2]) if name in ("CrossEntropyLoss", "NLLLoss") else np.abs(x) / 4
    weights = [] if name in ("MSELoss", "L1Loss") else [weight]
    ours, theirs = (
        getattr(m.nn, name)(*map(m.tensor, weights), reduction="sum") for m in (pycnn, torch)
    )
    assert_close(ours(*map(pycnn.tensor, (x, target))), theirs(*map(torch.tensor, (x, target))))
    assert_same_state(ours, theirs)


def test_sum_pool():
    assert nn.SumPool2d(2)(pycnn.arange(8.0).reshape(1, 1, 2, 4)).tolist() == [[[[10, 18]]]]


def test_dropout_masks(device):
    def masks(where):
        pycnn.manual_seed(3)
        return [F.dropout(pycnn.ones(4000, device=where), 0.25).numpy() for _ in range(2)]

    first, second = masks(device)
    assert_close(np.unique(first), [0, 4 / 3])
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert (first == second).mean() == pytest.approx(0.625, abs=0.03)
    assert_close([first, second], masks("cpu"), 0)


def test_dropout2d_drops_whole_channels():
    y = nn.Dropout2d()(pycnn.ones(8, 16, 2, 3)).numpy()
    assert set(y.sum((2, 3)).flat) == {0, 12}


def test_generator_state_can_be_restored(device):
    def draws():
        weights, x = nn.init.normal_(pycnn.empty(5)), pycnn.randn(64, device=device)
        return weights.tolist(), F.dropout(x).tolist()

    draws()
    state = pycnn.get_rng_state(device)
    expected = draws()
    pycnn.manual_seed(99)
    pycnn.set_rng_state(state, device)
    assert draws() == expected != draws()


def test_random_tensors():
    assert sorted(pycnn.randperm(9).tolist()) == list(range(9))
    assert set(pycnn.randint(2, 5, (200,)).tolist()) == {2, 3, 4}
    assert set(pycnn.randint(2, (200,)).tolist()) == {0, 1}
    assert pycnn.rand(10_000).mean().item() == pytest.approx(0.5, abs=0.02)
    assert pycnn.randn_like(pycnn.ones(10_000)).std().item() == pytest.approx(1, abs=0.05)


INITIALISERS = {
    "uniform_": (-1, 3),
    "normal_": (1, 2),
    "trunc_normal_": (0.5, 1, 0, 3),
    "xavier_uniform_": (2,),
    "xavier_normal_": (),
    "kaiming_uniform_": (0.5,),
    "kaiming_normal_": (0, "fan_out", "relu"),
    "orthogonal_": (2,),
    "constant_": (3,),
}


@pytest.mark.parametrize("name", INITIALISERS)
def test_initialiser_has_torchs_distribution(name):
    torch.manual_seed(0), pycnn.manual_seed(0)
    ours, theirs = (
        getattr(m.nn.init, name)(m.empty(100, 40, 3, 3), *INITIALISERS[name]).numpy()
        for m in (pycnn, torch)
    )
    levels = [0.02, 0.2, 0.5, 0.8, 0.98]
    assert_close(np.quantile(ours, levels), np.quantile(theirs, levels), 0.04)


def test_structured_initialisers():
    w = nn.init.orthogonal_(pycnn.empty(3, 8))
    assert_close(w @ w.T, nn.init.eye_(pycnn.empty(3, 3)))
    assert_close(*(m.nn.init.dirac_(m.empty(6, 2, 3, 3), 2) for m in (pycnn, torch)))


def test_default_weights_have_torchs_range():
    largest = nn.Conv2d(8, 64, 3).weight.abs().max().item()
    assert largest == pytest.approx(torch.nn.Conv2d(8, 64, 3).weight.abs().max().item(), 0.01)


def nested(m):
    class Net(m.Module):
        def __init__(self):
            super().__init__()
            self.blocks = m.ModuleList([small_net(m), m.Linear(2, 2)])
            self.heads = m.ModuleDict({"a": m.Linear(2, 1), "shared": self.blocks[1]})
            make = torch.ones if m is torch.nn else pycnn.ones
            self.register_buffer("kept", make(2))
            self.register_buffer("passing", make(2), persistent=False)
            self.gain = m.Parameter(make(1))

    return Net()


@pytest.mark.parametrize("walk", ["parameters", "buffers", "modules", "children"])
def test_names_are_torchs(walk):
    ours, theirs = twins(nested)
    assert_same_state(ours, theirs)
    got, expected = ([name for name, _ in getattr(m, f"named_{walk}")()] for m in (ours, theirs))
    assert got == expected


def test_containers():
    model = small_net(nn)
    assert len(model[:-1]) == 7 and model[3:][0] is model[3]
    model[-1] = head = nn.Identity()
    assert list(model[5:].append(nn.Tanh()))[-2] is head
    assert model(pycnn.ones(2, 3, 8, 8)).shape == (2, 128)
    assert "  (1): ReLU(inplace=False)\n" in repr(model)


def test_a_state_that_does_not_fit_changes_nothing():
    model = small_net(nn)
    before, state = copy.deepcopy(model), small_net(nn).state_dict()
    state["extra"], state["7.bias"] = state.pop("0.bias"), pycnn.ones(5)
    with pytest.raises(RuntimeError, match=r"missing \['0.bias.*unexpected.*7.bias has shape"):
        model.load_state_dict(state)
    assert_same_state(model, before, 0)
    del state["7.bias"]
    assert model.load_state_dict(state, strict=False) == (["0.bias", "7.bias"], ["extra"])
    assert pycnn.equal(model[0].weight, state["0.weight"])
    assert not pycnn.allclose(model[0].weight, before[0].weight)


def test_moving_keeps_parameters_and_their_gradients(device):
    model = nn.BatchNorm1d(2)
    weight = model.weight
    weight.grad = pycnn.ones(2)
    model.to(device).double()
    assert model.weight is weight and weight.requires_grad
    assert {(t.device, t.dtype) for t in (weight, weight.grad, model.running_var)} == {
        (device, pycnn.float64)
    }
    assert model.num_batches_tracked.dtype == pycnn.int64


def test_forward_hook():
    layer = nn.Identity()
    handle = layer.register_forward_hook(lambda module, args, result: result + args[0])
    assert layer(pycnn.ones(1)).item() == 2
    handle.remove()
    assert layer(pycnn.ones(1)).item() == 1


@pytest.mark.parametrize(
    ("use", "also"),
    [
        ("import pycnn; pycnn.tensor, pycnn.nn, pycnn.optim", "numpy.random"),
        ("from pycnn.cli import app; app(['--help'], standalone_mode=False)", "numpy"),
    ],
    ids=["library", "help"],
)
def test_import_loads_nothing_heavy(use, also):
    heavy = (
        "torch",
        "numba",
        "safetensors",
        "matplotlib",
        "pycnn.backends.cuda",
        "pycnn.train",
        also,
    )
    script = f"{use}; import sys; assert not (found := set({heavy}) & set(sys.modules)), found"
    subprocess.run([sys.executable, "-c", script], check=True)
