"""Layers beside PyTorch's, with the same state: eager, compiled, on each device and exported."""

from operator import attrgetter

import numpy as np
import pytest
from frontend_helpers import assert_close, assert_same_state
from peers import optional

import pycnn
from pycnn import nn
from pycnn.nn.functional import interpolate

torch, onnxruntime = optional("torch"), optional("onnxruntime")

ROWS, SIGNALS, IMAGES, VOLUMES = (5, 6), (2, 6, 11), (2, 6, 7, 5), (2, 6, 5, 6, 7)


def L(name, *args, **options):
    return lambda nn: getattr(nn, name)(*args, **options)


def chain(*layers):
    return lambda nn: nn.Sequential(*(each(nn) for each in layers))


def function(f):
    """A layer that calls f(the functional module, x)."""

    def make(nn):
        class Layer(nn.Module):
            def forward(self, x):
                return f(nn.functional, x)

        return Layer()

    return make


def wrapped(name, layer, **options):
    return lambda nn: attrgetter(name)(nn.utils)(layer(nn), **options)


def loss(name, prepared, **options):
    def make(nn):
        criterion = getattr(nn, name)(reduction="none", **options)
        return function(lambda F, x: criterion(prepared(x), x.flip(1).sigmoid()))(nn)

    return make


def resized(**options):
    return function(lambda F, x: F.interpolate(x, **options))


LAYERS = {
    "conv1d": (L("Conv1d", 6, 4, 3, 2, 2, 2, 2), SIGNALS),
    "conv1d_same": (L("Conv1d", 6, 4, 4, padding="same", bias=False), SIGNALS),
    "conv1d_circular": (L("Conv1d", 6, 4, 4, padding="same", padding_mode="circular"), SIGNALS),
    "conv2d_reflect": (L("Conv2d", 6, 4, 3, 2, (1, 2), padding_mode="reflect"), IMAGES),
    "conv3d": (L("Conv3d", 6, 4, 3, padding=1), VOLUMES),
    "conv3d_strided": (L("Conv3d", 6, 4, (2, 3, 2), (2, 1, 3), (2, 0, 1), (2, 1, 2), 2), VOLUMES),
    "conv3d_same": (L("Conv3d", 6, 4, (4, 1, 2), padding="same"), VOLUMES),
    "conv3d_planar": (L("Conv3d", 6, 4, (1, 3, 3), (1, 2, 2), (0, 1, 1)), VOLUMES),
    "conv3d_temporal": (L("Conv3d", 6, 4, (3, 1, 1), (2, 1, 1), (1, 0, 0)), VOLUMES),
    "conv3d_shortcut": (L("Conv3d", 6, 4, 1, 2), VOLUMES),
    "conv3d_depthwise": (L("Conv3d", 6, 6, 3, (2, 1, 1), 1, groups=6), VOLUMES),
    "conv3d_replicate": (L("Conv3d", 6, 2, 3, padding=1, padding_mode="replicate"), VOLUMES),
    "conv_transpose1d": (L("ConvTranspose1d", 6, 4, 3, 2, 1, 1, 2), SIGNALS),
    "conv_transpose3d": (L("ConvTranspose3d", 6, 4, (3, 2, 2), 2, (1, 0, 1), 1, 2), VOLUMES),
    "conv_transpose3d_dilated": (L("ConvTranspose3d", 6, 2, 2, 3, 0, 1, dilation=2), VOLUMES),
    "conv_transpose3d_temporal": (L("ConvTranspose3d", 6, 2, (2, 1, 1), (2, 1, 1)), VOLUMES),
    "max_pool1d": (L("MaxPool1d", 3, 2, 1, 2, ceil_mode=True), SIGNALS),
    "max_pool3d": (L("MaxPool3d", (3, 2, 3), 2, 1, ceil_mode=True), VOLUMES),
    "avg_pool1d": (L("AvgPool1d", 4, 3, 1, True, False), SIGNALS),
    "avg_pool3d": (L("AvgPool3d", 3, 2, 1, True), VOLUMES),
    "avg_pool3d_divisor": (L("AvgPool3d", 2, divisor_override=3), VOLUMES),
    "adaptive1d": (chain(L("AdaptiveMaxPool1d", 7), L("AdaptiveAvgPool1d", 3)), SIGNALS),
    "adaptive3d": (chain(L("AdaptiveMaxPool3d", (3, None, 4)), L("AdaptiveAvgPool3d", 2)), VOLUMES),
    "batch_norm1d": (L("BatchNorm1d", 6), SIGNALS),
    "batch_norm3d": (L("BatchNorm3d", 6), VOLUMES),
    "group_norm": (L("GroupNorm", 2, 6), IMAGES),
    "group_norm_rows": (L("GroupNorm", 2, 6, affine=False), ROWS),
    "group_norm_volumes": (L("GroupNorm", 1, 6), VOLUMES),
    "instance_norm": (L("InstanceNorm2d", 6), IMAGES),
    "instance_norm_tracked": (L("InstanceNorm1d", 6, 1e-3, 0.3, True, True), SIGNALS),
    "layer_norm": (L("LayerNorm", 5), IMAGES),
    "layer_norm_whole": (L("LayerNorm", IMAGES[1:], bias=False), IMAGES),
    "normalize": (function(lambda F, x: F.normalize(x) + F.normalize(x, 1, -1)), IMAGES),
    "cosine": (function(lambda F, x: F.cosine_similarity(x, x[:, :, :1] + 1)), SIGNALS),
    "nearest": (L("Upsample", scale_factor=2), IMAGES),
    "nearest_uneven": (resized(scale_factor=(1.7, 0.7)), IMAGES),
    "nearest_exact": (resized(size=(3, 8, 7), mode="nearest-exact"), VOLUMES),
    "linear": (L("Upsample", 7, mode="linear"), SIGNALS),
    "bilinear": (resized(scale_factor=1.7, mode="bilinear"), IMAGES),
    "bilinear_corners": (L("UpsamplingBilinear2d", (1, 12)), IMAGES),
    "bilinear_antialias": (resized(size=(3, 8), mode="bilinear", antialias=True), IMAGES),
    "bicubic": (resized(size=(10, 3), mode="bicubic"), IMAGES),
    "bicubic_antialias": (resized(size=(3, 8), mode="bicubic", antialias=True), IMAGES),
    "trilinear": (L("Upsample", scale_factor=(2, 1, 1.5), mode="trilinear"), VOLUMES),
    "area": (resized(size=3, mode="area"), IMAGES),
    "pixel_shuffle": (L("PixelShuffle", 2), (2, 12, 3, 5)),
    "pixel_unshuffle": (L("PixelUnshuffle", 3), (2, 2, 6, 9)),
    "reflection_pad": (L("ReflectionPad2d", (4, 1, -1, 2)), IMAGES),
    "replication_pad": (L("ReplicationPad2d", (8, 0, 1, 2)), SIGNALS),
    "circular_pad": (L("CircularPad3d", 2), VOLUMES),
    "constant_pad": (chain(L("Conv1d", 6, 3, 1), L("ConstantPad1d", (2, 1), 3.0)), SIGNALS),
    "unfold": (L("Unfold", (3, 2), (2, 1), 1, (1, 2)), IMAGES),
    "fold": (L("Fold", (4, 5), (3, 2), (1, 2), (1, 0), (2, 1)), (2, 12, 6)),
    **{
        name: (chain(function(lambda F, x: x * 3), L(name, inplace=True)), IMAGES)
        for name in ("SiLU", "Mish", "Hardswish", "Hardsigmoid", "Hardtanh", "ELU")
    },
    "softplus": (L("Softplus", 3, 4), IMAGES),
    "prelu": (L("PReLU", 6), VOLUMES),
    "prelu_shared": (L("PReLU"), ROWS),
    "smooth_l1": (loss("SmoothL1Loss", lambda x: x * 2, beta=0.7), IMAGES),
    "huber": (loss("HuberLoss", lambda x: x * 2, delta=0.7), ROWS),
    "bce": (loss("BCELoss", lambda x: x.sigmoid()), IMAGES),
    "kl_div": (loss("KLDivLoss", lambda x: x.log_softmax(1)), ROWS),
    "kl_div_of_logs": (loss("KLDivLoss", lambda x: x, log_target=True), ROWS),
    "waves": (function(lambda F, x: x.sin() + x.cos() * (x % 0.7) + x.detach() // 0.3), ROWS),
    "weight_norm": (wrapped("weight_norm", L("Conv1d", 6, 4, 3)), SIGNALS),
    "weight_norm_whole": (
        wrapped("parametrizations.weight_norm", L("Linear", 6, 4), dim=None),
        ROWS,
    ),
    "spectral_norm": (wrapped("spectral_norm", L("ConvTranspose2d", 6, 4, 2)), IMAGES),
    "spectral_norm_parametrized": (
        wrapped("parametrizations.spectral_norm", L("Conv2d", 6, 4, 2), n_power_iterations=2),
        IMAGES,
    ),
    "windows": (function(lambda F, x: x.unfold(2, 3, 2).unfold(1, 2, 3).square()), IMAGES),
    "embedding": (chain(function(lambda F, x: (x > 0).sum(1)), L("Embedding", 7, 3, 3)), IMAGES),
}
# Compiling is what takes the simulator's time, so these stand for the kernels of the others.
SIMULATED = ("conv1d", "conv3d", "group_norm", "layer_norm", "bilinear")


def pair(case, device="cpu"):
    """The layer of each library, with the same random state."""
    theirs, ours = LAYERS[case][0](torch.nn), LAYERS[case][0](nn).to(device)
    rng = np.random.default_rng(1)
    for each in theirs.parameters():
        each.data = torch.tensor(rng.standard_normal(each.shape, np.float32))
    ours.load_state_dict({key: each.numpy() for key, each in theirs.state_dict().items()})
    return ours, theirs


def passes(library, layer, values, **device):
    x = library.tensor(values, requires_grad=True, **device)
    y = layer(x)
    dy = np.random.default_rng(2).standard_normal(tuple(y.shape), np.float32)
    layer.zero_grad()
    y.backward(library.tensor(dy, **device))
    return [each for each in (y, x.grad, *(p.grad for p in layer.parameters())) if each is not None]


def compare(case, rng, device="cpu", wrap=lambda layer: layer, calls=1):
    ours, theirs = pair(case, device)
    called = wrap(ours)
    for _ in range(calls):
        values = rng.standard_normal(LAYERS[case][1], np.float32)
        found = passes(pycnn, called, values, device=device), passes(torch, theirs, values)
        for got, expected in zip(*found, strict=True):
            assert_close(got, expected, 1e-4)
    assert_same_state(ours, theirs)


@pytest.mark.parametrize("case", LAYERS)
def test_layer_matches_torch(case, rng):
    compare(case, rng)
    compare(case, rng, wrap=pycnn.compile, calls=3)


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=() if c in SIMULATED else pytest.mark.exhaustive) for c in LAYERS],
)
def test_layer_matches_torch_on_the_simulator(case, rng):
    compare(case, rng, "sim")


@pytest.mark.parametrize("case", LAYERS)
def test_exported_layer_matches_torch(case, rng, tmp_path):
    ours, theirs = pair(case)
    values = rng.standard_normal((4, *LAYERS[case][1][1:]), np.float32)
    pycnn.export_onnx(ours, pycnn.tensor(values), tmp_path / "layer.onnx")
    (got,) = onnxruntime.InferenceSession(tmp_path / "layer.onnx").run(None, {"input": values})
    assert_close(got, theirs.eval()(torch.tensor(values)), 1e-4)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_interpolate_places_pixels_as_torch_does(mode, rng):
    for _ in range(60):
        values = rng.standard_normal((1, 4, *rng.integers(2, 40, 2)), np.float32)
        options = [
            {"size": rng.integers(1, 60, 2).tolist()},
            {"scale_factor": rng.uniform(0.5, 2.2, 2).round(1).tolist()},
            {"scale_factor": rng.uniform(0.5, 3), "recompute_scale_factor": True},
        ][rng.integers(3)]
        if mode.startswith("bi"):
            options |= {"align_corners": rng.random() < 0.5, "antialias": rng.random() < 0.3}
        expected = torch.nn.functional.interpolate(torch.tensor(values), mode=mode, **options)
        assert_close(interpolate(pycnn.tensor(values), mode=mode, **options), expected, 1e-4)


@pytest.mark.parametrize("odd", [np.nan, np.inf])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(8, 10), (7, 4), (4, 8), (4, 5), (2, 2)])
def test_interpolate_spreads_a_nan_as_torch_does(size, mode, antialias, odd):
    values = np.where(np.eye(20), odd, 1).astype(np.float32).reshape(20, 1, 4, 5)
    options = {"size": size, "mode": mode, "antialias": antialias}
    expected = torch.nn.functional.interpolate(torch.tensor(values), **options)
    assert_close(interpolate(pycnn.tensor(values), **options), expected, 1e-4)
