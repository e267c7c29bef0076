import gc
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from frontend_helpers import assert_close
from peers import optional

import pycnn
import pycnn.nn.functional as F
from pycnn import models, nn
from pycnn.core.storage import Storage

onnxruntime = optional("onnxruntime")
torch = optional("torch")
torch_ops = optional("torch", "pycnn.interop.torch_ops")


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4), (2, 3, 4, 5)])
def test_dlpack_shares_memory_both_ways(library, shape):
    ours = pycnn.randn(shape)
    expected, theirs = ours.numpy().copy(), library.from_dlpack(ours)
    back = pycnn.from_dlpack(theirs)
    ours += 1
    del ours
    gc.collect()
    assert_close(theirs, expected + 1)
    assert_close(back, expected + 1)


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[0, :, ::2], lambda x: x[0, 0].T, lambda x: x[0, 0, 0, ::-1]]
)
def test_other_layouts_are_read(view, rng):
    array = view(rng.standard_normal((2, 3, 4, 5)))
    assert_close(pycnn.from_dlpack(array) * 1, array, 0)


def test_read_only_memory_is_never_written():
    array = np.ones(3)
    array.flags.writeable = False
    with pytest.raises(RuntimeError, match="read-only"):
        pycnn.from_dlpack(array).zero_()
    assert array.sum() == 3


def test_a_shared_gradient_outlives_the_next_replay():
    w = pycnn.ones(2, requires_grad=True)
    step = pycnn.compile(lambda x: (setattr(w, "grad", None), (w * x).sum().backward()))
    step(pycnn.full((2,), 3.0))
    shared = np.from_dlpack(w.grad)
    step(pycnn.full((2,), 4.0))
    assert (shared.tolist(), w.grad.tolist()) == ([3, 3], [4, 4])


def test_folded_weights_follow_a_write_from_outside():
    model, x = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2)).eval(), pycnn.ones(1, 1, 2, 2)
    compiled = pycnn.compile(model)
    compiled(x)
    np.from_dlpack(model[0].weight.detach())[:] = 5
    assert_close(compiled(x), model(x))


def test_what_cannot_be_shared_says_why():
    for x in (
        pycnn.ones(1, device="sim"),
        pycnn.ones(1).requires_grad_(),
        pycnn.ones(1).bfloat16(),
    ):
        with pytest.raises(BufferError, match="cannot be shared"):
            np.from_dlpack(x)
    assert not hasattr(pycnn.ones(1), "__cuda_array_interface__")


def test_cuda_array_interface_describes_channels_last():
    gpu = SimpleNamespace(type="cuda", stream=lambda: nullcontext(SimpleNamespace(ptr=0)))
    storage = Storage(gpu, SimpleNamespace(address=4096))
    assert pycnn.Tensor(storage, (2, 3, 4, 5), pycnn.float32).__cuda_array_interface__ == {
        "version": 3,
        "shape": (2, 3, 4, 5),
        "typestr": "<f4",
        "strides": (240, 4, 60, 12),
        "data": (4096, False),
        "stream": 1,
    }


def test_dlpack_on_a_gpu_keeps_stream_order():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = torch.rand(64, 32, 64, 64, device="cuda").exp()
        for each in (theirs, theirs.contiguous(memory_format=torch.channels_last)):
            assert torch.equal(torch.from_dlpack(pycnn.from_dlpack(each) * 2), each * 2)


def torch_inputs(dtype=None, bias=True):
    torch.manual_seed(0)
    shapes = [(2, 4, 9, 8), (6, 2, 3, 3), (6,)][: 2 + bias]
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("block", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bias", "tolerance"), [("float32", True, 1e-5), ("bfloat16", False, 2e-2)]
)
def test_custom_op_matches_torch(block, dtype, bias, tolerance):
    dtype = getattr(torch, dtype)
    inputs, options = torch_inputs(dtype, bias), {"stride": (1, 2), "padding": 1, "groups": 2}
    got = (torch_ops.conv_relu_pool if block else torch_ops.conv2d)(*inputs, **options)
    expected = torch.nn.functional.conv2d(*inputs, **options)
    expected = torch.nn.functional.max_pool2d(expected.relu(), 2) if block else expected
    dy = torch.randn_like(expected)
    ours, theirs = ([y, *torch.autograd.grad(y, inputs, dy)] for y in (got, expected))
    for a, b in zip(ours, theirs, strict=True):
        assert a.dtype == dtype
        assert_close(a.float(), b.float(), tolerance)


@pytest.mark.parametrize("block", [False, True])
def test_custom_op_passes_opcheck(block):
    torch.library.opcheck(torch_ops.convolve, (*torch_inputs(), [1, 2, 1, 1, 1, 1, 2], block))


def assert_exports(model, shape, path):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d) and module.track_running_stats:
            nn.init.normal_(module.running_mean, std=0.1), nn.init.uniform_(module.running_var, 0.5)
    pycnn.export_onnx(model, pycnn.zeros(1, *shape), path)
    assert all(module.training for module in model.modules())
    onnx.checker.check_model(path, full_check=True)
    x = pycnn.randn(5, *shape)
    (got,) = onnxruntime.InferenceSession(path).run(["output"], {"input": x.numpy()})
    assert_close(got, model.eval()(x), 1e-4)


LARGE = ("alexnet", "zfnet", "vgg16")
QUICK = {*list(models.ARCHITECTURES)[:5], "resnet18", "mobilenetv2", "speedrun"}
QUICK |= {"mobilenetv3_small", "convnext_atto"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else [pytest.mark.exhaustive])
        for name in models.ARCHITECTURES
    ],
)
def test_model_runs_in_onnx_runtime(name, tmp_path):
    _, channels, size, _ = models.ARCHITECTURES[name].batch_shape
    size = size if name in LARGE else min(size, 48)
    assert_exports(
        models.create(name, image_size=size), (channels, size, size), tmp_path / "m.onnx"
    )


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def test_other_ops_run_in_onnx_runtime(tmp_path):
    gain, matrix = pycnn.randn(4, 1, 1), pycnn.randn(8, 3)

    def mixed(x):
        y = F.leaky_relu(x * gain.reshape(1, 4, 1, 1), 0.2, inplace=True)
        y += F.gelu(x, "tanh") / 2
        y = pycnn.cat([F.max_pool2d(y, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, True)], 1)
        y = F.sum_pool2d(F.local_response_norm(y, 3, 0.5), 2).permute(0, 2, -1, 1)
        return (y.reshape(len(y), -1, 8).mean(1) @ matrix).log_softmax(1)

    layers = nn.Conv2d(3, 4, 4, 2, "same"), nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=2)
    model = nn.Sequential(*layers, nn.BatchNorm2d(4, affine=False), Applied(mixed))
    assert_exports(model, (3, 11, 12), tmp_path / "m.onnx")


def unpooled(x, *window):
    values, indices = F.max_pool2d(x, *window, return_indices=True)
    return F.max_unpool2d(values, indices, 2, output_size=x.shape)


def in_place(x):
    y = x * 2
    y.permute(0, 2, 3, 1).relu_()
    y.view(len(y), -1).sub_(1)
    y[y > 1] = 0.5
    y.data = y.data.sign()
    return y


EXPORTED = {
    "ELU": nn.ELU(0.5),
    "SiLU": nn.SiLU(inplace=True),
    "activations": nn.Sequential(nn.GELU(), nn.ReLU6(), nn.Tanh(), nn.Sigmoid(), nn.Softmax(1)),
    "ZeroPad2d": nn.ZeroPad2d((1, 0, -1, 2)),
    "Unflatten": nn.Sequential(nn.Flatten(), nn.BatchNorm1d(168), nn.Unflatten(1, (8, 21))),
    "Linear": nn.Sequential(nn.Dropout(), nn.Dropout2d(), nn.Linear(6, 2), nn.LogSoftmax(-1)),
    "batch_statistics": nn.BatchNorm2d(4, track_running_stats=False),
    "even_LocalResponseNorm": nn.LocalResponseNorm(2, 0.5),
    "AdaptiveAvgPool2d": nn.AdaptiveAvgPool2d((3, 4)),
    "AdaptiveMaxPool2d": nn.AdaptiveMaxPool2d((3, 4)),
    "ceil_mode": nn.MaxPool2d(3, (2, 3), 1, ceil_mode=True),
    "dilated_pool": nn.MaxPool2d(2, 3, 1, 3, ceil_mode=True),
    "divisor": nn.AvgPool2d(3, 2, 1, ceil_mode=True, divisor_override=2),
    "unpadded_average": nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "MaxUnpool2d": lambda x: unpooled(x, 2) + unpooled(x, 2, 3, 1, 3),
    "pad": lambda x: F.pad(F.pad(x, (1, 2), value=3.0), (2, 1, 1, 0), "reflect"),
    "slices": lambda x: x[:, 1:, ::2, -1] * x.chunk(4, 1)[2][:, :, 1:5, 0],
    "lists": lambda x: x[:, [0, -1, 0]].flip(3)[:, :, [0, 1], [2, 3]],
    "picks": lambda x: x[pycnn.arange(len(x)), 1] + pycnn.ones(len(x), 1, 1),
    "extremes": lambda x: x.max(1).values + x.amin(1) + x.argmax(1) + x.topk(2, 1)[0].sum(1),
    "statistics": lambda x: (x - x.mean((2, 3), True)) / x.std((2, 3), keepdim=True) / x.norm(),
    "choices": lambda x: pycnn.where((x > 0) & (x != 1), x.clamp(0.2, 1), x.round()).double(),
    "attention": lambda x: (x @ x.transpose(2, 3)).softmax(-1) @ x,
    "joining": lambda x: pycnn.stack([x, x.repeat(1, 2, 1, 1)[:, 2:6], x[:, :1].expand_as(x)], 1),
    "in_place": in_place,
}


@pytest.mark.parametrize("name", EXPORTED)
def test_layer_runs_in_onnx_runtime(name, tmp_path):
    layer = EXPORTED[name]
    model = layer if isinstance(layer, nn.Module) else Applied(layer)
    assert_exports(model.train(), (4, 7, 6), tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x / len(x), "size of the batch"),
        (lambda x: x if x.sum() > 0 else -x, "reading on the host"),
        (lambda x: x + pycnn.randn_like(x), "random numbers"),
        (lambda x: x[:, 0].zero_() + x[:, 1], "a write to part"),
        (lambda x: F.binary_cross_entropy_with_logits(x, x), "the op 'bce'"),
    ],
)
def test_what_cannot_be_exported_is_named(function, message, tmp_path):
    with pytest.raises(NotImplementedError, match=message):
        pycnn.export_onnx(Applied(function), pycnn.ones(1, 2, 4, 4), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
