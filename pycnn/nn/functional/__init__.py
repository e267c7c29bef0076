"""The layers and losses as functions, with PyTorch's names and arguments."""

# ruff: noqa: F401  (every import is a public name)

from pycnn.nn.functional.activations import (
    dropout,
    dropout2d,
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    relu6,
    sigmoid,
    silu,
    softmax,
    tanh,
)
from pycnn.nn.functional.convolution import conv2d, conv_transpose2d, linear, pad
from pycnn.nn.functional.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    l1_loss,
    mse_loss,
    nll_loss,
    one_hot,
)
from pycnn.nn.functional.normalisation import batch_norm, local_response_norm
from pycnn.nn.functional.pooling import (
    adaptive_avg_pool2d,
    adaptive_max_pool2d,
    avg_pool2d,
    max_pool2d,
    max_unpool2d,
    sum_pool2d,
)
