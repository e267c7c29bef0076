"""The torch.compile back end, against the same code run by PyTorch alone."""

import tomllib
import weakref
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from pycnn.interop.dynamo import backend, report  # noqa: E402


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


class Net(nn.Module):
    """Some layers, and any function of them and an input."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1, groups=2)
        self.up, self.norm = nn.ConvTranspose2d(4, 4, 2, 2), nn.BatchNorm2d(4)
        self.dense, self.gain = nn.Linear(4, 5), nn.Parameter(torch.randn(4))
        self.function = function
        self.double()

    def forward(self, x):
        return self.function(self, x)


def resnet(m, x):
    skip = F.max_pool2d(F.relu(m.norm(m.a(x)), inplace=True), 2)
    y = m.b(skip)
    y += skip
    return m.dense(torch.flatten(F.adaptive_avg_pool2d(y.relu_(), 1), 1))


def images(n=2, size=6):
    return torch.randn(n, 3, size, size, dtype=torch.float64)


def listed(outputs):
    return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)


def loss_of(outputs):
    """Weighted by place, so that elements in another order give other gradients."""
    weighted = (y * torch.arange(y.numel()).cos().view(y.shape) for y in listed(outputs))
    return sum(each.sum() for each in weighted)


def train(model, x):
    x = x.detach().requires_grad_()
    outputs = listed(model(x * 1))
    loss_of(outputs).backward()
    return [*outputs, x.grad]


def assert_same(model, use, options=(), **tolerances):
    """`use` is given the compiled model, and then a plain copy. It returns tensors."""
    plain, found = deepcopy(model), []
    for run, each in (
        (torch.compile(model, backend=backend, **dict(options)), model),
        (plain, plain),
    ):
        torch.manual_seed(1)
        results = use(run)
        found.append([results, each.state_dict(), [p.grad for p in each.parameters()]])
    torch.testing.assert_close(*found, **tolerances)
    for ours, theirs in zip(found[0][0], found[1][0], strict=True):
        assert ours.requires_grad == theirs.requires_grad
    assert report().regions or report().left
    return found[0][0], found[1][0]


def left():
    """But for batch norm's count of batches."""
    return {name for name, reason in report().left if "floating-point" not in reason}


def shuffle(m, x):
    first, second = m.a(x).chunk(2, 1)
    y = torch.cat([second, first.sigmoid()], 1)
    return m.b(y.view(y.size(0), 2, 2, *y.shape[2:]).transpose(1, 2).contiguous().view_as(y))


def unet(m, x):
    skip = m.a(x)
    return m.b(m.up(F.avg_pool2d(skip, 2)) * m.gain.view(1, -1, 1, 1) - skip / 2)


def view_before_write(m, x):
    y = m.a(x)
    rows = y.transpose(2, 3)
    y.mul_(2)
    return m.b(rows)


def write_to_copy(m, x):
    """Whether `contiguous` copies depends on the input's strides."""
    y = m.a(x)
    y.contiguous().relu_()
    return m.b(y)


def standardised(m, x):
    y, w = m.a(x), m.b.weight
    return F.conv2d(
        y, (w - w.mean((1, 2, 3), keepdim=True)) / w.std((1, 2, 3), True, True), groups=2
    )


WHOLE = {
    "resnet": resnet,
    "shuffle": shuffle,
    "unet": unet,
    "view_before_write": view_before_write,
    "write_to_copy": write_to_copy,
    "standardised": standardised,
    "norms": lambda m, x: F.layer_norm(F.group_norm(F.instance_norm(m.a(x)), 2, m.gain), (6,)),
    "resized": lambda m, x: F.pixel_shuffle(F.interpolate(m.a(x), (7, 9), mode="bilinear"), 2),
    "signals": lambda m, x: F.conv1d(m.a(x).flatten(2), m.b.weight[..., 0], groups=2),
    "volumes": lambda m, x: F.max_pool3d(F.conv3d(x[:, None], m.a.weight[:, None], padding=1), 2),
    "norm_used_twice": lambda m, x: m.norm(m.b(m.norm(m.a(x)))),
    "relu6": lambda m, x: F.hardtanh(m.a(x) * 9, 0.0, 6.0, True),
    "activations": lambda m, x: F.prelu(F.mish(F.hardswish(m.a(x), True)), m.gain).erf(),
    "reflected": lambda m, x: m.b(F.pad(m.a(x), (1, 2, 0, 1), "reflect")),
    "dense_on_pixels": lambda m, x: F.gelu(m.dense(m.a(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2),
    "one_gradient_for_two": lambda m, x: m.a(x).mean((0, 2, 3)) + m.gain + m.b.bias,
    "detached": lambda m, x: ((y := m.a(x)).detach() * 2, m.b(y) * y.detach()),
    "write_to_whole_view": lambda m, x: m.b((y := m.a(x))[:, :4].mul_(2)) + y,
    "idle_dropout": lambda m, x: m.b(F.dropout(m.a(x), 0.5, False).relu_()),
}


@pytest.mark.parametrize("arranged", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", WHOLE)
def test_all_is_lowered(name, arranged):
    model, x = Net(WHOLE[name]).to(memory_format=arranged), images().to(memory_format=arranged)
    ours, theirs = assert_same(model, lambda run: train(run, x))
    assert report().regions == 1 and not left()
    assert [y.stride() for y in ours] == [y.stride() for y in theirs]
    assert all(p.grad is None or p.grad.stride() == p.stride() for p in model.parameters())


def write_to_view(m, x):
    y = m.a(x)
    y[:, :2].mul_(3)
    y[0] = 1
    return m.b(y)


def write_to_input(m, x):
    y = m.a(x * 2)[:, :3] + x
    x.add_(1)
    return y * m.a(x)[:, 1:], x


def modes(m, x):
    y = m.a(x)
    rows = y.transpose(2, 3)
    with torch.no_grad():
        scale, columns = m.b(rows), y.transpose(2, 3)
    return m.b(y) * scale + rows + columns


def stochastic_depth(m, x):
    y = m.a(x)
    z = m.b(y)
    return y + z * z.new_empty(z.shape[0], 1, 1, 1).bernoulli_(0.5).div_(0.5)


def rolled(m, x):
    """Dynamo takes the result of `roll` for a contiguous one, which it is not."""
    return m.norm(m.b(m.a(x).contiguous(memory_format=torch.channels_last).roll(1, 2)))


PARTLY = {  # with the number of regions, and the ops that are left
    "unknown": (lambda m, x: m.b((y := m.a(x)).cumsum(1)) + y, 2, {"cumsum"}),
    "dropout": (lambda m, x: m.b(F.dropout(m.a(x), 0.5)), 2, {"dropout"}),
    "indices": (lambda m, x: F.max_pool2d(m.a(x), 2, return_indices=True)[0], 1, None),
    "argument": (lambda m, x: m.a(x).view(torch.int64).double() * 0 + m.a(x), 2, None),
    "stochastic_depth": (stochastic_depth, 1, {"new_empty", "bernoulli_", "div_"}),
    "write_to_view": (write_to_view, 2, None),
    "write_to_input": (write_to_input, 2, None),
    "modes": (modes, 3, set()),
    "reshaped_in_place": (lambda m, x: m.b(m.a(x).transpose_(2, 3)), 0, {"conv2d", "transpose_"}),
    "permuted_norm": (lambda m, x: m.norm(m.a(x).transpose(2, 3)), 1, set()),
    "grouped_pixels": (lambda m, x: F.group_norm(m.a(x).permute(0, 3, 1, 2), 2), 1, set()),
    "rolled": (rolled, 2, {"roll"}),
    "rolled_contiguous": (lambda m, x: rolled(m, x).contiguous(), 2, {"roll"}),
    "rolled_flat": (lambda m, x: rolled(m, x).contiguous().view(4, -1) * 2, 2, {"roll"}),
    "shaped_like": (lambda m, x: x[:, :1].expand_as(m.a(x)).cumsum(1), 1, {"cumsum"}),
    "empty": (lambda m, x: m.a(x[:0]), 0, set()),
}


@pytest.mark.parametrize("name", PARTLY)
def test_the_rest_is_left(name):
    function, regions, names = PARTLY[name]
    x = images(4)
    ours, theirs = assert_same(Net(function), lambda run: train(run, x))
    assert [y.stride() for y in ours] == [y.stride() for y in theirs]
    assert report().regions == regions and names in (None, left())


def test_results_that_are_aliases_stay_so():
    def use(run):
        with torch.no_grad():
            y, flat = run(images())
            flat.zero_()
        return [y]

    assert_same(Net(lambda m, x: ((y := m.a(x)), y.flatten(1)[:, ::2])), use)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_training_loop_with_changing_sizes(dynamic):
    def use(run):
        optimiser, losses = torch.optim.SGD(run.parameters(), 0.1, 0.9), []
        for step, sizes in enumerate([(2, 6), (2, 6), (3, 6), (4, 8), (3, 6), (2, 6)]):
            losses += train(run, images(*sizes))
            if step % 2:  # so gradients accumulate
                optimiser.step()
                optimiser.zero_grad(set_to_none=step > 1)
        return losses

    assert_same(Net(lambda m, x: resnet(m, x).view(x.size(0), -1)), use, {"dynamic": dynamic})
    assert report().regions == report().graphs and not left()


def test_a_number_that_changes_is_not_built_in():
    def use(run):
        outputs = []
        for run.weight in 0.1, 0.2, 0.3:
            outputs.append(run(images()))
        return outputs

    assert_same(Net(lambda m, x: m.a(x) * m.weight), use)
    assert left() == {"mul"}


def test_several_calls_before_one_backward_and_a_retained_graph():
    def use(run):
        x = images()
        outputs = [run(x.add_(1).clone()) for _ in range(3)]
        loss_of(outputs).backward(retain_graph=True)
        outputs[1].sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            outputs[1].sum().backward()
        return outputs

    assert_same(Net(resnet), use)


def test_inference_sees_every_change_to_the_weights():
    def use(run):
        outputs = []
        for mode in torch.no_grad, torch.no_grad, torch.inference_mode, torch.inference_mode:
            for each in (*run.parameters(), run.norm.running_var):
                each.data.mul_(1.5)
            run.a.weight.data = run.a.weight.data.clone()
            with mode():
                outputs.append(run(images()))
        return outputs

    assert_same(Net(resnet).eval(), use)


def test_weights_that_are_views_of_one_vector():
    def flat(m, x):
        y = F.conv2d(m.a(x), m.gain.view(1, 4, 1, 1))
        return F.batch_norm(y, m.mean, m.var)

    model = Net(flat).requires_grad_(False)
    model.mean, model.var = torch.rand(2, 1, dtype=torch.float64)
    assert_same(model, lambda run: [run(images()) + run.gain.data.add_(1).sum() for _ in range(2)])


def test_frozen_statistics_are_those_of_the_forward_pass():
    model, x = Net(resnet).eval(), images()
    expected = train(deepcopy(model), x)[-1]
    y = torch.compile(model, backend=backend)(x.requires_grad_())
    model.train()(images())
    torch.testing.assert_close(torch.autograd.grad(loss_of(y), x)[0], expected)


def test_frozen_layers_and_unused_results_get_no_gradient():
    def use(run):
        run.norm.weight.requires_grad_(False)
        first, _ = run(images())
        first.sum().backward()
        return [first]

    def heads(m, x):
        y = m.norm(m.a(x))
        first, second = m.b(y), m.up(y)
        return first.cumsum(0), second.cumsum(0)

    model = Net(heads)
    assert_same(model, use)
    assert model.up.weight.grad is model.norm.weight.grad is None and report().regions == 1


def changed_before_backward(change, run):
    y = run(x := images().requires_grad_())
    with torch.no_grad():
        for each in run.parameters():
            change(each)
    loss_of(y).backward()
    return [y, x.grad]


def copied_weights(m, x):
    filters = m.b.weight.transpose(2, 3).contiguous()
    return F.conv2d(F.conv2d(x, m.a.weight.clone()), filters, groups=2) * m.gain[:2].clone()


@pytest.mark.parametrize("layer", ["a", "norm", "b", "dense"])
def test_a_changed_weight_is_noticed(layer):
    model = Net(resnet)
    y = torch.compile(model, backend=backend)(images().requires_grad_())
    with torch.no_grad():
        getattr(model, layer).weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_weight_may_change_once_it_is_copied():
    assert_same(Net(copied_weights), partial(changed_before_backward, torch.Tensor.neg_))


@pytest.mark.parametrize("name", ["resnet", "unet", "signals", "volumes", "normed"])
def test_a_change_to_a_weights_data_reaches_the_gradients(name):
    function = WHOLE.get(name, lambda m, x: m.b(m.norm(m.a(x)).relu()))
    for change in (lambda w: w.data.neg_().add_(0.5), lambda w: setattr(w, "data", 0.5 - w)):
        assert_same(Net(function), partial(changed_before_backward, change))


def test_a_tied_weight_cannot_be_given_other_data():
    model = Net(lambda m, x: m.dense(m.a(x)[..., :4]) @ m.dense.weight)
    with pytest.raises(RuntimeError, match="given other"):
        run = torch.compile(model, backend=backend)
        changed_before_backward(lambda w: setattr(w, "data", -w), run)


def test_backward_lets_go_of_the_input():
    x = images()
    held, y = weakref.ref(x), torch.compile(Net(resnet), backend=backend)(x)
    del x
    y.sum().backward()
    assert held() is None


@pytest.mark.parametrize("layer", ["b", "dense"])  # the input of the second is a view
def test_hooks_see_features_and_their_gradients(layer):
    def use(run):
        seen = []
        getattr(run, layer).register_forward_hook(lambda module, args, y: seen.append(args[0]))
        run.a.weight.register_hook(lambda gradient: gradient * 2)
        y = run(images())
        seen[0].retain_grad()
        loss_of(y).backward()
        return [y, seen[0], seen[0].grad]

    assert_same(Net(resnet), use)
    assert report().lowered["conv2d"] == 2


def test_a_hook_inside_the_model():
    def hooked(m, x):
        y = m.a(x)
        z = m.b(y)
        y.register_hook(lambda gradient: gradient * 3)
        return z + y

    assert_same(Net(hooked), lambda run: train(run, images()))


def test_a_function_of_the_users_own():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, dy):
            return -dy

    assert_same(Net(lambda m, x: m.b(Reversed.apply(m.a(x)))), lambda run: train(run, images()))
    assert report().lowered["conv2d"] == 2


def test_a_gradient_penalty():
    def use(run):
        x = images().requires_grad_()
        (dx,) = torch.autograd.grad(run(x).tanh().sum(), x, create_graph=True)
        dx.square().sum().backward()
        return [dx, x.grad]

    assert_same(Net(resnet), use)


def test_other_kinds_of_derivative_are_left():
    def tangent(run):
        run.requires_grad_(False)
        with forward_ad.dual_level():
            return [forward_ad.unpack_dual(run(forward_ad.make_dual(images(), images()))).tangent]

    assert_same(Net(unet), lambda run: [run(images()), *tangent(run)])
    assert_same(Net(lambda m, x: torch.vmap(m.a)(x[:, None])), lambda run: train(run, images()))


def test_spectral_norm_called_twice():
    model = Net(resnet)
    nn.utils.parametrizations.spectral_norm(model.b)

    def use(run):
        outputs = [run(images()), run(images())]
        loss_of(outputs).backward()
        return outputs

    assert_same(model, use)


def test_checkpoints():
    def blocks(m, x):
        return checkpoint(lambda y: F.dropout(m.norm(m.b(y))).relu(), m.a(x), use_reentrant=False)

    assert_same(Net(blocks), lambda run: train(run, images()))
    assert report().lowered["conv2d"] == 2
    around = partial(checkpoint, use_reentrant=False)
    assert_same(Net(resnet), lambda run: train(partial(around, run), images()))


def test_a_whole_step_may_be_compiled():
    def step(m, x):
        loss = F.cross_entropy(resnet(m, x), torch.arange(len(x)))
        loss.backward()
        return loss

    assert_same(Net(step), lambda run: [run(images())])
    assert report().lowered["conv2d"] == 2


def test_threads_may_share_a_model():
    model, batches = Net(resnet).eval(), [images() for _ in range(16)]
    run = torch.compile(model, backend=backend)
    run(batches[0])
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, batches)), list(map(model, batches)))


def test_autocast():
    def use(run):
        with torch.autocast("cpu", torch.bfloat16):
            y = run(images(8).float())
        loss_of(y).backward()
        return [y]

    assert_same(Net(unet).float(), use, atol=0.2, rtol=0.03)
    assert report().regions == 1 and not left()


def test_the_report():
    torch.compile(Net(PARTLY["dropout"][0]), backend=backend, mode="max-autotune")(images())
    assert str(report()).splitlines() == [
        "Graphs: 1. Regions lowered: 2.",
        "Lowered to pycnn:",
        "     2 conv2d",
        "Left to PyTorch:",
        "     1 dropout: it draws random numbers",
    ]
    torch.compiler.reset()
    assert report().graphs == 0


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    group = "torch_dynamo_backends"
    assert EntryPoint("pycnn", project["entry-points"][group]["pycnn"], group).load() is backend
