"""Classic nets by name, with their training recipes and published weights."""

from pathlib import Path
from typing import Any

from pycnn.models.catalogue import ARCHITECTURES, Architecture, architecture
from pycnn.models.recipe import Recipe
from pycnn.problems.window import Pair

__all__ = ["ARCHITECTURES", "Architecture", "Recipe", "architecture", "create"]


def create(
    name: str | None = None,
    *,
    in_channels: int | None = None,
    num_classes: int | None = None,
    image_size: int | Pair | None = None,
    weights: str | Path | None = None,
) -> Any:
    """A model as an `nn.Sequential`, whose last layer is its head.

    `weights` is a safetensors file or a model on the Hugging Face hub, and can stand for the name.
    If they have another number of classes than `num_classes`, the head is new.
    """
    from pycnn import nn
    from pycnn.models.weights import Weights

    if weights is None:
        return architecture(str(name)).build(nn, in_channels, num_classes, image_size)
    published = Weights.open(weights)
    chosen = architecture(name or published.model_name)
    channels, classes = published.sizes(chosen.name)
    model = chosen.build(nn, in_channels or channels, num_classes or classes, image_size)
    published.load_into(model, keep_head=num_classes in (None, classes))
    return model
