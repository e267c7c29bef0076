"""Chooses, from the data and the weights, whatever the user has left open."""

from dataclasses import replace
from math import ceil
from typing import Any

from pycnn import nn
from pycnn.core.context import no_grad
from pycnn.core.creation import zeros
from pycnn.data import Dataset, Fold
from pycnn.data.dataset import are_numbers
from pycnn.data.images import Images
from pycnn.data.preprocessing import Preprocessing
from pycnn.models import Architecture, Recipe, architecture
from pycnn.models.catalogue import as_pair
from pycnn.models.weights import Weights
from pycnn.problems.window import Pair
from pycnn.train.folder import RunFolder
from pycnn.train.settings import Settings, changed_recipe

MAX_CLASSES = 10_000
_MIN_STEPS = 200  # on little data, a recipe's epochs would end before the model had learnt
_HELD_OUT = Fold(0, 10)
_SMALL = 128  # the largest side at which a small model is built for the data's own size


def choose_settings(
    module: nn.Module | None, dataset: Dataset, weights: Weights | None, given: dict[str, Any]
) -> Settings:
    """`given` has the options that the user named; `module` is a model of their own."""
    if not 2 <= len(dataset.classes) <= MAX_CLASSES:
        raise ValueError(
            f"{dataset.name} must have from 2 to {MAX_CLASSES} classes, not "
            f"{len(dataset.classes)}: {', '.join(dataset.classes[:5])}"
        )
    fold = given.get("fold", None if dataset.test else _HELD_OUT)
    training = dataset.holding_out(fold) if fold else dataset
    parent = RunFolder(weights.path.parent).settings() if weights else None
    if module is None:
        name, recipe, preprocessing = _for_named_model(training, weights, parent, given)
        classes = dataset.classes
    else:
        name, (recipe, preprocessing) = None, _for_module(training, given)
        classes = _classes_of(module, preprocessing, dataset.classes)
    others: dict[str, Any] = {
        key: given[key] for key in ("weights", "freeze", "seed") if key in given
    }
    others["keeps_head"] = parent is not None and parent.classes == classes
    preprocessing = replace(preprocessing, row_shape=given.get("row_shape"))
    return Settings(
        name, classes, preprocessing, recipe, dataset.name, dataset.fingerprint(), fold, **others
    )


def _for_named_model(
    dataset: Dataset, weights: Weights | None, parent: Settings | None, given: dict[str, Any]
) -> tuple[str, Recipe, Preprocessing]:
    images = dataset.train.images
    name = given.get("model") or (parent and parent.model) or _default_model(dataset, weights)
    chosen = architecture(name)
    base = chosen.recipe if weights is None else chosen.fine_tuning(given.get("freeze", False))
    recipe = changed_recipe(base, given)
    if recipe.epochs and "epochs" not in given and (weights is None or given.get("freeze")):
        steps_per_epoch = ceil(len(dataset.train) / recipe.batch_size)
        recipe = replace(recipe, epochs=max(recipe.epochs, ceil(_MIN_STEPS / steps_per_epoch)))

    size, channels, known = _default_size(chosen, images), images.channels, {}
    if parent:
        size, channels = parent.preprocessing.size, parent.preprocessing.channels
        known = {
            key: getattr(parent.preprocessing, key) for key in ("mean", "std", "crop", "resample")
        }
    elif weights:
        channels, known = weights.sizes(name)[0], weights.preprocessing()
    size = as_pair(given.get("image_size", size))
    return name, recipe, _preprocessing(dataset, size, channels, recipe, known)


def _for_module(dataset: Dataset, given: dict[str, Any]) -> tuple[Recipe, Preprocessing]:
    """Nothing is standardised unasked, as the user will go on to call the module directly."""
    images, recipe = dataset.train.images, changed_recipe(Recipe(standardise=False), given)
    size = given.get("image_size", images.size)
    if size is None:
        raise ValueError(f"The images of {dataset.name} differ in size, so give an image_size.")
    return recipe, _preprocessing(dataset, as_pair(size), images.channels, recipe, {})


def _preprocessing(
    dataset: Dataset, size: Pair, channels: int, recipe: Recipe, known: dict[str, Any]
) -> Preprocessing:
    """`known` is what the starting weights were trained with."""
    crop = recipe.crop if recipe.crop < 1 else known.get("crop", 1.0)
    plain = Preprocessing.plain(dataset.train.images, size, channels, crop)
    if len(known.get("mean", ())) == channels:
        return replace(replace(plain, **known), crop=crop)
    return plain.standardised(dataset.train) if recipe.standardise else plain


def _default_model(dataset: Dataset, weights: Weights | None) -> str:
    if weights is not None:
        return weights.model_name
    if dataset.name == "shapes":
        return "shapes"
    return "mnist-bn" if dataset.train.images.channels == 1 else "cifar-vgg"


def _default_size(chosen: Architecture, images: Images) -> Pair:
    if max(chosen.image_size) <= _SMALL and images.size and max(images.size) <= _SMALL:
        return images.size
    return chosen.image_size


def _classes_of(
    module: nn.Module, preprocessing: Preprocessing, classes: tuple[str, ...]
) -> tuple[str, ...]:
    """Numeric labels are a module's output numbers, even if the data lacks some of them."""
    device = next(iter(module.parameters())).device
    with no_grad():
        shape = module.eval()(
            zeros(1, preprocessing.channels, *preprocessing.size, device=device)
        ).shape
    outputs = tuple(map(str, range(shape[-1])))
    if len(shape) == 2 and are_numbers(classes) and set(classes) <= set(outputs):
        return outputs
    if shape != (1, len(classes)):
        raise ValueError(
            f"The model gives {shape[1:]} scores for an image, but the data has {len(classes)} "
            f"classes, with labels from {classes[0]} to {classes[-1]}."
        )
    return classes
