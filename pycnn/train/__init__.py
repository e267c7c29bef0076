"""Training, evaluating and predicting: all that the commands of those names do."""

from pycnn.train.ensemble import Prediction, evaluate, predict
from pycnn.train.exporting import export
from pycnn.train.fitting import fit
from pycnn.train.folds import cross_validate, summarise_folds
from pycnn.train.inference import Evaluation
from pycnn.train.run import Run

__all__ = [
    "Evaluation",
    "Prediction",
    "Run",
    "cross_validate",
    "evaluate",
    "export",
    "fit",
    "predict",
    "summarise_folds",
]
