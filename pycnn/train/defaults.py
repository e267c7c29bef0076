"""Chooses, from the data and the weights, whatever the user has left open."""

from dataclasses import replace
from typing import Any

from pycnn import nn
from pycnn.core.context import context, no_grad, setting
from pycnn.core.creation import zeros
from pycnn.data import Dataset, Split
from pycnn.data.dataset import are_numbers
from pycnn.data.images import Images
from pycnn.data.preprocessing import Preprocessing
from pycnn.models import Architecture, Recipe, architecture
from pycnn.models.catalogue import HEAD_RECIPE, as_pair
from pycnn.models.weights import Weights
from pycnn.problems.window import Pair
from pycnn.train.parts import Parts
from pycnn.train.settings import Settings, changed_recipe

MAX_CLASSES = 10_000
_SMALL = 128  # the largest side at which a small model is built for the data's own size
_FEW_PHOTOS = 5000


def require_classes(dataset: Dataset) -> None:
    if not 2 <= len(dataset.classes) <= MAX_CLASSES:
        raise ValueError(
            f"{dataset.name} must have from 2 to {MAX_CLASSES} classes, not "
            f"{len(dataset.classes)}: {', '.join(dataset.classes[:5])}"
        )


def are_few_photos(split: Split) -> bool:
    """Whether trained weights would do much better than a model from scratch."""
    images = split.images
    return len(split) < _FEW_PHOTOS and (images.channels == 3 or not _are_small(images))


def choose_settings(
    module: nn.Module | None,
    dataset: Dataset,
    parts: Parts,
    weights: Weights | None,
    parent: Settings | None,
    given: dict[str, Any],
) -> Settings:
    """`given` has the options that the user named, `module` is a model of their own, and `parent`
    has the settings of the run that the weights come from."""
    training = replace(dataset, train=parts.train)
    given = {"keep_best": parts.val is not None} | given
    if module is None:
        name, recipe, preprocessing = _for_named_model(training, weights, parent, given)
        classes = dataset.classes
    else:
        name, (recipe, preprocessing) = None, _for_module(training, given)
        classes = _classes_of(module, preprocessing, dataset.classes)
    others: dict[str, Any] = {
        key: given[key] for key in ("fold", "weights", "freeze", "seed") if key in given
    }
    others["keeps_head"] = parent is not None and parent.classes == classes
    has_new_head = weights is not None and not others["keeps_head"] and not others.get("freeze")
    if has_new_head and ends_in_head(module) and "head_epochs" not in given:
        recipe = replace(recipe, head_epochs=HEAD_RECIPE.lengthened(len(parts.train)).epochs or 0)
    preprocessing = replace(preprocessing, row_shape=given.get("row_shape"))
    return Settings(
        name, classes, preprocessing, recipe, dataset.name, dataset.fingerprint(), **others
    )


def ends_in_head(module: nn.Module | None) -> bool:
    """Whether its last layer can train alone, as that of every named model can."""
    if not isinstance(module, nn.Sequential):
        return module is None
    return len(module) > 1 and isinstance(module[-1], nn.Linear) and module[-1].weight.requires_grad


def _for_named_model(
    dataset: Dataset, weights: Weights | None, parent: Settings | None, given: dict[str, Any]
) -> tuple[str, Recipe, Preprocessing]:
    images = dataset.train.images
    name = given.get("model") or (parent and parent.model) or _default_model(dataset, weights)
    chosen = architecture(name)
    tunes = weights is not None and not given.get("freeze")
    base = chosen.fine_tuning if tunes else HEAD_RECIPE if weights else chosen.recipe
    recipe = changed_recipe(base, given)
    if "epochs" not in given and not tunes:
        recipe = recipe.lengthened(len(dataset.train))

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
    plain = Preprocessing.plain(dataset.train, size, channels, crop)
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
    if max(chosen.image_size) <= _SMALL and images.size and _are_small(images):
        return images.size
    return chosen.image_size


def _are_small(images: Images) -> bool:
    return images.size is not None and max(images.size) <= _SMALL


@no_grad()
def _try(module: nn.Module, preprocessing: Preprocessing) -> Any:
    device = next(iter(module.parameters())).device
    return module.eval()(zeros(1, preprocessing.channels, *preprocessing.size, device=device))


def applies_function(module: nn.Module, settings: Settings) -> bool:
    """A kernel of the user's own checks no types, so it must not get 16 bits unasked."""
    with setting("applied_function", False):
        _try(module, settings.preprocessing)
        return context.applied_function


def _classes_of(
    module: nn.Module, preprocessing: Preprocessing, classes: tuple[str, ...]
) -> tuple[str, ...]:
    """Numeric labels are a module's output numbers, even if the data lacks some of them."""
    shape = _try(module, preprocessing).shape
    outputs = tuple(map(str, range(shape[-1])))
    if len(shape) == 2 and are_numbers(classes) and set(classes) <= set(outputs):
        return outputs
    if shape != (1, len(classes)):
        raise ValueError(
            f"The model gives {shape[1:]} scores for an image, but the data has {len(classes)} "
            f"classes, with labels from {classes[0]} to {classes[-1]}."
        )
    return classes
