"""Classic nets by name, with their training recipes and published weights."""

from typing import Any

from pycnn.models.catalogue import ARCHITECTURES, Architecture, architecture
from pycnn.models.recipe import Recipe
from pycnn.problems.window import Pair

__all__ = ["ARCHITECTURES", "Architecture", "Recipe", "architecture", "create"]


def create(
    name: str,
    *,
    in_channels: int | None = None,
    num_classes: int | None = None,
    image_size: int | Pair | None = None,
) -> Any:
    from pycnn import nn

    return architecture(name).build(nn, in_channels, num_classes, image_size)
