"""Each op's values, types and gradients beside PyTorch's. A case is written once for both."""

import numpy as np
import pytest
from frontend_helpers import assert_close

import pycnn
import pycnn.nn.functional

torch = pytest.importorskip("torch")

IMAGES, ROWS, CUBE = (2, 6, 7, 5), (4, 6), (3, 4, 5)


def labels(m, *shape, classes=6):
    return m.tensor(np.random.default_rng(2).integers(0, classes, shape))


def in_place(m, F, a, b):
    y = a * 2
    y += b
    y *= b
    y[1:, ::2] = a[0, :3]
    y[0] -= 1
    return F.relu(y.sub_(a, alpha=2).div_(4), inplace=True)


def masked(x):
    y = (x * 2).permute(1, 0, 2, 3)  # nothing else holds the product, so this copy may change
    y[y > 1] = -1
    y[0, 0] = 3
    return y.masked_fill(y < 0, 7)


def assigned(m, F, x, row):
    y = x * 2
    y[y > 1] *= 3
    y[m.arange(2), labels(m, 2)] = row
    y[1, ::2, [0, 3]] = 4
    return y


def unpooled(m, F, x):
    values, indices = F.max_pool2d(x, 2, return_indices=True)
    return F.max_unpool2d(values, indices, 2, output_size=(7, 5))


def batch_normed(m, F, x, w, b, training):
    mean, var = m.linspace(-1, 1, 6), m.linspace(0.5, 2, 6)
    return F.batch_norm(x, mean, var, w, b, training, 0.3, 1e-3), mean, var


CASES = {  # a function of (the library, its functional module, *inputs), then the inputs' shapes
    "broadcast": (lambda m, F, a, b: (a + b, b - a, a * b, a / b.exp()), IMAGES, (6, 1, 5)),
    "broadcast_both": (lambda m, F, a, b: a * b, (3, 1, 2, 1, 5), (4, 1, 6, 1)),
    "scalars": (lambda m, F, a, b: (1 - a, 2 / a, a * b, np.float32(3) * a, 2**a), ROWS, ()),
    "powers": (lambda m, F, a: (a**2, a**3, a**0, a.abs() ** 0.5, a.square()), ROWS),
    "unary": (lambda m, F, a: (-a, a.sign(), a.abs().log(), a.abs().sqrt(), m.tanh(a)), CUBE),
    "ties": (lambda m, F, a: (m.maximum(a, a.relu()), a.relu().clamp(0, 1), a.sign().max()), ROWS),
    "comparisons": (
        lambda m, F, a, b: (a < b, a >= 0, (a > 0) & ~(b > 0), (a == a) ^ (a != b), (a <= b).sum()),
        ROWS,
        (6,),
    ),
    "tests": (lambda m, F, a: (a.log().isnan(), a.log().isfinite().all(1), (a > 1).any()), ROWS),
    "pairs": (lambda m, F, a, b: (m.max(a, b), m.min(a, b), (a > b).type(m.float)), ROWS, ROWS),
    "where": (lambda m, F, a, b: (m.where(a > 0, a, b), m.where(a > 0, 1.0, b)), ROWS, (6,)),
    "in_place": (in_place, ROWS, (6,)),
    "sums": (
        lambda m, F, x: (x.sum(), x.sum(1), x.mean((0, 2)), x.sum((1, 3), True), x.mean(-1)),
        IMAGES,
    ),
    "sums_of_five": (lambda m, F, x: (x.sum(2), x.mean((0, 4))), (2, 3, 4, 5, 2)),
    "spreads": (lambda m, F, x: (x.var(), x.std(1, keepdim=True), x.norm(), x.norm(1, 2)), IMAGES),
    "extremes": (lambda m, F, x: (*x.max(1), *x.min(2, True), x.amax((0, 3)), x.min()), IMAGES),
    "arg_extremes": (lambda m, F, x: (x.argmax(), x.argmax(1), x.argmin(-1, True)), IMAGES),
    "reshapes": (
        lambda m, F, x: (x.reshape(-1, 5), x.view(2, 6, 5, 7), x.reshape(4, 3, 7, 5), x.flatten(2)),
        IMAGES,
    ),
    "to_four": (lambda m, F, x: (x.unsqueeze(0), x.unsqueeze(1).squeeze(), x[None, ..., 1]), CUBE),
    "permutes": (lambda m, F, x: (x.permute(0, 2, 3, 1), x.transpose(1, -1), x[0, 0].T), IMAGES),
    "slices": (
        lambda m, F, x: (x[1], x[:, 1:5:2], x[..., -1], x[-1, 2, 3, 4], x[:, :, 9:], x[:, None, 2]),
        IMAGES,
    ),
    "rows": (
        lambda m, F, x: (x[[1, 0, -1]], x[labels(m, 2, 3, classes=2)], x[m.tensor(1)]),
        IMAGES,
    ),
    "rows_of_integers": (lambda m, F, x: ((x * 9).long()[np.array([3, 1])], (x > 0)[[2]]), ROWS),
    "rows_of_bytes": (lambda m, F, x: (x > 0).to(m.uint8)[[2, 0]], CUBE),
    "lists": (
        lambda m, F, x: (x[:, [0, -1, 0]], x[range(2), labels(m, 2)], x[m.tensor(1), m.tensor(2)]),
        IMAGES,
    ),
    "any_index": (
        lambda m, F, x: (
            x[0, :, [1, 1]],
            x[[1], :, [2, 3]],
            x[..., None, x[0, 0, 0] > 0],
            x[[], 1],
        ),
        IMAGES,
    ),
    "any_assignment": (assigned, IMAGES, (5,)),
    "masks": (lambda m, F, x: (x[x > 0], x[x[:, :, 0, 0] > 0], x[x > 9], masked(x)), IMAGES),
    "gather": (
        lambda m, F, x: (x.gather(1, labels(m, 2, 9, 7, 5)), x[0].gather(0, labels(m, 1, 7, 5))),
        IMAGES,
    ),
    "ranks": (lambda m, F, x: (*x.topk(2, 1), *x.sort(), x.argsort(2, True)), IMAGES),
    "flip": (lambda m, F, x: (x.flip(3), m.flip(x, [0, 1]), (x > 0).flip(2)), IMAGES),
    "repeat": (lambda m, F, x: (x.repeat(2, 1, 3, 1), x.repeat(1, 0, 1), *x.unbind(1)), CUBE),
    "round": (
        lambda m, F, x: (x.mul(3).round(), m.arange(-3, 3, 0.5).round(), (x * 1e8).round()),
        ROWS,
    ),
    "one_hot": (lambda m, F, x: (F.one_hot(labels(m, 2, 3, 4), 7), F.one_hot(x.argmax(1))), ROWS),
    "smooth": (
        lambda m, F, x: (F.silu(x * 2, True), F.elu(x * 50, 2, True), x.exp().rsqrt()),
        ROWS,
    ),
    "division": (
        lambda m, F, a, b: (
            *(
                a % b,
                a % -0.3,
                2 % b.detach(),
                a.fmod(b),
                a.detach() // b.detach(),
                2 // b.detach(),
            ),
            *(m.div(a, b, rounding_mode=mode) for mode in ("trunc", "floor")),
            *(a.detach() // 0, a.trunc(), a.erf(), a.expm1(), a.abs().log1p(), a.abs().log10()),
        ),
        ROWS,
        (6,),
    ),
    "whole_division": (
        lambda m, F: [
            y
            for a in (m.arange(-7, 8), m.arange(-7, 8).to(m.int8), m.arange(9).to(m.uint8))
            for b in (3, m.tensor([[-2], [5]]))
            for y in (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"))
        ],
    ),
    "pool_indices": (
        lambda m, F, x: (
            *F.max_pool3d(x, 2, (1, 2, 1), 1, return_indices=True),
            *F.adaptive_max_pool3d(x[0], 3, True),
            *F.max_pool1d(x[0, 0], 2, return_indices=True),
        ),
        (2, 3, 4, 5, 6),
    ),
    "reduced_losses": (
        lambda m, F, x, t: (
            F.kl_div(x, t.softmax(1), reduction="batchmean"),
            F.smooth_l1_loss(x, t, beta=0),
            F.binary_cross_entropy(x.sigmoid(), t.sigmoid(), m.linspace(1, 2, 6), reduction="sum"),
        ),
        ROWS,
        ROWS,
    ),
    "spellings": (
        lambda m, F, x: (x.sum(axis=1, keepdims=True), m.concat([x, x], axis=-1), x.argmax(axis=0)),
        CUBE,
    ),
    "rearranged": (
        lambda m, F, x: (
            *(x.movedim((0, 1), (2, 0)), x.roll((1, -7), (0, 2)), x.roll(2), x.tile(2, 1)),
            *(x.repeat_interleave(2, 1), x.repeat_interleave(m.tensor([2, 0, 1]), 0), x.diff(2, 1)),
            *m.meshgrid(x[0, 0], x[1, :, 0], x[:, 0, 0], indexing="xy"),
        ),
        CUBE,
    ),
    "einsum": (
        lambda m, F, a, b: (
            m.einsum("bij,bkj->bik", a, a),
            m.einsum("b...j,ic->c...", a, b),
            m.einsum("...ij,ik", a, b),
            m.einsum("bii->i", a[:, :, :4]),
            m.einsum("bij,ik,ik,i->jb", a, b, b[:1], b[:, 0]),
            m.einsum("ik,jk", (b * 9).long(), (b * 5).long()),
        ),
        CUBE,
        ROWS,
    ),
    "expand": (lambda m, F, x: x.expand(2, -1, 3, 4), (5, 1, 4)),
    "cat": (lambda m, F, a, b: m.cat([a, b, a], 1), IMAGES, (2, 3, 7, 5)),
    "stack": (lambda m, F, a, b: (m.stack([a, b]), m.stack([a, b], -1)), CUBE, CUBE),
    "split": (lambda m, F, x: (*x.split(4, 1), *x.split([2, 5], 2), *x.chunk(2, 3), *x), IMAGES),
    "pad": (lambda m, F, x: (F.pad(x, (1, 2, 0, 3), value=2.0), F.pad(x, (-1, 2, 1, -2))), IMAGES),
    "matmul": (lambda m, F, a, b: (a @ b, a[0] @ b, a @ b[:, 0], a[0] @ a[1]), ROWS, (6, 3)),
    "matmul_images": (lambda m, F, a, b: a @ b, IMAGES, (5, 3)),
    "matmul_batched": (lambda m, F, a, b: a @ b, IMAGES, (6, 5, 3)),
    "matmul_empty": (lambda m, F, a, b: a @ b, (3, 0), (0, 2)),
    "linear": (
        lambda m, F, x, w, b: (F.linear(x, w, b), F.linear(x[0, 0, 0], w)),
        IMAGES,
        (3, 5),
        (3,),
    ),
    "only_bias": (
        lambda m, F, x, w, b: F.conv2d(x.detach(), w.detach(), b),
        IMAGES,
        (3, 6, 2, 2),
        (3,),
    ),
    "conv2d": (
        lambda m, F, *t: F.conv2d(*t, (2, 1), (1, 2), (1, 2), 2),
        IMAGES,
        (4, 3, 3, 2),
        (4,),
    ),
    "conv2d_one_image": (lambda m, F, *t: F.conv2d(*t, padding="valid"), CUBE, (4, 3, 3, 3)),
    "conv_transpose2d": (
        lambda m, F, *t: F.conv_transpose2d(*t, (2, 1), (1, 0), (1, 1), 2, (1, 2)),
        IMAGES,
        (6, 2, 3, 2),
        (4,),
    ),
    "max_pool2d": (lambda m, F, x: F.max_pool2d(x, (3, 2), 2, 1, (1, 2), True, True), IMAGES),
    "max_unpool2d": (unpooled, (2, 6, 7, 5)),
    "avg_pool2d": (
        lambda m, F, x: (
            F.avg_pool2d(x, 3, 2, 1, True),
            F.avg_pool2d(x, 3, 2, 1, True, False),
            F.avg_pool2d(x, 2, divisor_override=3),
        ),
        IMAGES,
    ),
    "adaptive": (
        lambda m, F, x: (F.adaptive_avg_pool2d(x, (3, None)), *F.adaptive_max_pool2d(x, 3, True)),
        IMAGES,
    ),
    "activations": (
        lambda m, F, x: (
            F.relu6(x * 4),
            F.leaky_relu(x, 0.2),
            F.gelu(x),
            F.gelu(x, approximate="tanh"),
        ),
        IMAGES,
    ),
    "softmax": (lambda m, F, x: (F.softmax(x, 1), F.softmax(x, 2), F.log_softmax(x, -1)), IMAGES),
    "batch_norm": (lambda *t: batch_normed(*t, True), IMAGES, (6,), (6,)),
    "batch_norm_frozen": (lambda *t: batch_normed(*t, False), ROWS, (6,), (6,)),
    "batch_norm_bare": (lambda m, F, x: batch_normed(m, F, x, None, None, True), (3, 6, 4)),
    "local_response_norm": (lambda m, F, x: F.local_response_norm(x, 3, 0.3, 0.6, 2), IMAGES),
    "cross_entropy": (
        lambda m, F, x: [
            F.cross_entropy(
                x,
                labels(m, 4),
                m.linspace(1, 2, 6),
                ignore_index=1,
                reduction=r,
                label_smoothing=0.2,
            )
            for r in ("mean", "sum", "none")
        ],
        ROWS,
    ),
    "cross_entropy_ranks": (
        lambda m, F, x: (
            F.cross_entropy(x, labels(m, 2, 7, 5), reduction="none"),
            F.cross_entropy(x[..., 0], labels(m, 2, 7), reduction="none"),
            F.cross_entropy(x[0, :, 0, 0], labels(m), reduction="none"),
        ),
        IMAGES,
    ),
    "cross_entropy_soft": (
        lambda m, F, x, p: F.cross_entropy(
            x, p.softmax(1), m.linspace(1, 2, 6), label_smoothing=0.1
        ),
        IMAGES,
        IMAGES,
    ),
    "nll_loss": (lambda m, F, x: F.nll_loss(x, labels(m, 4), m.linspace(1, 2, 6)), ROWS),
    "regression": (
        lambda m, F, a, b: (F.mse_loss(a, b), F.l1_loss(a, b, reduction="sum")),
        ROWS,
        ROWS,
    ),
    "binary": (
        lambda m, F, x, t: F.binary_cross_entropy_with_logits(
            x, t.sigmoid(), m.linspace(1, 2, 6), pos_weight=m.linspace(3, 0, 6)
        ),
        ROWS,
        ROWS,
    ),
}


def outputs_and_gradients(library, function, arrays):
    inputs = [library.tensor(array, requires_grad=True) for array in arrays]
    results = function(library, library.nn.functional, *inputs)
    results = list(results) if isinstance(results, tuple | list) else [results]
    rng = np.random.default_rng(1)
    terms = [
        (y * library.tensor(np.asarray(rng.standard_normal(tuple(y.shape)), np.float32))).sum()
        for y in results
        if y.requires_grad
    ]
    if terms:
        sum(terms).backward()
    return results + [x.grad for x in inputs]


@pytest.mark.parametrize("case", CASES)
def test_op_matches_torch(case, rng):
    function, *shapes = CASES[case]
    arrays = [np.asarray(rng.standard_normal(shape), np.float32) for shape in shapes]
    ours, theirs = (outputs_and_gradients(library, function, arrays) for library in (pycnn, torch))
    for got, expected in zip(ours, theirs, strict=True):
        assert (got is None) == (expected is None)
        if got is not None:
            assert got.dtype == expected.detach().numpy().dtype
            assert_close(got, expected)


TYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


@pytest.mark.parametrize("first", TYPES)
def test_types_promote_as_in_torch(first):
    def results(m):
        a = m.tensor([0, 1, 3]).to(getattr(m, first))
        others = [m.tensor(v).to(getattr(m, name)) for name in TYPES for v in ([1, 2, 1], 2)]
        pairs = [y for b in [*others, True, 2, 2.5] for y in (a * b, a / b, a < b)]
        return [*pairs, a.sum(), a.max(), a.min(), a.exp()]

    for got, expected in zip(results(pycnn), results(torch), strict=True):
        assert f"torch.{got.dtype}" == str(expected.dtype)
        assert_close(got, expected.double(), 1e-3)


def test_integers_are_exact():
    x = pycnn.tensor([3, 2**40 + 1])
    assert (x + 1).tolist() == [4, 2**40 + 2]
    assert (x[0] ** 30).item() == 3**30
    assert "abcd"[x[0]] == "d"
    assert x.sum().item() == 2**40 + 4
    assert (pycnn.tensor([2**63 - 1, -(2**63), 3**39]) // 7).tolist() == [
        (2**63 - 1) // 7,
        -(2**63) // 7,
        3**39 // 7,
    ]
    assert (x == 2**40).tolist() == [False, False]


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.zeros(2, 3),
        lambda m: m.ones((2, 1, 3, 2), dtype=m.int32),
        lambda m: m.full((2,), 7),
        lambda m: m.full_like(m.ones(2).double(), 3),
        lambda m: m.arange(5),
        lambda m: m.arange(1, 2, 0.25),
        lambda m: m.eye(2, 3),
        lambda m: m.tensor([[1, 2.5]]),
        lambda m: m.tensor(True),
        lambda m: m.tensor(np.float64(2)),
        lambda m: m.from_numpy(np.arange(3, dtype=np.uint8)),
    ],
)
def test_creation_matches_torch(make):
    np.testing.assert_array_equal(make(pycnn).numpy(), make(torch).numpy(), strict=True)
