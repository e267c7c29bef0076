"""Optimisers, learning-rate schedules and loss scaling, with PyTorch's names and arguments."""

from pycnn.optim import lr_scheduler
from pycnn.optim.fused import SGD, Adam, AdamW
from pycnn.optim.lbfgs import LBFGS
from pycnn.optim.optimizer import Optimizer
from pycnn.optim.scaler import GradScaler

__all__ = ["LBFGS", "SGD", "Adam", "AdamW", "GradScaler", "Optimizer", "lr_scheduler"]
