"""Lines of ordinary PyTorch code, run under both libraries. The last expression is compared."""

import warnings
from copy import deepcopy
from functools import partial

import numpy as np
import pytest

import pycnn
from pycnn.backends import default_device

torch = pytest.importorskip("torch")

SNIPPETS = """
T([np.float32(1), 2]), T([np.float64(1), 2.0]), T([T(1.0), T(2.0)]), T([np.zeros(2)]), T([[]])
lib.arange(0, 1, 0.1), lib.arange(T(3)), lib.full((1,), 2**60 + 1), lib.full([2], T(3.0))
i.new_full((2,), 3.5), lib.ones_like(i, dtype=None), lib.zeros(size=(2,))
lib.zeros_like(m.t()).stride(), m.t().double().stride(), x.permute(0, 2, 3, 1).stride()
a = np.zeros(3); lib.as_tensor(a).add_(1); T(a)
x.std(False), x.var(True), x.std(1, False), x.std(1, True, True), x.var(1, correction=2)
G(lambda a: a / (a.std(1, keepdim=True) + 1e-5), m * 0), G(lambda a: a.norm(0.5), m.relu())
x.norm(dim=1), x.norm(1, (2, 3)), x.norm(inf, 1), x.norm(-inf), T([nan, 0, 2]).norm(0)
h = T([600.0, 0]).half(); h.norm(), h.std(), h.norm(3), h.logsumexp(0), h.sum(dtype=lib.float32)
F.cross_entropy(m.half(), y), F.mse_loss(m.half(), m), F.l1_loss(m.half(), m.half() * 2)
T([0.1]).half() == 0.1, T([200], dtype=lib.uint8) > -1, T([2**53 + 1]) == 2**53, i * (2**53 + 1)
i**2, i**0, 2 ** i.abs(), T([-inf, 4]) ** 0.5, T([-inf, 4]).rsqrt(), T([nan, 2.5]).round()
T([3, -1, 0, 2]) ** T([39, -3, -1, 70]), lib.arange(0, 5, 1.5, dtype=lib.int64)
T([-(2**63), 0]).min(), (m > 0).min(1).values, i.byte().any(), m.floor(), m.ceil()
G(lambda a: a.clamp(0, 1), T([nan, 0, 1, 2])), G(lambda a, b: a.clamp(b, b + 1), m, m[0])
F.relu6(i * 3), i.masked_fill(i > 0, 2.5), lib.clamp(i, -1.5, 1.5), m.lerp(m * 2, 0.7)
m.addcmul_(m, m, value=2).addcdiv_(m, m + 9).pow_(2).sqrt_().lerp_(m * 3, 0.25)
m[T([1, 0, 1], dtype=lib.uint8)], x[:, x[0, :, :, 0] > 0], m[m[:, 0] > 0, 1:], m[True]
m[[[0, 1], [1, 0]]], m[[T(0), T(1)]], m[(0, 1), (1, 2)], m[T(1) : T(3)], m[[]]
G(lambda a: a[[0, 0, 1], :, [1, 1, -2]], x), G(lambda a: a[T([[0], [1]]), T([[0, 2]])], x)
G(lambda a: a[lib.arange(3), y], m), G(lambda a: a.gather(0, T([[0, 0], [0, 2]])), m)
(x * 9).short()[[1, 0]], (x > 0)[:, [1]], (x > 0).byte()[[1]], m.nonzero()
m[T(1)].zero_(); m[[2]].zero_(); m[[0, 0]] += 1; m[:, [1, 3]] = T([5.0, 6]); m
m[0], m[1] = m[1], m[0]; m[2] = T([[1.0, 2, 3, 4]]); i[0] = 2.7; i[i < 0] = 1.5; m, i
m.t().reshape(-1).zero_(); m.t().contiguous().zero_(); m.repeat(1, 1).zero_(); m
b = m > 0; c = b; c &= m < 1; c |= m < -1; d = m; d **= 2; b, m
F.dropout2d(x, 0.0).add_(1); F.pad(x, (0, 0)).add_(1); x
lib.zeros(3, 4).scatter_(1, y[:, None], 1), G(lambda a, b: a.scatter(1, y[:, None], b), m, m[:, :1])
G(lambda a, b: a.index_add(0, T([0, 0]), b), m, m[:2]), m[0].scatter_add(0, T([0, 0]), m[1])
G(lambda a, b: a.scatter_add(1, y[:, None], b), m, m[:, :1]), i.int().index_add(0, y, y.int())
x[[1, 0]] = x * 1; x[:, [2, 0], 1:, [0, -1]] = 5; x.view(2, -1)[:, [7, 31]] = m[0, :2]; x
m.t().index_add_(0, y, x[0, 0, :3, :3], alpha=2); m[1:].scatter_add_(1, y[:2, None], m * 1); m
h = w * m.requires_grad_(); w.data.scatter_(1, y[:, None], 9.0); w.data[[1]] = 3; grad(h.sum(), m)
G(lambda a: a.topk(2, 2)[0], x), x.view(-1).topk(7), x.view(2, -1).topk(3, 1, False), m.topk(0)
G(lambda a: a.flip(1, 3).roll((1, 2), (2, 3)).repeat(2, 2, 1, 3), x), i.repeat(2, 0), y.tile(2)
G(lambda a: lib.stack(a.unbind()[::-1]) + a, x), G(lambda a: lib.cat(a.split(2, 1)[::-1], 1), x)
G(lambda a: a[1:] * a[:-1] + a[:2] + a[0] + a.sum(0), m), G(lambda a: a[:, ::2] * a[:, 1::2], m)
a, b = w.chunk(2, 1); (g,) = grad((a * b * a).sum(), w, create_graph=True); grad(g[1:].norm(), w)
(g,) = grad((w[1:] * w[:2]).sum() + w.norm(), w, create_graph=True); grad((g * m).sum(), w)
f = x.view(2, -1); f.mul_(x.neg().view(2, -1)).sub_(f[0, 0] * 1).clamp_(-1, 0.5); x, F.one_hot(y)
lib.cat([T([]), m]), m[:0].chunk(2), x[:1, :1].squeeze((0, 1)), x.unflatten(2, (2, -1))
[G(lambda a: F.pad(a, (1, 2, 2, 1), mode), x) for mode in ("reflect", "replicate", "circular")]
[G(lambda a: F.pad(a, pads, "circular"), x) for pads in [(-1, 4, 2, -1), (-1, -1, -2, 1)]]
G(lambda a: a.logsumexp(1), m[:, :0]), m[:0].logsumexp(1), m[:0].logsumexp((0, 1), True)
n = lib.nn.BatchNorm2d(3); a = G(n, x[:0]); a, n.weight.grad, [*n.state_dict().values()]
G(lib.nn.BatchNorm1d(3), x[:, :, 0, :0]), G(lib.nn.BatchNorm1d(4).eval(), m[:0])
F.gelu(T([inf, -inf]).double()), F.gelu(T([inf])), F.gelu(T([inf, 3e38]), approximate="tanh")
h = w * 2; h.retain_grad(); h.mul_(3); (h * h).sum().backward(); h.grad, w.grad
s = []; h = -w; h.register_hook(s.append); w.register_hook(lambda g: -g); h.backward(m); s, w.grad
h = w * 2; h.register_hook(lambda g: g * 0).remove(); h.backward(m); w.grad
t = w.t(); (t * t).sum().backward(); (t * t).sum().backward(); w.grad
h = w / m; h += 1; g = w.max(1).values; g *= 2; (h.sum() + g.sum()).backward(); w.grad
h = w * 1; loss = F.cross_entropy(h, y); h.zero_(); loss.backward(); w.grad
h = w * 1; h.data = h.data.sign(); (h * m).sum().backward(); h, w.grad
m.requires_grad_(); (w * m).sum().backward(inputs=[m]); w.grad, m.grad
h = w.exp(); g = lib.autograd.grad((h * h).sum(), h); h.sum().backward(); g, w.grad
(w**3).sum().backward(create_graph=True); g = w.grad; w.grad = None; g.sum().backward(); w.grad
v = lib.no_grad()(w.t)(); (v * v).sum().backward(); v.requires_grad, v.is_leaf, v.grad, w.grad
v = m[0]; m.requires_grad_(); v.requires_grad, (v * 2).requires_grad, v.detach().requires_grad
h = -w; h.register_hook(lambda g: g * 9); grad(h, h, m), grad(h, [h, w], m)
h = -w; h.register_hook(lambda g: g * 9); h.backward(m, inputs=[h, w]); h.grad, w.grad
h = -w; h.retain_grad(); grad(h, w, m); g = h.grad; h.backward(m); g, h.grad
h = w * m.requires_grad_(); w.data -= 1; w.data[0].zero_(); w.data[w > 0] = 2; grad(h.sum(), m)
h = w.sigmoid(); a = h.detach().numpy(); h.data.mul_(0.5); grad(h.sum(), w)
h = F.linear(m.requires_grad_(), w); w.data.neg_(); grad(h.sum(), m)
h = F.linear(m.requires_grad_(), w); w.data = -w.data; grad(h.sum(), m)
k = x.clone(); h = F.conv2d(x.requires_grad_(), k); k.data = -k; grad(h.sum(), x)
k = x[0].clone(); h = F.conv1d(a := x[1].requires_grad_(), k); k.data.neg_(); grad(h.sum(), a)
k = x[None] * 1; h = F.conv3d(a := (k * 1).requires_grad_(), k); k.data = -k; grad(h.sum(), a)
p = lib.nn.Parameter(m); a, b = deepcopy([p, p.data[0]]); b.zero_(); a
w.backward(m); del w.grad; w.grad, +m, i[0].int().sum_to_size(()), i.int().sum_to_size(4)
F.dropout(lib.full((99,), inf)).isnan().any(), F.dropout(T([inf, 1]), 1.0), G(F.elu, T([nan]))
G(lambda a: F.cross_entropy(a, T([[0.5, 0, 0.5]])), T([[0, -inf, 1]]))
G(lambda a: F.cross_entropy(a, T([-100, -100, 0])), T([[-inf, -inf], [-inf, 0], [1, 2]]))
a = T([inf, -inf] * 3); t = T([0, 0, 0.5, 0.5, 1, 1]); bce(a, t), bce(a, t, pos_weight=T(2.0))
"""


def gradients(function, *inputs):
    inputs = [x.detach().clone().requires_grad_() for x in inputs]
    y = function(*inputs)
    (y * y.detach().abs().clamp(1, 2)).sum().backward()
    return y, [x.grad for x in inputs]


def evaluate(library, snippet):
    rng, T = np.random.default_rng(0), library.tensor
    x, m, w = (T(rng.standard_normal(shape, "f")) for shape in ((2, 3, 4, 5), (3, 4), (3, 4)))
    names = {"x": x, "m": m, "w": w.requires_grad_(), "i": T([3, -7, 0, 2]), "y": T([0, 3, 1])}
    names |= {"lib": library, "F": library.nn.functional, "T": T, "G": gradients}
    names |= {"np": np, "nan": np.nan, "inf": np.inf, "deepcopy": deepcopy}
    bce = partial(names["F"].binary_cross_entropy_with_logits, reduction="none")
    names |= {"grad": library.autograd.grad, "bce": bce}
    statements, _, expression = snippet.rpartition("; ")
    with warnings.catch_warnings(action="ignore" if library is torch else "error"):
        exec(statements, names)
        return eval(expression, names)


def assert_same(got, expected):
    if isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif not isinstance(expected, torch.Tensor):
        assert got == expected
    elif expected.is_floating_point():
        rtol = 2e-3 if expected.dtype == torch.float16 else 2e-5
        np.testing.assert_allclose(got.numpy(), expected.detach().numpy(), rtol, 1e-6, strict=True)
    else:
        np.testing.assert_array_equal(got.numpy(), expected.numpy(), strict=True)


@pytest.mark.parametrize("snippet", SNIPPETS.strip().splitlines())
def test_snippet_matches_torch(snippet):
    assert_same(evaluate(pycnn, snippet), evaluate(torch, snippet))


@pytest.mark.parametrize("snippet", [each for each in SNIPPETS.splitlines() if "-inf]" in each])
def test_infinities_match_torch_on_each_device(snippet, device):
    with default_device(device):
        assert_same(evaluate(pycnn, snippet), evaluate(torch, snippet))
