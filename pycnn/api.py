"""The functions and types that the package offers at its top level."""

# ruff: noqa: F401  (every import is a public name)

from functools import partial as _partial
from math import inf, nan, pi

from ml_dtypes import finfo, iinfo
from numpy import dtype

from pycnn.amp import GradScaler, autocast
from pycnn.autograd import Function, gradcheck
from pycnn.backends import get_device as device
from pycnn.core import Tensor
from pycnn.core.algorithms import use_exact_algorithms
from pycnn.core.context import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)
from pycnn.core.creation import (
    arange,
    as_tensor,
    empty,
    empty_like,
    eye,
    from_numpy,
    full,
    full_like,
    is_tensor,
    linspace,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from pycnn.core.creation import legacy as _legacy
from pycnn.core.einsum import einsum
from pycnn.core.elementwise import where
from pycnn.core.host import allclose, equal, get_num_threads, isclose, set_num_threads, synchronize
from pycnn.core.precision import precision
from pycnn.core.random import (
    Generator,
    bernoulli,
    get_rng_state,
    initial_seed,
    manual_seed,
    normal,
    rand,
    rand_like,
    randint,
    randint_like,
    randn,
    randn_like,
    randperm,
    set_rng_state,
)
from pycnn.core.shaping import cat, meshgrid, stack
from pycnn.core.sharing import from_dlpack
from pycnn.dtypes import bfloat16, float16, float32, float64, int8, int16, int32, int64, uint8
from pycnn.dtypes import bool_ as bool
from pycnn.saving import load, load_metadata, save

short, int, long, half, float, double = int16, int32, int64, float16, float32, float64
contiguous_format, preserve_format = "contiguous_format", "preserve_format"
channels_last, channels_last_3d = "channels_last", "channels_last_3d"
Size, concat, concatenate = tuple, cat, cat
FloatTensor, LongTensor = _partial(_legacy, float32), _partial(_legacy, int64)

# As in PyTorch, x.f(...) is also pycnn.f(x, ...).
add, sub, mul, div, pow = Tensor.add, Tensor.sub, Tensor.mul, Tensor.div, Tensor.pow
neg, abs, sign, square, sqrt = Tensor.neg, Tensor.abs, Tensor.sign, Tensor.square, Tensor.sqrt
exp, log, relu, tanh, sigmoid = Tensor.exp, Tensor.log, Tensor.relu, Tensor.tanh, Tensor.sigmoid
maximum, minimum, clamp, matmul = Tensor.maximum, Tensor.minimum, Tensor.clamp, Tensor.matmul
eq, isnan, isfinite, any, all = Tensor.eq, Tensor.isnan, Tensor.isfinite, Tensor.any, Tensor.all
sum, mean, var, std, norm = Tensor.sum, Tensor.mean, Tensor.var, Tensor.std, Tensor.norm
max, min, argmax, argmin = Tensor.max, Tensor.min, Tensor.argmax, Tensor.argmin
softmax, log_softmax = Tensor.softmax, Tensor.log_softmax
reshape, flatten, permute = Tensor.reshape, Tensor.flatten, Tensor.permute
transpose, squeeze, unsqueeze = Tensor.transpose, Tensor.squeeze, Tensor.unsqueeze
split, chunk = Tensor.split, Tensor.chunk
topk, sort, argsort, gather = Tensor.topk, Tensor.sort, Tensor.argsort, Tensor.gather
flip, unbind, numel, mm, isinf = Tensor.flip, Tensor.unbind, Tensor.numel, Tensor.mm, Tensor.isinf
round, rsqrt, clip = Tensor.round, Tensor.rsqrt, Tensor.clip
floor, ceil, reciprocal, lerp = Tensor.floor, Tensor.ceil, Tensor.reciprocal, Tensor.lerp
addcmul, addcdiv, dot, bmm = Tensor.addcmul, Tensor.addcdiv, Tensor.dot, Tensor.bmm
ne, lt, le, gt, ge = Tensor.ne, Tensor.lt, Tensor.le, Tensor.gt, Tensor.ge
logical_and, logical_or, logical_not = Tensor.logical_and, Tensor.logical_or, Tensor.logical_not
amax, amin, logsumexp, nonzero = Tensor.amax, Tensor.amin, Tensor.logsumexp, Tensor.nonzero
clone, t, narrow, select = Tensor.clone, Tensor.t, Tensor.narrow, Tensor.select
unflatten, index_select, index_add = Tensor.unflatten, Tensor.index_select, Tensor.index_add
scatter, scatter_add, masked_fill = Tensor.scatter, Tensor.scatter_add, Tensor.masked_fill
is_floating_point = Tensor.is_floating_point
movedim, moveaxis, swapaxes, diff = Tensor.movedim, Tensor.moveaxis, Tensor.swapaxes, Tensor.diff
tile, roll, repeat_interleave = Tensor.tile, Tensor.roll, Tensor.repeat_interleave
sin, cos, erf, expm1, trunc = Tensor.sin, Tensor.cos, Tensor.erf, Tensor.expm1, Tensor.trunc
log1p, log2, log10, multiply = Tensor.log1p, Tensor.log2, Tensor.log10, Tensor.multiply
divide, true_divide, floor_divide = Tensor.divide, Tensor.true_divide, Tensor.floor_divide
remainder, fmod, clamp_min, clamp_max = (
    Tensor.remainder,
    Tensor.fmod,
    Tensor.clamp_min,
    Tensor.clamp_max,
)
