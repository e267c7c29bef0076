"""How a model is trained unless the user says otherwise."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from pycnn.problems.base import require_fields

OPTIMISERS = ("adam", "adamw", "sgd")
SCHEDULES = ("constant", "cosine", "one-cycle", "step")
_MIN_STEPS = 200


@dataclass(frozen=True)
class Recipe:
    optimiser: str = "adamw"  # "sgd" has momentum 0.9
    lr: float = 3e-3  # the schedule's peak
    schedule: str = "one-cycle"
    weight_decay: float = 0.01
    batch_size: int = 64
    epochs: int | None = 10
    steps: int | None = None  # if set, it decides the length of the run
    label_smoothing: float = 0.0
    standardise: bool = True  # by the training images' mean and deviation; else pixels are 0 to 1
    flip: bool = False  # mirror half of the images
    shift: int = 0  # move each image by up to this many pixels
    jitter: float = 0.0  # magnify each image by up to 1 + jitter
    crop: float = 1.0  # the share of a photo's side that is cut out: at random, or centred to test
    rotate: float = 0.0  # turn each image by up to this many degrees, either way
    colour: float = 0.0  # vary brightness, contrast and saturation by this share; hue by a quarter
    balance: bool = False  # draw each class equally often
    head_epochs: int = 0  # of the last layer alone, before all layers train
    freeze_norm: bool = False  # batch norm keeps the statistics that it starts with
    keep_best: bool = False  # end with the weights that validated best
    patience: int | None = None  # stop after so many epochs in which none validated better

    def __post_init__(self) -> None:
        rules = {
            "optimiser": (self.optimiser in OPTIMISERS, f"one of {', '.join(OPTIMISERS)}"),
            "schedule": (self.schedule in SCHEDULES, f"one of {', '.join(SCHEDULES)}"),
            "lr": (0 < self.lr < math.inf, "a positive number"),
            "weight_decay": (0 <= self.weight_decay < math.inf, "0 or more"),
            "batch_size": (self.batch_size >= 1, "1 or more"),
            "epochs": (self.steps is not None or (self.epochs or 0) >= 1, "1 or more"),
            "steps": (self.steps is None or self.steps >= 1, "1 or more"),
            "label_smoothing": (0 <= self.label_smoothing <= 1, "from 0 to 1"),
            "shift": (0 <= self.shift <= 1024, "from 0 to 1024"),
            "jitter": (0 <= self.jitter <= 4, "from 0 to 4"),
            "crop": (0.25 <= self.crop <= 1, "from 0.25 to 1"),
            "rotate": (0 <= self.rotate <= 180, "from 0 to 180"),
            "colour": (0 <= self.colour <= 1, "from 0 to 1"),
            "head_epochs": (self.head_epochs >= 0, "0 or more"),
            "patience": (self.patience is None or self.patience >= 1, "1 or more"),
        }
        require_fields(self, rules)

    def lengthened(self, examples: int) -> Self:
        """With more epochs, if on so little data they would end before the model had learnt."""
        least = math.ceil(_MIN_STEPS / math.ceil(examples / self.batch_size))
        return replace(self, epochs=max(self.epochs, least)) if self.epochs else self

    def create_optimiser(self, optim: Any, parameters: Any) -> Any:
        """This recipe's optimiser, from `pycnn.optim` or a namespace like it."""
        options = {"lr": self.lr, "weight_decay": self.weight_decay}
        if self.optimiser == "sgd":
            return optim.SGD(parameters, momentum=0.9, **options)
        return (optim.Adam if self.optimiser == "adam" else optim.AdamW)(parameters, **options)

    def rate(self, step: int, total: int) -> float:
        """The learning rate of a step, counted from 0. It has no state, so a resumed run agrees."""
        done = step / total
        if self.schedule == "constant":
            return self.lr
        if self.schedule == "step":
            return self.lr * 0.1 ** ((done >= 0.5) + (done >= 0.75))
        warm_up = 0.2 if self.schedule == "one-cycle" else 0.0
        if done < warm_up:
            return self.lr * min(1.0, (step + 1) / (warm_up * total))
        return self.lr * (1 + math.cos(math.pi * (done - warm_up) / (1 - warm_up))) / 2
