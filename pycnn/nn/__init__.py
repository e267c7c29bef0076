"""Layers and losses, with PyTorch's names, arguments and state_dict keys."""

# ruff: noqa: F401  (every import is a public name)

from pycnn.core import Parameter
from pycnn.nn import functional, init, utils
from pycnn.nn.containers import ModuleDict, ModuleList, Sequential
from pycnn.nn.losses import BCEWithLogitsLoss, CrossEntropyLoss, L1Loss, MSELoss, NLLLoss
from pycnn.nn.module import Module
from pycnn.nn.stateless import (
    ELU,
    GELU,
    AdaptiveAvgPool2d,
    AdaptiveMaxPool2d,
    AvgPool2d,
    Dropout,
    Dropout2d,
    Flatten,
    Identity,
    LeakyReLU,
    LocalResponseNorm,
    LogSoftmax,
    MaxPool2d,
    MaxUnpool2d,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    SumPool2d,
    Tanh,
    Unflatten,
    ZeroPad2d,
)
from pycnn.nn.weighted import BatchNorm1d, BatchNorm2d, Conv2d, ConvTranspose2d, Linear
