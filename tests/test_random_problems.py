"""Seeded searches over shapes, options and strides. Convolutions have their own, per back end."""

from math import prod

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from pycnn import problems as p
from pycnn.check import verify
from pycnn.dtypes import bfloat16, float32, float64, int64
from pycnn.problems.expression import parse

dtypes = st.sampled_from([float32, float32, float64, bfloat16])
flags = st.booleans()
# Around the vector widths and the kernels' block sizes.
widths = st.one_of(st.integers(1, 20), st.sampled_from([31, 32, 37, 64, 65, 130]))
lengths = st.one_of(widths, st.sampled_from([1023, 1025, 4100, 20_000]))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def views(draw, shape, dtype, may_broadcast):
    """The dimensions in any order, with gaps between them."""
    strides, step = [0] * len(shape), draw(st.integers(1, 2))
    for dim in draw(st.permutations(range(len(shape)))):
        if not (may_broadcast and draw(st.integers(0, 3)) == 0):
            strides[dim] = step
            step *= max(1, shape[dim]) + draw(st.sampled_from([0, 0, 3]))
    offset = draw(st.sampled_from([0, 0, 5]))
    return p.View(dtype, step + offset, tuple(strides), offset)


@st.composite
def expressions(draw, inputs, results=1):
    """Of all these inputs. No sum cancels, as that would leave no relative accuracy."""
    values, statements = list(inputs), []
    unused = list(inputs)
    for at in range(draw(st.integers(0, 1)) + len(inputs)):
        a = unused.pop() if unused else draw(st.sampled_from(values))
        b = values[-1] if at else a
        form = draw(
            st.sampled_from(["{} + abs({})", "{} * sigmoid({})", "gelu({}) + 1 - tanh({}) / 2"])
        )
        statements.append(f"v{at} = {form.format(f'abs({a})', b)} + 0.25")
        values.append(f"v{at}")
    others = [draw(st.sampled_from(values)) for _ in range(results - 1)]
    return "; ".join([*statements, ", ".join([values[-1], *others])])


def activations(*extra, results=2):
    inputs = st.integers(1, 4).map(lambda count: [*(f"x{at}" for at in range(count)), *extra])
    return st.tuples(inputs, st.integers(1, results)).flatmap(lambda both: expressions(*both))


@st.composite
def maps(draw):
    shape = tuple(draw(st.lists(st.one_of(widths, st.just(0)), max_size=4)))
    assume(prod(max(1, size) for size in shape) < 50_000)
    op, dtype = (
        draw(st.sampled_from(["copy", "copy", "relu", "sub", "muladd"]) | activations(results=4)),
        draw(dtypes),
    )
    argument = st.one_of(views(shape, dtype, True), views(shape, float32, True), st.just(1.5))
    args = [draw(argument) for _ in range(parse(op).arity)]
    results = [draw(views(shape, dtype, False)) for _ in parse(op).results]
    return p.Map.strided(op, shape, args, *results)


@st.composite
def pools(draw):
    kind = draw(st.sampled_from([p.MaxPool, p.MaxPoolGrad, p.AvgPool, p.AvgPoolGrad]))
    average, image = kind in (p.AvgPool, p.AvgPoolGrad), draw(pairs(1, 12))
    kernel, stride = (
        draw(st.sampled_from([(2, 2), (3, 3)]) | pairs(1, 4)),
        draw(st.just((2, 2)) | pairs(1, 4)),
    )
    options = draw(pairs(0, 1)), (1, 1) if average else draw(pairs(1, 2)), draw(flags)
    try:
        window = p.Window.checked("pool", image, kernel, stride, *options)
        if draw(st.integers(0, 4)) == 4:
            window = p.Window.adaptive("pool", image, draw(pairs(1, 8)))
        shape = p.PoolShape.checked("pool", draw(st.integers(0, 3)), draw(widths), window)
    except ValueError:
        assume(False)
    divisor = [draw(st.sampled_from(["padded", "pixels", 3]))] if average else []
    return kind(shape, draw(dtypes), *divisor)


@st.composite
def rows(draw):
    extent = draw(st.integers(0, 9)), draw(lengths), draw(st.just(1) | widths)
    assume(prod(extent) < 200_000)
    if draw(flags):
        op = draw(st.sampled_from(["sum", "mean", "sum_squares", "max", "argmax"]))
        return p.Reduce(*extent, draw(dtypes), op)
    kind = draw(st.sampled_from([p.Softmax, p.SoftmaxGrad]))
    return kind(*extent, draw(dtypes), draw(flags))


@st.composite
def sorts(draw):
    extent = draw(st.integers(0, 5)), draw(st.just(0) | lengths), draw(st.just(1) | widths)
    assume(prod(extent) < 25_000)
    first = draw(st.none() | st.integers(0, extent[1]))
    return p.Sort(*extent, draw(dtypes | st.just(int64)), draw(flags), first)


@st.composite
def indexing(draw):
    n, c, size, count = draw(st.integers(0, 3)), draw(widths), draw(widths), draw(lengths)
    assume(n * c * count < 25_000)
    common = n, c, size, draw(st.sampled_from([count, count, 1, 0])), draw(dtypes), draw(flags)
    if draw(st.integers(0, 3)) == 0:
        return p.Take(*common, wraps=draw(flags))
    return p.Scatter(*common, draw(flags), wraps=draw(flags), in_place=draw(flags))


def losses():
    return st.builds(
        p.CrossEntropy,
        st.integers(0, 70),
        widths,
        dtypes,
        st.sampled_from(["mean", "sum", "none"]),
        st.just(-100),
        st.sampled_from([0.0, 0.2]),
        flags,
        flags,
    ).filter(lambda loss: loss.classes > 1)


@st.composite
def pooled_norms(draw):
    pool = draw(pools())
    assume(prod(pool.shape.x[:3]) > 1)
    common = pool.shape.x, pool.dtype, 1e-5
    if isinstance(pool, p.MaxPoolGrad) and pool.shape.window.rows.stride:
        return p.BatchNormGrad(*common, draw(flags), pool.shape.window)
    key, activation = draw(st.sampled_from([None, "gelu"])), draw(st.none() | activations())
    return p.BatchNorm(*common, 0.1, pool.shape.window, key, activation)


def normalisations():
    shapes = st.tuples(st.integers(1, 3), st.integers(2, 11), st.integers(2, 40), widths)
    eps, forward = st.just(1e-5), st.sampled_from([None, "relu", "relu6(x1 + x0)"]) | activations()
    backward = st.sampled_from([None, "relu6_grad(x0, z)"]) | activations("z", results=1)
    responses = [
        st.builds(kind, shapes, dtypes, st.integers(1, 40), st.just(0.5))
        for kind in (p.LocalResponse, p.LocalResponseGrad)
    ]
    return st.one_of(
        st.builds(p.Moments, shapes, dtypes),
        st.builds(
            p.BatchNorm,
            shapes,
            dtypes,
            eps,
            st.sampled_from([None, 0.1]),
            activation=forward,
        ),
        st.builds(p.BatchNormGrad, shapes, dtypes, eps, flags),
        st.builds(p.BatchNormSums, shapes, dtypes, eps, backward),
        pooled_norms(),
        *responses,
    )


FAMILIES = {"maps": maps, "pools": pools, "rows": rows, "losses": losses, "norms": normalisations}
FAMILIES |= {"sorts": sorts, "indexing": indexing}


@pytest.mark.parametrize("scale", [1, pytest.param(12, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("family", FAMILIES)
def test_random_problems_match_the_reference(device, family, scale):
    examples = scale * (120 if device.type == "cpu" else 8)  # each new CUDA kernel is compiled

    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(FAMILIES[family]())
    def check(problem):
        verify(device, problem)

    check()
