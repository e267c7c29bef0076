"""What model code does to modules, and overrides in them, under both libraries."""

import copy
from collections import OrderedDict

import pytest
from frontend_helpers import COPIERS, as_in_torch, assert_close, assert_same_state, small_net
from peers import optional

import pycnn
from pycnn import nn

torch = optional("torch")


def ramp(m, *shape):
    count = m.empty(shape).numel()
    return (m.arange(count).float() * 0.37 - count / 7).tanh().reshape(shape)


def filled(m, module):
    with m.no_grad():
        for parameter in module.parameters():
            parameter.copy_(ramp(m, *parameter.shape))
    return module


def names(module):
    walks = module.named_parameters, module.named_buffers, module.named_modules
    return [list(module.state_dict()), *([name for name, _ in walk()] for walk in walks)]


@as_in_torch
def test_members_come_in_the_order_of_their_registration(m):
    net = m.nn.Module()
    net.late = net.scale = None
    net.register_parameter("reserved", None)
    net.first, net.shift = m.nn.Linear(1, 1), m.nn.Parameter(m.ones(1))
    net.late, net.scale = m.nn.BatchNorm1d(1), m.nn.Parameter(m.ones(1))
    net.reserved = net.tied = net.first.weight
    net.register_buffer("frozen", m.nn.Parameter(m.ones(1)))
    net.register_buffer("passing", m.ones(1), persistent=False)
    net.passing = m.zeros(1)
    yield names(net), [name for name, _ in net.named_parameters(remove_duplicate=False)]
    net.first = net.shift = None
    net.passing = m.nn.Parameter(m.ones(1))
    del net.frozen
    net.frozen = m.ones(1)
    net._modules["direct"] = m.nn.Linear(1, 1)
    yield names(net), net.direct.in_features, net.first
    net.late.owner = net
    yield [name for name, _ in net.named_parameters()]


@as_in_torch
def test_misuse_is_refused(m):
    net = m.nn.Sequential(m.nn.BatchNorm1d(1))
    for misuse in (
        lambda: setattr(net[0], "weight", 1.0),
        lambda: setattr(net[0], "running_mean", [0.0]),
        lambda: setattr(net, "0", m.relu),
        lambda: net.register_buffer("training", m.ones(1)),
        lambda: net.register_parameter("a", m.ones(1)),
        lambda: net.add_module("a.b", m.nn.ReLU()),
        lambda: net.train("cpu"),
        lambda: net.to(m.int64),
        lambda: m.nn.Module()(1),
        lambda: net.get_parameter("0.running_var"),
    ):
        with pytest.raises(Exception) as caught:
            misuse()
        yield caught.type


@pytest.mark.parametrize("kind", ["module", "tensor", "parameter"])
def test_pytorchs_members_are_refused(kind):
    made = {"module": torch.nn.ReLU(), "tensor": torch.ones(1)}
    foreign, net = made.get(kind, torch.nn.Linear(1, 1).bias), nn.Linear(1, 1)
    for put in (net.__setattr__, net.add_module, net.register_buffer, net.register_parameter):
        with pytest.raises(TypeError, match="is PyTorch's"):
            put("member", foreign)
    with pytest.raises(TypeError, match="is PyTorch's"):
        nn.Sequential(foreign)


@as_in_torch
def test_layers_are_built_through_reset_parameters(m):
    for name, sizes, attribute in (
        ("Linear", (2, 3), "out_features"),
        ("Conv2d", (2, 3, 1), "out_channels"),
        ("ConvTranspose2d", (2, 3, 1), "out_channels"),
        ("BatchNorm2d", (3,), "num_features"),
    ):

        class Custom(getattr(m.nn, name)):
            def reset_parameters(self, size=attribute):
                m.nn.init.constant_(self.weight, getattr(self, size))
                m.nn.init.ones_(self.bias)

        yield Custom(*sizes).state_dict()


@as_in_torch
def test_resetting_batch_norm_leaves_what_a_subclass_added(m):
    norm = m.nn.BatchNorm2d(2)
    norm.register_buffer("mask", m.ones(2))
    norm.gate = filled(m, m.nn.Linear(2, 2))
    norm(ramp(m, 2, 2, 2, 2))
    norm.reset_parameters()
    yield norm.state_dict()
    norm.num_batches_tracked, norm._check_input_dim = None, lambda input: None
    yield norm(ramp(m, 4, 2)), norm.running_mean


@as_in_torch
def test_convolution_goes_through_conv_forward(m):
    class Centred(m.nn.Conv2d):
        def _conv_forward(self, input, weight, bias):
            return super()._conv_forward(input, weight - weight.mean((1, 2, 3), True), bias)

    layer = filled(m, Centred(2, 3, 3, padding="valid"))
    (y := layer(ramp(m, 1, 2, 4, 4))).square().sum().backward()
    yield y, layer.weight.grad, layer.padding, layer.padding_mode, layer.transposed
    up = filled(m, m.nn.ConvTranspose2d(2, 1, 3, 3, 1))
    yield up(ramp(m, 1, 2, 2, 2), output_size=(1, 1, 5, 6))


def test_a_padding_mode_is_read_whenever_it_is_set():
    layer = nn.Conv2d(1, 1, 3, padding=1)
    layer.padding_mode = "circular"
    assert layer(pycnn.ones(1, 1, 3, 3)).std() < 1e-6
    layer.padding_mode = "mirror"
    with pytest.raises(ValueError, match="padding_mode"):
        layer(pycnn.ones(1, 1, 3, 3))


@as_in_torch
def test_submodules_save_and_load_themselves(m):
    class Renamed(m.nn.Linear):
        _version, label = 3, None

        def state_dict(self, *args, **options):
            state = super().state_dict(*args, **options)
            state[options["prefix"] + "offset"] = state.pop(options["prefix"] + "bias")
            return state

        def _load_from_state_dict(self, state, prefix, metadata, *args):
            state[prefix + "bias"] = state.pop(prefix + "offset") * metadata["version"]
            super()._load_from_state_dict(state, prefix, metadata, *args)

        def get_extra_state(self):
            return {"label": self.label}

        def set_extra_state(self, state):
            self.label = state["label"]

    first, second = (m.nn.Sequential(Renamed(1, 2), m.nn.BatchNorm1d(2)) for _ in range(2))
    filled(m, first)[0].label = "first"
    yield (state := first.state_dict()), list(second.load_state_dict(state)), second.state_dict()
    del state["1.num_batches_tracked"]
    yield list(second.load_state_dict(state, strict=False))
    yield first.state_dict(prefix="net.", keep_vars=True)["net.0.weight"] is first[0].weight


@as_in_torch
def test_state_hooks_and_assignment(m):
    net, seen = m.nn.Sequential(filled(m, m.nn.Linear(1, 1))), []
    net[0].register_state_dict_pre_hook(lambda module, prefix, keep: seen.append(prefix))
    net[0].register_state_dict_post_hook(lambda _, state, at, __: state.update({at + "x": 1}))
    net[0].register_load_state_dict_pre_hook(lambda _, state, at, *rest: state.pop(at + "x"))
    net.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    yield net.state_dict(), seen
    net.load_state_dict({"0.x": 1, "0.bias": (bias := m.ones(1).double())}, assign=True)
    bias.mul_(3)
    yield net[0].bias, net[0].bias.requires_grad, net[0].bias.dtype == m.float64


@as_in_torch
def test_conversions_go_through_apply(m):
    class Anchored(m.nn.BatchNorm1d):
        def _apply(self, fn):
            self.anchors = fn(self.anchors)
            return super()._apply(fn)

    for convert in (lambda net: net.double(), lambda net: net.to("cpu", m.float64)):
        layer = Anchored(2)
        layer.anchors, mean = m.ones(2), layer.running_mean
        convert(m.nn.Sequential(layer))
        tensors = layer.anchors, layer.weight, layer.running_mean, layer.num_batches_tracked, mean
        yield [each.dtype == m.float64 for each in tensors]


@as_in_torch
def test_forward_hooks(m):
    layer, x = filled(m, m.nn.Linear(2, 2)), ramp(m, 1, 2)
    layer._hooks = layer._walk = layer._members = []  # names that are free to use
    layer.register_forward_pre_hook(lambda _, args: args[0] * 2)
    layer.register_forward_hook(lambda _, args, y: y + args[0])
    with layer.register_forward_hook(lambda _, args, y: y * y, prepend=True):
        yield layer(x), copy.deepcopy(layer)(x)
    layer.register_forward_pre_hook(
        lambda _, args, options: ((options["x"] + 1,), {}), prepend=True, with_kwargs=True
    )
    layer.register_forward_hook(lambda _, args, options, y: (y, options), with_kwargs=True)
    yield layer(x=x)


@as_in_torch
def test_containers(m):
    class Twice(m.nn.Sequential):
        def forward(self, x):
            return super().forward(super().forward(x))

    chain = Twice(OrderedDict(a=filled(m, m.nn.Linear(2, 2)), b=m.nn.Tanh(), c=m.nn.ReLU()))
    yield chain[:2](ramp(m, 1, 2))
    del chain[1]
    chain.insert(0, m.nn.BatchNorm1d(2)).add_module("2", None)
    yield names(chain), len(chain), names(chain[:2] + chain[:1])
    layers = m.nn.ModuleList([None, m.nn.Linear(1, 1)])
    layers += [m.nn.BatchNorm1d(1)]
    yield names(layers), layers[0], layers.pop(1).in_features, names(layers)
    heads = m.nn.ModuleDict([("b", m.nn.Linear(1, 1)), ("a", None)])
    yield names(heads), list(heads.keys()), "a" in heads


@as_in_torch
def test_printing_and_attributes(m):
    class Described(m.nn.Sequential):
        def extra_repr(self):
            return "one\ntwo"

    layers = m.nn.Conv2d(2, 4, 3, 2, 1, 2, 2, False), m.nn.Linear(1, 2), m.nn.BatchNorm2d(2)
    yield repr(Described(m.nn.Sequential(*layers), m.nn.Identity(3, unused=True)))
    yield m.nn.ZeroPad2d(1).padding, m.nn.MaxUnpool2d(2).stride, m.nn.MaxPool2d(2).stride
    loss = m.nn.CrossEntropyLoss()
    loss.weight = m.ones(2)
    yield loss.double().weight.dtype == m.float64, names(loss)


@pytest.mark.parametrize("clone", COPIERS)
def test_a_copy_keeps_ties_and_shares_nothing(clone, device):
    net = nn.Sequential(small_net(nn), nn.Linear(4, 4), nn.Linear(4, 4)).to(device).eval()
    net[2].weight = net[1].weight
    twin, x = clone(net), ramp(pycnn, 1, 3, 8, 8).to(device)
    assert_same_state(twin, net, 0)
    assert twin[2].weight is twin[1].weight and isinstance(twin[1].weight, nn.Parameter)
    assert_close(twin(x), net(x), 0)
    nn.init.zeros_(twin[1].weight)
    assert net[1].weight.abs().sum() > 0
