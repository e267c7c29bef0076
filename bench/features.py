"""The rest of the Python API beside PyTorch, on the CPU, each at a small and a large size.

python bench/features.py [--rounds 5] [--clock process_time] [NAME ...]

A case takes either library and a size, and gives the work to be timed.
"""

import argparse
import copy
import os
import pickle
import tempfile
import time
import warnings
from functools import partial

import torch
from layers import seconds

import pycnn
from pycnn.backends import default_device
from pycnn.interop import torch_ops

IMAGES = (8, 16, 16, 16), (32, 64, 56, 56)
ROWS = (64, 10), (4096, 1000)
BATCHES = (8, 16, 16), (64, 196, 128)
NETS = (8, 16, 16), (32, 128, 32)  # the batch, the first layer's channels, and the images' side
FOLDER = tempfile.TemporaryDirectory()


def of_tensor(function):
    """`function` is given the library, a random tensor, and random numbers of its rows."""
    return lambda m, shape: partial(function, m, m.randn(shape), m.randint(shape[0], shape[:1]))


def with_gradient(function):
    def make(m, shape):
        x, rows = m.randn(shape).requires_grad_(), m.randint(shape[0], shape[:1])
        dy = m.ones_like(function(m, x, rows))
        return lambda: m.autograd.grad(function(m, x, rows), x, dy)

    return make


def write(index, value=1.0):
    """`index` is a function of the tensor and the numbers of its rows."""
    return of_tensor(lambda m, x, rows: x.__setitem__(index(x, rows), value))


def net(m, shape):
    """A model with gradients, and its input. PyTorch's are channels-last, its faster layout."""
    (batch, c, side), nn = shape, m.nn
    blocks = [
        (nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
        for a, b in ((3, c), (c, 2 * c), (2 * c, 4 * c))
    ]
    model = nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(4 * c * (side // 8) ** 2, 10))
    x = m.randn(batch, 3, side, side)
    if m is torch:
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    model(x).mean().backward()
    return model, x


def of_net(function):
    return lambda m, shape: partial(function, m, *net(m, shape))


def optimiser(name, **options):
    return lambda m, shape: getattr(m.optim, name)(net(m, shape)[0].parameters(), **options).step


def lbfgs(m, shape):
    start, scale = m.randn(shape), m.rand(shape) + 0.01

    def closure(x):
        x.grad = None
        (loss := (x * x * scale).sum()).backward()
        return loss.detach()

    def run():
        x = start.clone().requires_grad_()
        m.optim.LBFGS([x], max_iter=10).step(partial(closure, x))

    return run


def penalty(m, model, x):
    x = x.detach().requires_grad_()
    (slopes,) = m.autograd.grad(model(x).sum(), x, create_graph=True)
    model.zero_grad()
    ((slopes.flatten(1).norm(dim=1) - 1) ** 2).mean().backward()


def bfloat16_step(m, model, x):
    model.zero_grad()
    with m.autocast("cpu", m.bfloat16):
        y = model(x)
    y.float().mean().backward()


class Examples:
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, at):
        return self.images[at] * 2 - 1, at % 10


def loader(kind, workers=0):
    def make(m, shape):
        images, data = m.randn(shape), m.utils.data
        dataset = {
            "tensors": data.TensorDataset(images, m.arange(len(images))),
            "ops": Examples(images),
            "arrays": Examples(images.numpy().copy()),
        }[kind]
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        batches = data.DataLoader(dataset, 32, shuffle=True, **options)
        return lambda: sum(1 for _ in batches)

    return make


def saving(load):
    def make(m, shape):
        path = os.path.join(FOLDER.name, m.__name__)
        (save := partial(m.save, net(m, shape)[0].state_dict(), path))()
        return partial(m.load, path) if load else save

    return make


def export(m, model, x):
    path = os.path.join(FOLDER.name, "model.onnx")
    if m is pycnn:
        return pycnn.export_onnx(model, x, path)
    with warnings.catch_warnings(action="ignore"):  # the older exporter is the faster
        return torch.onnx.export(model, (x,), path, dynamo=False)


def op_for_pytorch(m, shape):
    x, w = (
        torch.randn(each).to(memory_format=torch.channels_last).requires_grad_()
        for each in (shape, (shape[1], shape[1], 3, 3))
    )

    def block(x, w, padding):
        return torch.max_pool2d(torch.conv2d(x, w, padding=padding).relu_(), 2)

    op = block if m is torch else torch_ops.conv_relu_pool
    dy = torch.ones_like(op(x, w, padding=1))
    return lambda: torch.autograd.grad(op(x, w, padding=1), (x, w), dy)


SETS = (512, 1, 28, 28), (256, 3, 128, 128)
FUSED = {  # these are also timed under pycnn.compile
    "slice, copied": (with_gradient(lambda m, x, i: x[:, 2:, 1:-1].clone()), IMAGES),
    "permute, copied": (with_gradient(lambda m, x, i: x.transpose(1, 3).contiguous()), IMAGES),
    "chunk and cat": (with_gradient(lambda m, x, i: m.cat(x.chunk(2, 1)[::-1], 1)), IMAGES),
    "unbind and stack": (with_gradient(lambda m, x, i: m.stack(x.unbind())), IMAGES),
    "flip": (with_gradient(lambda m, x, i: x.flip(3)), IMAGES),
    "roll": (with_gradient(lambda m, x, i: x.roll((1, 2), (2, 3))), IMAGES),
    "repeat": (with_gradient(lambda m, x, i: x.repeat(1, 2, 1, 1)), IMAGES),
    "x[slice] = 1": (write(lambda x, i: (..., slice(2, -2))), IMAGES),
    "view.mul_": (of_tensor(lambda m, x, i: x[:, :4].mul_(-1).shape), IMAGES),
    "flat.mul_": (of_tensor(lambda m, x, i: x.view(len(x), -1).mul_(-1).shape), IMAGES),
    "x[rows] = 1": (write(lambda x, i: i[:4]), IMAGES),
    "x[mask] = 1": (write(lambda x, i: x > 0), IMAGES),
    "x[rows]": (with_gradient(lambda m, x, i: x[i]), IMAGES),
    "x[mask]": (with_gradient(lambda m, x, i: x[x > 0]), ROWS),
    "x[rows, columns]": (with_gradient(lambda m, x, i: x[i, i % 10]), ROWS),
    "gather": (with_gradient(lambda m, x, i: x.gather(1, i[:, None] % 10)), ROWS),
    "scatter_": (of_tensor(lambda m, x, i: x.scatter_(1, i[:, None] % 10, 1.0)), ROWS),
    "index_add": (of_tensor(lambda m, x, i: x.index_add(0, i, x)), ROWS),
    "one_hot": (lambda m, s: partial(m.nn.functional.one_hot, m.randint(s[1], s[:1]), s[1]), ROWS),
    "bmm": (with_gradient(lambda m, x, i: x.bmm(x.transpose(1, 2))), BATCHES),
    "einsum": (with_gradient(lambda m, x, i: m.einsum("bic,bid->bcd", x, x)), BATCHES),
    "sort": (of_tensor(lambda m, x, i: x.sort(1)), ROWS),
    "topk": (of_tensor(lambda m, x, i: x.topk(5, 1)), ROWS),
    "max": (of_tensor(lambda m, x, i: x.max(1)), ROWS),
    "std": (with_gradient(lambda m, x, i: x.std((2, 3))), IMAGES),
    "logsumexp": (with_gradient(lambda m, x, i: x.logsumexp(1)), ROWS),
    "randn": (of_tensor(lambda m, x, i: m.randn_like(x)), IMAGES),
    "double backward": (of_net(penalty), NETS),
    "bfloat16 step": (of_net(bfloat16_step), NETS),
    "SGD": (optimiser("SGD", lr=1e-6, momentum=0.9, fused=True), NETS),
    "AdamW": (optimiser("AdamW", fused=True), NETS),
    "RMSprop": (optimiser("RMSprop"), NETS),
    "Adadelta": (optimiser("Adadelta"), NETS),
    "clip norm": (of_net(lambda m, n, x: m.nn.utils.clip_grad_norm_(n.parameters(), 1e3)), NETS),
    "clip value": (of_net(lambda m, n, x: m.nn.utils.clip_grad_value_(n.parameters(), 1)), NETS),
}
EAGER = {
    "LBFGS": (lbfgs, (ROWS[0], (1024, 1000))),
    **{f"loader, {kind}": (loader(kind), SETS) for kind in ("tensors", "ops", "arrays")},
    **{f"workers, {kind}": (loader(kind, 2), SETS) for kind in ("ops", "arrays")},
    "save": (saving(load=False), NETS),
    "load": (saving(load=True), NETS),
    "pickle": (of_net(lambda m, model, x: pickle.loads(pickle.dumps(model))), NETS),
    "deepcopy": (of_net(lambda m, model, x: copy.deepcopy(model)), NETS),
    "ONNX export": (of_net(export), NETS),
    "torch_ops": (op_for_pytorch, IMAGES),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=FUSED | EAGER)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clock", default="perf_counter", choices=["perf_counter", "process_time"])
    given = parser.parse_args()
    print(f"{'':36}{'PyTorch, us':>12}{'eager':>8}{'compiled':>10}")
    for name in given.names:
        make, shapes = (FUSED | EAGER)[name]
        for shape in shapes:
            runs = [make(torch, shape), make(pycnn, shape)]
            runs += [pycnn.compile(make(pycnn, shape))] if name in FUSED else []
            best, *ours = seconds(runs, lambda: None, getattr(time, given.clock), given.rounds)
            speeds = "  ".join(f"{best / each:7.2f}x" for each in ours)
            print(f"{name:18}{'x'.join(map(str, shape)):18}{best * 1e6:12.0f}{speeds}", flush=True)


if __name__ == "__main__":
    with default_device(pycnn.device("cpu")):
        main()
