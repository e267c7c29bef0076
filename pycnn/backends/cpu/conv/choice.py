"""Picks an algorithm by rough costs, in vector multiply-adds for each output pixel."""

from dataclasses import replace
from math import prod

from pycnn.backends.cpu.conv import sparse, winograd
from pycnn.backends.cpu.conv.phases import Filters, phased_conv
from pycnn.backends.cpu.target import Target
from pycnn.backends.plan import ceil_div
from pycnn.dtypes import float32
from pycnn.problems import Conv, ConvDgrad, ConvWgrad, Window

Pass = Conv | ConvDgrad | ConvWgrad

# What a vector costs: to transform as one of a patch's 36; to transform as a weight, which also
# goes to memory and back; and to add from a row of windows into an image.
_TRANSFORM, _WEIGHT_TRANSFORM, _COL2IM = 7, 40, 10
# A weight that was transformed once still has to come from memory.
_WEIGHT_STREAM = 12
# A sparse term loads each vector that it multiplies; listing it, or closing a list, costs this.
_SPARSE_VECTOR, _SPARSE_TERM, _SPARSE_ROW = 1.3, 5, 5
# Closing waits for the last list's stores if it straddles them, and a 16-bit vector is widened.
_SPARSE_STRADDLING_ROW, _WIDENING = 15, 0.1
# A matrix product packs its weights again for every few hundred pixels, and cannot split its K,
# which is the pixels in a weight gradient.
_MAX_GEMM_PIXELS = 512
# For so few pixels, packing so many weights ahead of time only sends them to memory and back.
_FEW_PIXELS, _MANY_WEIGHTS = 128, 1 << 20
# The direct kernels write padding out, even what a vast stride or dilation steps over.
_MAX_UNREAD_PIXELS = 1 << 24
# The longer a filter, the fewer digits its quantised weights keep, until most cells are redone.
_MAX_QUANTISED_SUM = 8192


def is_pooled(problem: Pass) -> bool:
    return problem.epilogue.pool if isinstance(problem, Conv) else problem.pooled


def choose(problem: Pass, target: Target) -> str:
    """One of "direct", "depthwise", "sparse", "im2col" and "winograd"."""
    shape, asked = problem.shape, problem.algorithm
    if asked == "exact":
        fastest = choose(replace(problem, algorithm="auto"), target)
        return "direct" if fastest == "winograd" else fastest
    if asked == "winograd" and (reason := winograd.unsupported_reason(shape)):
        raise ValueError(f"conv2d: the algorithm 'winograd' does not apply: {reason}.")
    if asked in ("im2col", "winograd"):
        return asked
    if asked not in ("auto", "direct"):
        raise ValueError(
            f"conv2d: the algorithm {asked!r} needs a GPU; use 'direct', 'im2col' or 'winograd'."
        )
    if Filters.stored("w", shape).depthwise:
        return "depthwise"
    if _unread_padding(shape.window) > _MAX_UNREAD_PIXELS:
        if asked == "direct":
            raise ValueError(
                "conv2d: the algorithm 'direct' would write out far more padding than this stride "
                "or dilation reads. Use 'auto'."
            )
        return "im2col"
    pooled, packed_once = (
        is_pooled(problem),
        target.fixed_weights and not isinstance(problem, ConvWgrad),
    )
    if asked == "auto" and shape.pointwise and not pooled and shape.groups < shape.c:
        return "direct" if prod(shape.y[:3]) > _MAX_GEMM_PIXELS or packed_once else "im2col"

    lopsided = prod(shape.y[:3]) <= _FEW_PIXELS and prod(shape.w) >= _MANY_WEIGHTS
    if asked == "auto" and lopsided and not pooled and not packed_once:
        return "im2col"

    costs = {"direct": _direct(problem, target)}
    if pooled and not isinstance(problem, Conv) and sparse.applies(shape):
        costs["sparse"] = _sparse(problem, target)
    if asked == "auto" and _suits_winograd(problem, target):
        costs["winograd"] = _winograd(problem, target)
    if asked == "auto" and isinstance(problem, ConvDgrad):
        vectors = shape.groups * ceil_div(shape.window.taps * shape.group_c, target.lanes)
        runs = shape.groups * shape.window.rows.taps
        costs["im2col"] = vectors * shape.group_k / target.depth + (vectors + 2 * runs) * _COL2IM
    return min(costs, key=costs.__getitem__)


def _suits_winograd(problem: Pass, target: Target) -> bool:
    shape = problem.shape
    # float64 is for checking gradients, where the plainest rounding is worth more than speed.
    if target.real != float32 or winograd.unsupported_reason(shape):
        return False
    if target.depth == 1 or isinstance(problem, ConvWgrad):
        return True
    summed = shape.group_c if isinstance(problem, Conv) else shape.group_k
    return summed * shape.window.taps <= _MAX_QUANTISED_SUM


def _unread_padding(window: Window) -> int:
    """At least so many pixels of padding lie under no tap."""
    padded = prod(axis.size + 2 * axis.pad for axis in window)
    return padded - prod(window.image) - prod(window.out) * window.taps


def _one_tap(problem: Pass, target: Target) -> int:
    shape = problem.shape
    along, summed = shape.group_k, shape.group_c
    if isinstance(problem, ConvDgrad):
        along, summed = summed, along
    return shape.groups * ceil_div(along, target.lanes) * ceil_div(summed, target.depth)


def _sliding_window(problem: Pass) -> Window:
    """An input gradient's window visits every input, and those can far outnumber the outputs."""
    return phased_conv(problem).window if isinstance(problem, ConvDgrad) else problem.shape.window


def _direct(problem: Pass, target: Target) -> float:
    window = problem.shape.window
    return (
        window.taps
        * _one_tap(problem, target)
        * prod(_sliding_window(problem).out)
        / prod(window.out)
    )


def _winograd(problem: Pass, target: Target) -> float:
    shape = problem.shape
    cells = max(1, shape.n) * prod(winograd.patches_of(_sliding_window(problem)).out)
    vectors = shape.groups * sum(
        ceil_div(each, target.lanes) for each in (shape.group_c, shape.group_k)
    )
    fixed = target.fixed_weights and not isinstance(problem, ConvWgrad)
    weights = _WEIGHT_STREAM if fixed else _WEIGHT_TRANSFORM
    per_product = (cells + weights) * _one_tap(problem, target) + cells * vectors * _TRANSFORM
    # Its products are short and their operands far apart, so they run a little under the peak.
    return 1.2 * winograd.POINTS**2 * per_product / (max(1, shape.n) * prod(shape.window.out))


def _sparse(problem: Pass, target: Target) -> float:
    vectors = sparse.filter_vectors(problem.shape, target)
    if isinstance(problem, ConvDgrad):
        vector = _SPARSE_VECTOR
        row = _SPARSE_STRADDLING_ROW if problem.shape.c % target.lanes else _SPARSE_ROW
    else:
        vector, row = _SPARSE_VECTOR + _WIDENING * (target.depth - 1), 0
    return problem.shape.k / 4 * (vectors * vector + _SPARSE_TERM) + vectors * row
