"""Values at which kernels, gradients and optimisers commonly go wrong, on every device."""

import numpy as np
import pytest
from frontend_helpers import assert_close, leaf
from numpy import inf, nan

import pycnn
import pycnn.nn.functional as F
from pycnn import nn, optim
from pycnn.backends import get_device


class Lanes:
    """Repeats a case over so many channels or rows, to fill SIMD bodies and their tails."""

    def __init__(self, device, count):
        self.device, self.count = device, count

    def rows(self, values):
        return leaf(np.tile(np.float32(values), (self.count, 1)), self.device)

    def labels(self, *labels):
        return pycnn.tensor(labels * self.count, device=self.device)

    def planes(self, values):
        return np.tile(np.atleast_2d(np.float32(values)), (1, self.count, 1, 1))

    def image(self, values):
        return leaf(self.planes(values), self.device)

    def filters(self, values):
        """Each filter applies the values to its own channel, and zeros to the others."""
        weights = np.eye(self.count)[:, :, None, None] * np.atleast_2d(values)
        return leaf(weights, self.device)

    def check(self, got, values, tolerance=1e-5):
        expected = self.planes(values) if got.ndim == 4 else np.tile(values, (self.count, 1))
        assert_close(got, expected, tolerance)


# Each width costs the simulator a compilation, so it takes only one.
NATIVE = ["cpu", "cuda"] if pycnn.cuda.is_available() else ["cpu"]
WIDTHS = [f"{name}-{width}" for name in NATIVE for width in (1, 7, 17, 37)] + ["sim-17"]


@pytest.fixture(params=WIDTHS)
def lanes(request):
    name, width = request.param.split("-")
    return Lanes(get_device(name), int(width))


@pytest.fixture(autouse=True)
def outputs_start_as_nan(monkeypatch):
    """The simulator catches an unwritten element by itself."""
    monkeypatch.setattr(get_device("cpu"), "allocate", _poisoned(get_device("cpu").allocate))


def _poisoned(allocate):
    def poisoned(nbytes):
        memory = allocate(nbytes)
        memory[:] = 255
        return memory

    return poisoned


def test_relu_keeps_nan(lanes):
    x = lanes.rows([nan, -inf, 0, 2])
    y = x.relu()
    y.sum().backward()
    lanes.check(y, [nan, 0, 0, 2])
    lanes.check(x.grad, [1, 0, 0, 1])


def test_relu_blocks_an_infinite_gradient(lanes):
    x = lanes.rows([-1, 1])
    x.relu().backward(lanes.rows([inf, 1]))
    lanes.check(x.grad, [0, 1])


SQUARE = np.arange(289).reshape(17, 17)
MAX_POOLS = {  # image, arguments, maxima, indices, dx
    "nan": ([[1, nan, nan, 1], [3, 2, nan, 2]], (2,), [nan, nan], [1, 6], None),
    "all_minus_inf": ([[-inf] * 4] * 4, (3, 2, 1), [[-inf] * 2] * 2, [[0, 1], [4, 5]], None),
    "ties": ([[5, 5], [5, 5]], (2,), [5], [0], [[1, 0], [0, 0]]),
    "overlap": ([[-4, -3], [-2, -1]], (3, 1, 1), [[-1] * 2] * 2, [[3] * 2] * 2, [[0, 0], [0, 4]]),
    "wide_window": (SQUARE, (17,), [288], [288], SQUARE == 288),
    "ceil_mode": ([1, 2, 3, 4, 5], ((1, 2), (1, 2), (0, 1), 1, True), [1, 3, 5], [0, 2, 4], None),
}


@pytest.mark.parametrize("case", MAX_POOLS)
def test_max_pool(lanes, case):
    image, arguments, maxima, indices, dx = MAX_POOLS[case]
    x = leaf(np.concatenate([lanes.planes(image)] * 2), lanes.device)
    y, found = F.max_pool2d(x, *arguments, return_indices=True)
    y.sum().backward()
    for got, expected in ((y, maxima), (found, indices), (x.grad, dx)):
        if expected is not None:
            assert_close(got, np.concatenate([lanes.planes(expected)] * 2), 0)


def test_window_with_no_pixel_is_an_error():
    with pytest.raises(ValueError, match="no pixel"):
        F.max_pool2d(pycnn.full((1, 1, 1, 1), 7.0), 2, dilation=2, padding=1)


def test_uneven_adaptive_average(lanes):
    lanes.check(F.adaptive_avg_pool2d(lanes.image([1, 2, 3, 4, 5]), (1, 3)), [1.5, 3, 4.5])


CONVOLUTIONS = {  # row, weights, options, result, dx
    "same_even": ([1, 2, 3, 4], [1, 10], {"padding": "same"}, [21, 32, 43, 4], [1, 11, 11, 11]),
    "same_strided": ([1, 2, 3, 4], [1] * 3, {"padding": "same", "stride": 2}, [6, 7], [1, 1, 2, 1]),
    "padded": ([1, 2, 3, 4], [1] * 3, {"padding": (0, 1), "stride": 2}, [3, 9], [1, 2, 1, 1]),
    "gaps": (range(1, 8), [1, 10], {"stride": 3}, [21, 54], [1, 10, 0, 1, 10, 0, 0]),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution(lanes, case):
    row, weights, options, result, dx = CONVOLUTIONS[case]
    x = lanes.image(row)
    y = F.conv2d(x, lanes.filters(weights).detach(), **options)
    y.sum().backward()
    lanes.check(y, result)
    lanes.check(x.grad, dx)


def test_group_order(lanes):
    x = lanes.rows([1, 10]).reshape(1, -1, 1, 1)
    y = F.conv2d(x, lanes.rows([1, 2, 3, 4]).reshape(-1, 1, 1, 1), groups=2 * lanes.count)
    lanes.check(y.reshape(-1, 4), [1, 2, 30, 40])


def test_nan_neither_spreads_nor_vanishes(lanes):
    image, expected = np.zeros((6, 6)), np.zeros((6, 6))
    image[0, 0], expected[:2, :2] = nan, nan
    x, w = lanes.image(image), lanes.filters(np.zeros((3, 3)))
    lanes.check(F.conv2d(x, w, padding=1, algorithm="direct"), expected)
    assert np.isnan(F.conv2d(x, w, padding=1).numpy()[..., :2, :2]).all()


def test_kernel_above_image_is_an_error():
    with pytest.raises(ValueError, match="spans 3x3, more than the 2x2 image"):
        F.conv2d(pycnn.ones(1, 1, 2, 2), pycnn.ones(1, 1, 3, 3), stride=2)


def test_empty_batch(device):
    layer = nn.Conv2d(3, 4, 3, device=device)
    y = layer(pycnn.zeros(0, 3, 8, 8, device=device, requires_grad=True))
    y.sum().backward()
    assert y.numpy().shape == (0, 4, 6, 6)
    assert_close(layer.weight.grad, np.zeros((4, 3, 3, 3)))
    assert_close(layer.bias.grad, np.zeros(4))


ODD_ARRAYS = {
    "reversed": np.float32([1, 2, 3, 4])[::-1],
    "sliced": np.float32([4, 0, 3, 0, 2, 0, 1])[::2],
    "big_endian": np.array([4, 3, 2, 1], ">f4"),
}


@pytest.mark.parametrize("case", ODD_ARRAYS)
def test_array_layouts(device, case):
    x = pycnn.tensor(ODD_ARRAYS[case][None, None, None], device=device)
    assert_close(F.conv2d(x, leaf([[[[1, 10]]]], device)), [[[[34, 23, 12]]]])


def test_more_images_than_a_grid_has_rows(device):
    images = np.ones((70_000, 1, 2, 2), np.float32)
    images[-1] = 3
    x = pycnn.tensor(images, device=device)
    assert_close(F.max_pool2d(x, 2), images[:, :, :1, :1])
    assert_close(F.conv2d(x, pycnn.ones(1, 1, 2, 2, device=device)), 4 * images[:, :, :1, :1])


def test_long_sum_does_not_stall(device):
    if device.type == "sim":  # where 2^25 elements take too long: ones that a running sum drops
        values = np.ones(2**16 + 1, np.float32)
        values[0] = 2**24
        assert pycnn.tensor(values, device=device).sum().item() == pytest.approx(
            2**24 + 2**16, 1e-5
        )
    else:
        assert pycnn.ones(2**25, device=device).sum().item() == 2**25


SOFTMAXES = {
    "large": ([1000, 1001], [0.26894142, 0.73105858]),
    "small": ([-1001, -1000], [0.26894142, 0.73105858]),
    "masked": ([-inf] * 64 + [0], [0] * 64 + [1]),
    "all_masked": ([-inf, -inf], [nan, nan]),
    "infinite": ([inf, 0], [nan, nan]),
}


@pytest.mark.parametrize("case", SOFTMAXES)
def test_softmax(lanes, case):
    row, expected = SOFTMAXES[case]
    lanes.check(lanes.rows(row).softmax(1), expected)
    lanes.check(lanes.rows(row).T.softmax(0).T, expected)


@pytest.mark.parametrize(
    ("logits", "label", "loss", "dx"),
    [([0, 200], 0, 200, [-1, 1]), ([-inf, 0, 0], 1, np.log(2), [0, -0.5, 0.5])],
)
def test_cross_entropy_of_extreme_logits(lanes, logits, label, loss, dx):
    x = lanes.rows(logits)
    y = F.cross_entropy(x, lanes.labels(label), reduction="sum")
    y.backward()
    assert_close(y, loss * lanes.count)
    lanes.check(x.grad, dx)


@pytest.mark.parametrize("label", [3, -1])
def test_label_out_of_range(lanes, label):
    labels = pycnn.tensor([0] * (lanes.count - 1) + [label], device=lanes.device)
    with pytest.raises(IndexError, match=f"{label} is out of range"):
        F.cross_entropy(lanes.rows([0, 0, 0]), labels).item()
    assert F.cross_entropy(lanes.rows([0, 0, 0]), lanes.labels(0)).item() > 0


def test_ignored_and_weighted_labels(lanes):
    def loss_and_gradient(labels, weight=None):
        x = lanes.rows([0, 0, 0, 0])
        loss = F.cross_entropy(x.reshape(-1, 2), lanes.labels(*labels), weight)
        (loss * lanes.count).backward()
        return loss, x.grad

    loss, dx = loss_and_gradient([0, -100])
    assert_close(loss, np.log(2))
    lanes.check(dx, [-0.5, 0.5, 0, 0])
    loss, dx = loss_and_gradient([-100, -100])
    assert_close(loss, nan)
    lanes.check(dx, [0, 0, 0, 0])
    loss, _ = loss_and_gradient([0, 1], pycnn.tensor([1.0, 3.0], device=lanes.device))
    assert_close(loss, np.log(2))


def test_binary_loss_does_not_overflow(lanes):
    x = lanes.rows([100, -100])
    y = F.binary_cross_entropy_with_logits(x, lanes.rows([0, 1]).detach(), reduction="none")
    y.sum().backward()
    lanes.check(y, [100, 100])
    lanes.check(x.grad, [1, -1])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("weighted", [False, True])
def test_binary_loss_refuses_what_is_no_probability(device, reduction, weighted):
    def loss(p, target):
        p, target = (pycnn.tensor([0.5, each], device=device) for each in (p, target))
        weight = pycnn.ones_like(p) if weighted else None
        return F.binary_cross_entropy(p, target, weight, reduction=reduction).mean().item()

    for pair in [(1.0000001, 1), (-1e-30, 0), (nan, 1), (inf, 1), (0.5, 2), (0.5, -1), (0.5, nan)]:
        with pytest.raises(RuntimeError, match="not from 0 to 1"):
            loss(*pair)
    for pair, expected in {(0, 0): 0, (1, 1): 0, (-0.0, 1): 100, (1, 0): 100}.items():
        assert loss(*pair) == pytest.approx((np.log(2) + expected) / 2)
    nothing = pycnn.zeros(0, device=device)
    assert F.binary_cross_entropy(nothing, nothing).isnan()


def test_a_bad_probability_leaves_a_compiled_step_undone(device):
    p, ones = pycnn.full((3,), 0.5, device=device), pycnn.ones(3, device=device)
    optimiser = pycnn.optim.SGD([p.requires_grad_()], lr=0.01)

    @pycnn.compile
    def step(scale):
        optimiser.zero_grad()
        loss = F.binary_cross_entropy(p * scale, ones)
        loss.backward()
        optimiser.step()
        return loss

    for _ in range(4):
        before = p.tolist()
        with pytest.raises(RuntimeError, match="not from 0 to 1"):
            step(ones * 3).item()
        assert p.tolist() == before
        assert step(ones).item() == pytest.approx(-np.log(before[0]))
        step(ones)


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.binary_cross_entropy_with_logits])
def test_losses_never_broadcast(loss):
    with pytest.raises(ValueError, match=r"\(2, 1\) but the target is \(2,\)"):
        loss(pycnn.tensor([[1.0], [2.0]]), pycnn.tensor([1.0, 2.0]))


def test_batch_norm_variance_does_not_cancel(lanes):
    layer = nn.BatchNorm2d(lanes.count, device=lanes.device)
    lanes.check(layer(lanes.image([9999, 10001])), [-1, 1], 1e-3)


def test_batch_norm_of_a_constant_channel(lanes):
    x = pycnn.full((4, lanes.count, 10, 10), 12345.678, device=lanes.device)
    assert not nn.BatchNorm2d(lanes.count, device=lanes.device)(x).numpy().any()


def test_running_statistics(lanes):
    layer = nn.BatchNorm2d(lanes.count, device=lanes.device)
    lanes.check(layer(lanes.image([1, 3])), [-1, 1])
    assert_close(layer.running_mean, [0.2] * lanes.count)
    assert_close(layer.running_var, [1.1] * lanes.count)


def test_one_value_per_channel_is_an_error():
    with pytest.raises(ValueError, match="more than one value per channel"):
        nn.BatchNorm2d(1)(pycnn.ones(1, 1, 1, 1))


def test_frozen_batch_norm(lanes):
    layer = nn.BatchNorm2d(lanes.count, device=lanes.device).eval()
    layer.running_var.fill_(4)
    x = lanes.image([1, 3])
    y = layer(x)
    assert_close(layer.running_var, [4] * lanes.count, 0)
    layer.train()(x)
    y.sum().backward()
    lanes.check(x.grad, [0.5, 0.5])


def test_local_response_with_an_even_window(lanes):
    y = F.local_response_norm(lanes.rows([1, 2, 3]).reshape(-1, 3, 1, 1), 2, 2, 1, 1)
    lanes.check(y.reshape(-1, 3), [1 / 2, 1 / 3, 3 / 14])


@pytest.mark.parametrize(("p", "training", "kept"), [(1, True, 0), (0, True, 1), (0.5, False, 1)])
def test_dropout_limits(lanes, p, training, kept):
    x = lanes.rows([1, 2])
    y = F.dropout(x, p, training)
    y.sum().backward()
    lanes.check(y, [kept, 2 * kept])
    lanes.check(x.grad, [kept, kept])


def test_momentum_with_a_new_rate(lanes):
    w = lanes.rows([0])
    optimiser = optim.SGD([w], lr=1, momentum=0.9)
    for rate, expected in ((0.1, -0.1), (0.01, -0.119)):
        w.grad, optimiser.param_groups[0]["lr"] = pycnn.ones_like(w), rate
        optimiser.step()
        lanes.check(w, [expected])


STEPS = {  # optimiser, decay, dtype, start, gradient, end
    "epsilon": (optim.Adam, 0, np.float32, 0, 1e-8, -0.05),
    "zero_in_float16": (optim.Adam, 0, np.float16, 0, 0, 0),
    "coupled_decay": (optim.Adam, 0.1, np.float32, 1, 0, 0.9),
    "decoupled_decay": (optim.AdamW, 0.1, np.float32, 1, 0, 0.99),
    "no_gradient": (optim.AdamW, 0.1, np.float32, 1, None, 1),
}


@pytest.mark.parametrize("case", STEPS)
def test_adam_step(lanes, case):
    kind, decay, dtype, start, gradient, end = STEPS[case]
    w = leaf([[start]] * lanes.count, lanes.device, dtype)
    w.grad = None if gradient is None else pycnn.full_like(w, gradient)
    kind([w], lr=0.1, weight_decay=decay).step()
    lanes.check(w, [end])


def test_shared_weight(device):
    layer = nn.Linear(1, 1, bias=False, device=device)
    nn.init.constant_(layer.weight, 2)
    model = nn.Sequential(layer, layer)
    assert len(list(model.parameters())) == 1
    model(pycnn.ones(1, 1, device=device)).backward()
    optim.SGD(model.parameters(), lr=0.1).step()
    assert layer.weight.grad.item() == 4
    assert layer.weight.item() == pytest.approx(1.6)


def test_branching_graph(device):
    x = leaf(1, device)
    h = 3 * x
    (h * h + h).backward()
    assert x.grad.item() == 21


def test_deep_graph():
    x = y = leaf(1, "cpu")
    for _ in range(100_000):
        y = y + 1
    y.backward(retain_graph=True)
    del y  # freeing the graph must not recurse either
    assert x.grad.item() == 1


@pytest.mark.parametrize("tracked", [True, False])
def test_stale_graph(device, tracked):
    h = leaf(1, device) * 3
    y = h * h
    (h if tracked else h.detach()).add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward()


def test_second_backward(device):
    y = leaf(1, device) * 3
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()


def test_input_array_reused():
    array, w = np.ones(1, np.float32), leaf([2], "cpu")
    copied, shared = pycnn.tensor(array), pycnn.from_numpy(array)
    y = copied * w + shared * w
    array[0] = copied.numpy()[0] = 5
    y.backward()
    assert (copied.item(), shared.item(), w.grad.item()) == (5, 5, 2)
