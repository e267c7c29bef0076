"""Tensors, the tape that differentiates them, and the ops that are not particular to networks."""

from pycnn.core.tensor import Parameter, Tensor

__all__ = ["Parameter", "Tensor"]
