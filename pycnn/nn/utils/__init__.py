"""Gradient clipping, and weights that are worked out from other parameters."""

# ruff: noqa: F401  (every import is a public name)

from pycnn.nn.utils import parametrizations, parametrize
from pycnn.nn.utils.clipping import clip_grad_norm_, clip_grad_value_
from pycnn.nn.utils.weight_hooks import (
    remove_spectral_norm,
    remove_weight_norm,
    spectral_norm,
    weight_norm,
)
