"""Optimisers, learning-rate schedules and loss scaling, with PyTorch's names and arguments."""

# ruff: noqa: F401  (every import is a public name)

from pycnn.optim import lr_scheduler
from pycnn.optim.composed import Adadelta, RMSprop
from pycnn.optim.fused import SGD, Adam, AdamW
from pycnn.optim.lbfgs import LBFGS
from pycnn.optim.optimizer import Optimizer
from pycnn.optim.scaler import GradScaler
