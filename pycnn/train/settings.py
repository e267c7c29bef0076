"""Everything that decides the result of a run."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from pycnn.core.precision import PRECISIONS
from pycnn.data import Fold
from pycnn.data.loader import is_random
from pycnn.data.preprocessing import Preprocessing
from pycnn.models import Recipe
from pycnn.models.catalogue import as_pair
from pycnn.problems import Augment

RECIPE_FIELDS = frozenset(field.name for field in fields(Recipe))
OPTIONS = RECIPE_FIELDS | {
    "weights",
    "freeze",
    "precision",
    "seed",
    "image_size",
    "row_shape",
    "fold",
}


@dataclass(frozen=True)
class Settings:
    model: str | None  # None for a module of the user's own
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    recipe: Recipe
    data: str
    fingerprint: str
    fold: Fold | None = None  # of a cross-validation: the share of the training part to test on
    weights: str | None = None
    keeps_head: bool = False  # only where the weights are a run's with the same classes
    freeze: bool = False
    precision: str = "float32"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise ValueError(
                f"The precision is one of {tuple(PRECISIONS)}, not {self.precision!r}."
            )
        if not 0 <= self.seed < 2**63:
            raise ValueError(f"The seed must be from 0 to 2^63 - 1, not {self.seed}.")
        if self.freeze and self.weights is None:
            raise ValueError("--freeze trains a new head on trained layers, so it needs --weights.")
        if self.recipe.head_epochs and (self.freeze or self.weights is None):
            raise ValueError("--head-epochs is for fine-tuning: with --weights, without --freeze.")

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        values = dict(values)
        values["classes"] = tuple(map(str, values["classes"]))
        values["preprocessing"] = Preprocessing.from_json(values["preprocessing"])
        values["recipe"] = Recipe(**values["recipe"])
        values["fold"] = values["fold"] and Fold(*values["fold"])
        return cls(**values)

    @property
    def augment(self) -> Augment:
        recipe, zoom = self.recipe, self.preprocessing.zoom
        anchor = None if recipe.crop < 1 or recipe.jitter else (1, 1)
        zooms = zoom, zoom * (1 + recipe.jitter)
        colours = (recipe.colour,) * 3 + (recipe.colour / 4,)
        return Augment(recipe.flip / 2, recipe.shift, zooms, anchor, recipe.rotate, *colours)

    @property
    def features_are_fixed(self) -> bool:
        """Whether the head sees the same features in every epoch, so that they can be kept."""
        return self.freeze and not is_random(self.augment)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `fit` that ask for these settings."""
        own = vars(self) | asdict(self.recipe) | {"row_shape": self.preprocessing.row_shape}
        own["image_size"] = self.preprocessing.size
        return {name: own[name] for name in ("model", *OPTIONS)}

    def require_unchanged(self, given: dict[str, Any]) -> None:
        """A resumed run takes its options from its folder. Those given again must agree."""
        own = self.options
        for name, value in given.items():
            if (as_pair(value) if name == "image_size" else value) != own[name]:
                raise ValueError(
                    f"This run has {name} {own[name]}, and cannot resume with {value}. "
                    "To train on from its model, start a new run with --weights."
                )


def changed_recipe(recipe: Recipe, given: dict[str, Any]) -> Recipe:
    changes = {name: value for name, value in given.items() if name in RECIPE_FIELDS}
    if {"epochs", "steps"} <= changes.keys():
        raise ValueError("Give the number of epochs or the number of steps, not both.")
    if {"epochs", "steps"} & changes.keys():
        changes = {"epochs": None, "steps": None} | changes
    return replace(recipe, **changes)
