"""Helpers under PyTorch's names."""

from pycnn.utils import data

__all__ = ["data"]
