"""Helpers under PyTorch's names."""

from pycnn.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
