"""Pictures of a net with its own `forward`, and Grad-CAM against PyTorch."""

import numpy as np
import pytest
from peers import optional

import pycnn
from pycnn import nn, show

torch = optional("torch")


def own_net(nn):
    """With functional and shared activations, work in place, and a head for one size of image."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(6 * 4 * 5, 3)
            self.second, self.first = nn.Conv2d(6, 6, 3, padding=1), nn.Conv2d(3, 6, 3)
            self.relu = nn.ReLU(inplace=True)

        def forward(self, x):
            x = nn.functional.max_pool2d(nn.functional.relu(self.first(x), inplace=True), 2)
            y = self.second(self.relu(x - 0.1))
            y += x
            return self.head(self.relu(y).reshape(len(x), 6 * 4 * 5))

    return Net()


@pytest.fixture
def net():
    pycnn.manual_seed(0)
    return own_net(nn)


@pytest.fixture
def x(rng):
    return pycnn.tensor(rng.standard_normal((2, 3, 10, 12), np.float32))


def twin_of(net):
    twin = own_net(torch.nn)
    twin.load_state_dict({k: torch.tensor(v.tolist()) for k, v in net.state_dict().items()})
    return twin


def headings(figure):
    return [text.get_text().split(": ")[0] for text in figure.texts]


@pytest.mark.parametrize(
    ("layer", "module", "call"),
    [(None, "relu", 1), ("first", "first", 0), ("second", "second", 0), ("relu", "relu", 0)],
)
def test_grad_cam_is_pytorchs(net, x, layer, module, call):
    twin, maps = twin_of(net), []
    twin.get_submodule(module).register_forward_hook(lambda _, __, y: maps.append(y) or y.clone())
    scores = twin(torch.tensor(x.tolist()))
    [gradient] = torch.autograd.grad(scores[0, 2] + scores[1, 0], maps[call])
    expected = (gradient.mean((2, 3), keepdim=True) * maps[call]).sum(1).relu().detach().numpy()
    with pycnn.no_grad():
        heat = show.GradCam(net, x, layer).heat([2, 0])
    assert expected.max() > 1e-3
    np.testing.assert_allclose(heat, expected, atol=1e-6)
    assert net.training
    assert all(each.grad is None and each.requires_grad for each in net.parameters())


def test_the_heat_lies_over_the_evidence():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    model[0].load_state_dict({"weight": np.reshape([1.0, -1], (2, 1, 1, 1)), "bias": np.zeros(2)})
    image = np.zeros((1, 1, 6, 9), np.float32)
    image[0, 0, 1, 7], image[0, 0, 4, 2] = 1, -30
    figure = show.gradcam(model, pycnn.tensor(image), classes=["bright", "dark"])
    overlays = [np.asarray(axes.images[0].get_array()) for axes in figure.axes[1:]]
    reddest = [np.argwhere(each[..., 0] > each[..., 2]).tolist() for each in overlays]
    assert reddest == [[[4, 2]], [[1, 7]]]
    assert [axes.texts[0].get_text() for axes in figure.axes[1:]] == [
        "dark: 63.1%",
        "bright: 36.9%",
    ]


def test_stages_are_found_in_the_order_that_they_run(net, x):
    assert headings(show.features(net, x[:1])) == ["input", "first (Conv2d)", "relu:2 (ReLU)"]


def test_a_layer_is_drawn_as_it_was_before_work_in_place(net, x):
    maps = net.first(x[:1]).detach().numpy()[0]
    liveliest = maps[maps.std((1, 2)).argmax()]
    drawn = show.features(net, x[:1], "first").axes[1].images[0].get_array()
    np.testing.assert_allclose(drawn, (liveliest - liveliest.min()) / np.ptp(liveliest), atol=1e-6)


def test_a_dream_may_be_larger_than_the_head_allows(net, rng):
    start = rng.uniform(0.4, 0.6, (3, 40, 50))
    assert np.abs(show.dream(net, start, [0.5] * 3, [0.25] * 3, steps=1) - start).mean() > 0.01


def test_what_cannot_be_drawn_is_explained(net, x):
    with pytest.raises(ValueError, match="No layer of the model gives feature maps"):
        show.features(nn.Sequential(nn.Flatten(), nn.Linear(360, 2)), x[:1])
    with pytest.raises(ValueError, match=r"scores of shape \(N, classes\), not \(2, 6, 8, 10\)"):
        show.gradcam(net.first, x)
    with pytest.raises(ValueError, match="from 0 to 2, not"):
        show.gradcam(net, x, label=3)
    with pytest.raises((ValueError, RuntimeError), match="channels"):
        show.features(net, x[:1, :2])


class Chain(nn.Module):
    """Of three maps, the second is off on the way up, and the third is negative on the way down."""

    def __init__(self, activation):
        super().__init__()
        self.activation = activation
        self.low, self.top = nn.Conv2d(1, 3, 1, bias=False), nn.Conv2d(3, 1, 1, bias=False)
        low, top = np.reshape([2.0, -1, 1], (3, 1, 1, 1)), np.reshape([3.0, 5, -2], (1, 3, 1, 1))
        self.load_state_dict({"low.weight": low, "top.weight": top})

    def forward(self, x):
        return self.top(self.activation(self.low(x)))


ACTIVATIONS = {
    "method": lambda x: x.relu(),
    "in_place": lambda x: nn.functional.relu(x, inplace=True),
    "clamp": lambda x: x.clamp(min=0),
    "gelu": nn.functional.gelu,
    "silu": nn.functional.silu,
    "own_swish": lambda x: x * x.sigmoid(),
    "elu": nn.functional.elu,
    "hardswish": nn.functional.hardswish,
    "module": nn.SiLU(inplace=True),
}


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_any_activation_is_reversed(name, guided):
    model, x = Chain(ACTIVATIONS[name]), pycnn.full((1, 1, 1, 1), 1.5)
    low = pycnn.tensor([3.0, -1.5, 1.5], requires_grad=True)
    [derivative] = pycnn.autograd.grad(ACTIVATIONS[name](low.clone()).sum(), low)
    back = np.maximum(model(x).item() * np.array([3, 5, -2]), 0)
    expected = (back * derivative.numpy() if guided else back) @ [2, -1, 1]
    assert expected != 0
    projection = show.Deconvnet(model, guided).project(x, "top", (0, 0, 0))
    assert projection.item() == pytest.approx(expected, rel=1e-5)


def test_guided_projections_pass_a_skip_connection_as_in_pytorch(net, x):
    twin = twin_of(net)
    relu, image = torch.nn.functional.relu, torch.tensor(x[:1].tolist(), requires_grad=True)

    def guided(z):
        y = relu(z)
        y.register_hook(relu)
        return y

    pooled = torch.nn.functional.max_pool2d(guided(twin.first(image)), 2)
    top = guided(twin.second(guided(pooled - 0.1)) + pooled)[0]
    at = np.unravel_index(top.argmax().item(), top.shape)
    [expected] = torch.autograd.grad(top[at], image, top[at].detach())
    np.testing.assert_allclose(
        show.Deconvnet(net).project(x[:1], "relu:2", at), expected[0], atol=1e-6
    )


def test_functional_pools_count_in_the_choice_of_projection(x):
    def pooled(times):
        return lambda y: pooled(times - 1)(nn.functional.max_pool2d(y, 2)) if times else y

    assert [show.Deconvnet(Chain(pooled(n))).is_guided(x[:1, :1]) for n in (1, 2)] == [True, False]


def test_a_compiled_model_is_drawn_as_the_model_is(net, x):
    fused = pycnn.compile(net)
    fused(x)
    np.testing.assert_array_equal(*(show.GradCam(each, x).heat(2) for each in (net, fused)))
    projections = (
        show.Deconvnet(each).project(x[:1], "second", (0, 1, 1)) for each in (net, fused)
    )
    np.testing.assert_array_equal(*projections)
