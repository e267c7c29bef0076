"""Data sets: reading them, dividing them, and feeding them to a device."""

from pycnn.data.dataset import Dataset, Fold, Split
from pycnn.data.sources import load

__all__ = ["Dataset", "Fold", "Split", "load"]
