"""The layers and losses as functions, with PyTorch's names and arguments."""

# ruff: noqa: F401  (every import is a public name)

from typing import TYPE_CHECKING

from pycnn.absent import absent
from pycnn.nn.functional.activations import (
    dropout,
    dropout1d,
    dropout2d,
    dropout3d,
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_softmax,
    mish,
    prelu,
    relu,
    relu6,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from pycnn.nn.functional.convolution import conv2d, conv_transpose2d, linear
from pycnn.nn.functional.convolution_nd import conv1d, conv3d, conv_transpose1d, conv_transpose3d
from pycnn.nn.functional.embedding import embedding
from pycnn.nn.functional.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    nll_loss,
    one_hot,
    smooth_l1_loss,
)
from pycnn.nn.functional.normalisation import (
    batch_norm,
    cosine_similarity,
    group_norm,
    instance_norm,
    layer_norm,
    local_response_norm,
    normalize,
)
from pycnn.nn.functional.padding import fold, pad, unfold
from pycnn.nn.functional.pooling import (
    adaptive_avg_pool2d,
    adaptive_max_pool2d,
    avg_pool2d,
    max_pool2d,
    max_unpool2d,
    sum_pool2d,
)
from pycnn.nn.functional.pooling_nd import (
    adaptive_avg_pool1d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool3d,
    max_pool1d,
    max_pool3d,
)
from pycnn.nn.functional.resampling import interpolate, pixel_shuffle, pixel_unshuffle

if not TYPE_CHECKING:
    __getattr__ = absent(__name__)
