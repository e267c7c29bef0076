"""Keeping the weights that validated best, and telling when they have stopped improving."""

from typing import Any

from pycnn import nn
from pycnn.models import Recipe
from pycnn.train.inference import Evaluation


class Best:
    """The highest accuracy is best; among equals, the lowest loss."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self._model, self._recipe = model, recipe
        self.state: dict[str, Any] = {}  # as a checkpoint holds it

    def offer(self, evaluation: Evaluation, step: int) -> None:
        score = evaluation.accuracy, -evaluation.loss
        if self.state and score <= self.state["score"]:
            self.state["misses"] += 1
            return
        own = self._model.state_dict() if self._recipe.keep_best else {}
        weights = {name: each.to("cpu", copy=True) for name, each in own.items()}
        self.state = {"score": score, "step": step, "misses": 0, "weights": weights}

    @property
    def has_stalled(self) -> bool:
        patience = self._recipe.patience
        return patience is not None and self.state.get("misses", 0) >= patience

    def restore(self) -> int:
        """Puts the best weights back into the model, and gives their step."""
        self._model.load_state_dict(self.state["weights"])
        return self.state["step"]
