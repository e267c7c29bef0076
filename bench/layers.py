"""One layer's forward and backward pass against PyTorch's, each in its own fastest layout.

python bench/layers.py [--device cuda] [--rounds 7] [--clock process_time] [NAME ...]
"""

import argparse
import time
from operator import attrgetter

import numpy as np
import torch

import pycnn

SMALL, LARGE = 0, 1
ROWS = (64, 10), (4096, 1000)
SIGNALS = (8, 16, 128), (32, 64, 2048)
IMAGES = (8, 16, 16, 16), (32, 64, 56, 56)
VOLUMES = (2, 16, 8, 8, 8), (4, 32, 16, 32, 32)


def layer(name, *args, **options):
    """`...` stands for the input's channels."""
    return lambda m, shape: getattr(m.nn, name)(
        *(shape[1] if each is ... else each for each in args), **options
    )


def loss(name, **options):
    def make(m, shape):
        criterion = getattr(m.nn, name)(**options)
        criterion.register_buffer("target", m.rand(shape))
        return lambda x: criterion(x, criterion.target), criterion

    return make


def normed(name):
    conv = layer("Conv2d", ..., ..., 3, padding=1)
    return lambda m, shape: attrgetter(name)(m.nn.utils)(conv(m, shape))


def over_channels(m, shape):
    norm = m.nn.LayerNorm(shape[1])
    return lambda x: norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), norm


def embedding(m, shape):
    table = m.nn.Embedding(1000, shape[1])
    table.register_buffer("rows", m.randint(1000, shape[:1]))
    return lambda x: table(table.rows), table


LAYERS = {
    "Conv1d": (layer("Conv1d", ..., ..., 3, padding=1), SIGNALS),
    "ConvTranspose1d": (layer("ConvTranspose1d", ..., ..., 4, 2, 1), SIGNALS),
    "MaxPool1d": (layer("MaxPool1d", 2), SIGNALS),
    "AvgPool1d": (layer("AvgPool1d", 2), SIGNALS),
    "BatchNorm1d": (layer("BatchNorm1d", ...), SIGNALS),
    "Conv3d": (layer("Conv3d", ..., ..., 3, padding=1), VOLUMES),
    "ConvTranspose3d": (layer("ConvTranspose3d", ..., ..., 2, 2), VOLUMES),
    "MaxPool3d": (layer("MaxPool3d", 2), VOLUMES),
    "AvgPool3d": (layer("AvgPool3d", 2), VOLUMES),
    "BatchNorm3d": (layer("BatchNorm3d", ...), VOLUMES),
    "nearest": (layer("Upsample", scale_factor=2), IMAGES),
    "bilinear": (layer("Upsample", scale_factor=2, mode="bilinear"), IMAGES),
    "PixelShuffle": (layer("PixelShuffle", 2), IMAGES),
    **{
        f"{n}Pad2d": (layer(f"{n}Pad2d", 2), IMAGES)
        for n in ("Reflection", "Replication", "Circular")
    },
    "Unfold": (layer("Unfold", 3, padding=1), (IMAGES[SMALL], (8, 32, 56, 56))),
    "GroupNorm": (layer("GroupNorm", 8, ...), IMAGES),
    "InstanceNorm2d": (layer("InstanceNorm2d", ..., affine=True), IMAGES),
    "LayerNorm": (layer("LayerNorm", ...), ((64, 96), ROWS[LARGE])),
    "LayerNorm2d": (over_channels, IMAGES),
    "weight_norm": (normed("parametrizations.weight_norm"), IMAGES),
    "spectral_norm": (normed("parametrizations.spectral_norm"), IMAGES),
    "PReLU": (layer("PReLU", ...), IMAGES),
    **{name: (layer(name), IMAGES) for name in ("Hardswish", "Hardsigmoid", "Softplus", "Mish")},
    "Embedding": (embedding, ((64, 32), (16384, 256))),
    "BCELoss": (loss("BCELoss"), ROWS),
    "SmoothL1Loss": (loss("SmoothL1Loss"), ROWS),
    "KLDivLoss": (loss("KLDivLoss", reduction="batchmean"), ROWS),
    "normalize": (
        lambda m, shape: (m.nn.functional.normalize, m.nn.Identity()),
        ((64, 128), ROWS[LARGE]),
    ),
}


def laid_out(m, x, channels_last):
    """As the layer before would leave it."""
    if not channels_last or x.ndim < 3:
        return x
    if m is torch:
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    with pycnn.no_grad():
        return pycnn.nn.functional.interpolate(x, x.shape[2:])


def passes(m, make, shape, device, channels_last=True):
    made = make(m, shape)
    forward, module = made if isinstance(made, tuple) else (made, made)
    module.to(device)
    values = np.random.default_rng(0).uniform(0.01, 0.99, shape).astype(np.float32)
    x = laid_out(m, m.tensor(values, device=device), channels_last).requires_grad_()
    y, leaves = forward(x), [x, *module.parameters()]
    dy = m.ones_like(y) if y.ndim else None

    def run():
        for leaf in leaves:
            leaf.grad = None
        (y := forward(x)).backward(dy)
        return y.detach()

    return run


def seconds(runs, wait, clock, rounds):
    """The best time of each, as they take turns."""

    def timed(run, count):
        start = clock()
        for _ in range(count):
            run()
        wait()
        return (clock() - start) / count

    for run in runs:
        timed(run, 3)
    counts = [max(1, int(0.005 / max(timed(run, 1), 1e-6))) for run in runs]
    return np.min([list(map(timed, runs, counts)) for _ in range(rounds)], axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=LAYERS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--clock", default="perf_counter", choices=["perf_counter", "process_time"])
    given = parser.parse_args()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    wait = torch.cuda.synchronize if given.device == "cuda" else lambda: None
    print(f"{'':36}{'PyTorch, us':>12}{'eager':>8}{'compiled':>10}")
    for name in given.names:
        make, shapes = LAYERS[name]
        for shape in shapes:
            ours = passes(pycnn, make, shape, given.device)
            runs = [passes(torch, make, shape, given.device, last) for last in (False, True)]
            *theirs, eager, compiled = seconds(
                [*runs, ours, pycnn.compile(ours)], wait, getattr(time, given.clock), given.rounds
            )
            best, size = min(theirs), "x".join(map(str, shape))
            speeds = f"{best / eager:7.2f}x{best / compiled:9.2f}x"
            print(f"{name:18}{size:18}{best * 1e6:12.0f}{speeds}", flush=True)


if __name__ == "__main__":
    main()
