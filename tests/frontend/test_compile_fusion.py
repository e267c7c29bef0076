"""What the rules fuse, that the results stay those of eager code, and what a replay costs."""

import random
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from frontend_helpers import assert_close, leaf, small_net

import pycnn
import pycnn.nn.functional as F
from pycnn import models, nn, optim
from pycnn.compile.report import title
from pycnn.problems import Map


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels)
        )

    def forward(self, x):
        y = self.body(x)
        y += x
        return F.relu(y, inplace=True).clone()  # as the next layer may work in place


class Branches(nn.Module):
    """Uses its input twice, which forbids the fusions that would hide it."""

    def forward(self, x):
        return F.max_pool2d(x, 2) + F.avg_pool2d(x, 2)


class Snake(nn.Module):
    """A user's own activation."""

    def forward(self, x):
        return x + (x * 1.5).sin() ** 2 / 1.5


class Gate(nn.Module):
    def forward(self, x):
        return x * x.mean(1, keepdim=True).sigmoid()


def random_net(seed):
    choice = random.Random(seed).choice

    def activation():
        rising = [nn.ReLU(), nn.ReLU(True), nn.ReLU6(), nn.Tanh(), nn.Sigmoid(), nn.LeakyReLU(0.1)]
        others = [nn.GELU(), nn.SiLU(True), nn.ELU(), nn.Hardswish(), nn.Mish(), Snake(), Gate()]
        return choice(rising + others)

    layers, widths = [], [choice([1, 3]), choice([4, 7]), choice([4, 17])]
    for c, k in pairwise(widths):
        pool = choice([nn.MaxPool2d(2)] * 3 + [nn.MaxPool2d(3, 2, 1), Branches(), nn.Identity()])
        extras = [nn.BatchNorm2d(k), nn.Dropout(0.3), Residual(k), nn.LocalResponseNorm(3)]
        tail = [activation(), pool]
        tail.insert(choice(range(3)), choice([*extras, extras[0], nn.Identity(), nn.Identity()]))
        conv = nn.Conv2d(c, k, choice([1, 3, 4]), choice([1, 1, 2]), "same", bias=choice([0, 1]))
        layers += [conv, *(tail if choice([0, 1]) else reversed(tail))]
    shape = (5, widths[0], choice([16, 17]), 19)
    body = nn.Sequential(*layers, nn.Flatten(), choice([nn.Dropout(0.2), nn.Identity()]))
    features = body.eval()(pycnn.zeros(shape)).shape[1]
    head = [nn.Linear(features, 9), choice([nn.BatchNorm1d(9), nn.Identity()]), activation()]
    return nn.Sequential(body, *head, nn.Dropout(choice([0, 0.5])), nn.Linear(9, 3)).train(), shape


def training_step(model, optimiser, precision="float32"):
    def step(x, y):
        optimiser.zero_grad()
        with pycnn.precision(precision):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimiser.step()
        return loss

    return step


def trace(seed, device, wrap):
    """Everything that two training steps and an evaluation give."""
    pycnn.manual_seed(seed)
    model, shape = random_net(seed)
    model.to(device)
    step = wrap(training_step(model, optim.SGD(model.parameters(), lr=0.05, momentum=0.5)))
    x, y = pycnn.randn(shape, device=device), pycnn.randint(3, shape[:1], device=device)
    losses = pycnn.stack([step(x, y), step(x * 2, y)])
    gradients = pycnn.cat([p.grad.flatten() for p in model.parameters()])
    state = np.concatenate([value.numpy().ravel() for value in model.state_dict().values()])
    with pycnn.no_grad():
        return losses, gradients, state, wrap(model.eval())(x)


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        *(("cpu", seed) for seed in range(60)),
        ("sim", 0),
        *(pytest.param("sim", seed, marks=pytest.mark.exhaustive) for seed in range(1, 12)),
    ],
)
def test_random_net_matches_eager(name, seed):
    replayed, eager = trace(seed, name, pycnn.compile), trace(seed, name, lambda f: f)
    for got, expected in zip(replayed, eager, strict=True):
        assert_close(got, expected, 1e-4)


def titles(compiled):
    return [title(row.problem) for row in compiled.plan().rows]


def stepped(model, shape, device="cpu", precision="float32"):
    model.to(device)
    step = pycnn.compile(training_step(model, optim.Adam(model.parameters()), precision))
    batch = pycnn.rand(shape, device=device), pycnn.randint(2, shape[:1], device=device)
    step(*batch)
    return step, batch


@pytest.mark.parametrize("divisor", [None, 3])
def test_squeeze_and_excitation_never_stores_its_pools_gradient(divisor):
    def gradient(x, dy):
        gate = F.avg_pool2d(x, (5, 6), divisor_override=divisor).sigmoid()
        return pycnn.autograd.grad(x * gate, x, dy)[0]

    x, dy = pycnn.randn(3, 7, 5, 6, device="cpu"), pycnn.randn(3, 7, 5, 6, device="cpu")
    compiled = pycnn.compile(gradient)
    assert_close(compiled(x.requires_grad_(), dy), gradient(x, dy), 1e-6)
    assert "AvgPoolGrad" not in titles(compiled)


def test_plan_of_a_classic_net():
    step, _ = stepped(models.create("deep-mnist", image_size=8), (2, 1, 8, 8))
    assert titles(step) == [
        "Conv bias+pool+relu",
        "Conv bias+pool+relu",
        "Map copy",
        "Draw",
        "Conv bias+relu+dropout",
        "Conv bias",
        "CrossEntropy",
        "ConvWgrad bias",
        "ConvDgrad relu_grad+mul",
        "ConvWgrad bias",
        "ConvDgrad relu_grad",
        "Map copy",
        "ConvWgrad pooled+bias",
        "ConvDgrad pooled+relu_grad",
        "ConvWgrad pooled+bias",
        "Update adam",
    ]


def test_plan_with_batch_norm():
    unit = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*unit, Residual(4), nn.Flatten())
    step, (x, _) = stepped(model, (2, 3, 6, 6))
    fused = {"Conv statistics", "BatchNorm pool+relu+counted", "BatchNorm add+relu+counted"}
    assert fused | {"BatchNormGrad pooled"} <= set(titles(step))
    infer = pycnn.compile(pycnn.no_grad()(model.eval()))
    infer(x)
    assert titles(infer) == [
        "Conv bias+pool+relu",
        "Conv bias+add+relu",
    ]


@pytest.mark.parametrize("activation", [nn.GELU, nn.SiLU, nn.ELU, nn.Hardswish, nn.Mish, Snake])
@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm2d])
@pytest.mark.parametrize("pool", [nn.Identity, nn.MaxPool2d])
def test_any_activation_trains_in_as_few_problems_as_relu(activation, norm, pool):
    def kinds(activation):
        unit = nn.Conv2d(3, 4, 3), norm(4), activation(), pool(2)
        model = nn.Sequential(*unit, nn.Conv2d(4, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        return [type(row.problem) for row in stepped(model, (2, 3, 6, 6))[0].plan().rows]

    assert kinds(activation) == kinds(nn.ReLU) and Map not in kinds(activation)


def test_a_residual_block_has_no_elementwise_pass():
    stem = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    step, _ = stepped(nn.Sequential(*stem, Residual(4), Residual(4), *head), (2, 3, 8, 8))
    found = titles(step)
    assert {"BatchNorm pool+relu+counted", "ConvDgrad add+relu_grad+sums"} <= set(found)
    assert not any(each.startswith("Map") for each in found)


def test_gradients_that_cannot_read_a_pooled_one_share_its_unpooling():
    depthwise = nn.Conv2d(4, 4, 3, groups=4)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), depthwise, nn.MaxPool2d(2), nn.Flatten())
    rows = stepped(model, (2, 3, 6, 6))[0].plan().rows
    kernels = [launch.kernel for row in rows for launch in row.plan.launches]
    assert sum(name.startswith(("unpool", "max_pool_grad")) for name in kernels) == 1


def test_dead_work_is_dropped():
    compiled = pycnn.compile(lambda x: (x.exp().sum(), x + 1)[1])
    compiled(pycnn.ones(3))
    assert titles(compiled) == ["Map add"]


def sees_indices(x, w):
    return F.max_pool2d(F.conv2d(x, w).relu(), 2, return_indices=True)


def sees_everything(x, w):
    z = F.conv2d(x, w)
    r = z.relu()
    y = F.max_pool2d(r, 2)
    return z, r, y, *pycnn.autograd.grad(y.sum(), [z, r, w])


def sees_a_gradient(x, w):
    r = F.conv2d(x, w).relu()
    return pycnn.autograd.grad(F.max_pool2d(r, 2).sum(), [r, w])


def changes_weights_midway(x, w):
    z = F.conv2d(x, w)
    w.data.mul_(-2)
    return (z.relu(),)


def changes_a_copied_tensor(x, w):
    before = w.clone()
    w.data.add_(1)
    return (before * 2,)


def changes_part_of_a_result(x, w):
    with pycnn.no_grad():
        z = F.conv2d(x, w)
        z[:, 0] = -1
        y = F.max_pool2d(z.relu(), 2)
        y[0] += 1
    return (y,)


def moves_beta_before_the_gradient(x, w):
    beta = pycnn.zeros(4)
    y = F.gelu(F.batch_norm(F.conv2d(x, w), None, None, None, beta, True))
    beta += 1
    return pycnn.autograd.grad((y * y).sum(), [w])


def adds_to_a_pooled_gradient(x, w):
    z = F.conv2d(x, w)
    y = F.max_pool2d(z.sin(), 2)
    return pycnn.autograd.grad(y.sum() + z.cos().sum(), [w])


def squares_an_unpooled_gradient(x, w):
    z = F.conv2d(x, w).relu()
    z.register_hook(lambda dz: dz * dz)
    return pycnn.autograd.grad(F.max_pool2d(z, 3, 1).sum(), [w])


_STATISTICS = pycnn.full((4,), 0.5), pycnn.full((4,), 2.0), pycnn.full((4,), 3.0), pycnn.ones(4)
_FIXED_WEIGHTS = pycnn.linspace(-1, 1, 108).reshape(4, 3, 3, 3).clone()


def skips_a_folded_norm(x, w):
    z = F.conv2d(x, _FIXED_WEIGHTS)
    return (F.batch_norm(z, *_STATISTICS) + z,)


def pools_another_shape(x, w):
    return (F.max_pool2d(F.conv2d(x, w).reshape(2, 4, 2, 8), 2),)


def reads_in_another_order(x, w):
    square = x[0, 0] * 2
    return square.T + 1, (x.exp() * x[:, :1].exp()).sum()


@pytest.mark.parametrize(
    "function",
    [
        sees_indices,
        sees_everything,
        sees_a_gradient,
        changes_weights_midway,
        changes_a_copied_tensor,
        changes_part_of_a_result,
        moves_beta_before_the_gradient,
        adds_to_a_pooled_gradient,
        squares_an_unpooled_gradient,
        skips_a_folded_norm,
        pools_another_shape,
        reads_in_another_order,
    ],
)
def test_no_rule_changes_what_can_be_seen(function, rng):
    x, weights = pycnn.randn(2, 3, 6, 6), rng.standard_normal((4, 3, 3, 3))
    compiled, ours, theirs = pycnn.compile(function), leaf(weights, "cpu"), leaf(weights, "cpu")
    for _ in range(2):
        for got, expected in zip(compiled(x, ours), function(x, theirs), strict=True):
            assert_close(got, expected)


def test_temporaries_share_memory_and_recording_allocates_none():
    def chain(x):
        for _ in range(20):
            x = x.softmax(0).exp()
        return x.sum()

    x, compiled = pycnn.ones(2**18), pycnn.compile(chain)
    pycnn.compile(chain)(x[:8])  # so that imports are not counted
    tracemalloc.start()
    compiled(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert compiled.plan().arena_bytes <= 3.01 * 2**20
    assert peak < 4 * 2**20


def test_memory_is_flat_over_many_steps():
    step, batch = stepped(models.create("lenet5"), (2, 1, 28, 28))
    tracemalloc.start()
    sizes = []
    for _ in range(2):
        for _ in range(300):
            step(*batch)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 1000


def test_deep_mnist_is_at_most_twenty_launches(monkeypatch):
    """Counted from the plans; the next test shows that a replay launches just those."""
    device = pycnn.device("sim")
    monkeypatch.setattr(device, "branched_sequence", lambda *calls: lambda *moved: None)
    monkeypatch.setattr(device, "run", lambda problem, *buffers: None)
    step, _ = stepped(models.create("deep-mnist"), (50, 1, 28, 28), device, "bfloat16")
    assert "Update adam+copied" in titles(step)
    assert step.plan().launches <= 20


@pytest.mark.parametrize(
    "name", ["small", pytest.param("deep-mnist", marks=pytest.mark.exhaustive)]
)
def test_a_replay_only_launches_its_plan(name):
    device, small = pycnn.device("sim"), name == "small"
    model = small_net(nn).append(nn.Dropout(0.25)) if small else models.create(name)
    step, batch = stepped(model, (6, 3, 8, 8) if small else (50, 1, 28, 28), device, "bfloat16")
    with device.counting() as counts:
        step(*batch)
    assert counts.launches == step.plan().launches
    assert (counts.allocations, counts.host_copies, counts.synchronisations) == (1, 0, 0)
