"""Gradients on request, ops of one's own, and the check of a gradient by finite differences."""

from pycnn.autograd.differences import GradcheckError, backward, grad, gradcheck, gradgradcheck
from pycnn.autograd.function import Function

__all__ = ["Function", "GradcheckError", "backward", "grad", "gradcheck", "gradgradcheck"]
