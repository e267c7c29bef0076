"""Every model by name, with its input, its benchmark batch and its recipe."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pycnn.models import convnext, mobile, plain, residual
from pycnn.models.recipe import Recipe
from pycnn.problems import Shape
from pycnn.problems.window import Pair


@dataclass(frozen=True)
class Architecture:
    name: str
    layers: Callable[[Any, Shape, int], Any]
    batch_shape: Shape  # the benchmark batch; it also gives the default channels and image size
    num_classes: int
    recipe: Recipe
    tuning: Recipe | None = None  # for all layers from trained weights

    @property
    def in_channels(self) -> int:
        return self.batch_shape[1]

    @property
    def image_size(self) -> Pair:
        return self.batch_shape[2], self.batch_shape[3]

    @property
    def fine_tuning(self) -> Recipe:
        """For all layers, from trained weights."""
        return self.tuning or replace(self.recipe, lr=self.recipe.lr / 3, epochs=10, steps=None)

    def build(
        self,
        nn: Any,
        in_channels: int | None = None,
        num_classes: int | None = None,
        image_size: int | Pair | None = None,
    ) -> Any:
        """A Sequential whose last layer is the head, made of `pycnn.nn` or `torch.nn` layers."""
        size = self.image_size if image_size is None else as_pair(image_size)
        shape = (self.in_channels if in_channels is None else in_channels, *size)
        classes = self.num_classes if num_classes is None else num_classes
        if min(*shape, classes) < 1:
            raise ValueError(f"{self.name}: input {shape} and {classes} classes must be positive.")
        try:
            return self.layers(nn, shape, classes)
        except ValueError as error:
            raise ValueError(
                f"{self.name} needs a larger image size than {size[0]}x{size[1]}; its usual size "
                f"is {self.image_size[0]}. In {error}"
            ) from error


def as_pair(size: int | Pair) -> Pair:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


_DEEP_MNIST = Recipe(
    "adam", 1e-4, "constant", 0.0, batch_size=50, epochs=None, steps=20_000, standardise=False
)
_SHAPES = Recipe(batch_size=32, epochs=2, standardise=False, flip=True)
_CIFAR = Recipe(weight_decay=0.05, batch_size=128, epochs=20, flip=True, shift=2)
_SPEEDRUN = replace(_CIFAR, batch_size=1024, epochs=10, label_smoothing=0.2)
_PHOTOS = Recipe(lr=1e-3, batch_size=32, epochs=30, flip=True, jitter=0.3, crop=0.875)
_WIDE = replace(_PHOTOS, lr=1e-4)
# On a few photos, a higher rate or batch norm's own small batches undo what the weights knew.
_TUNING = replace(_PHOTOS, lr=1e-4, epochs=10, freeze_norm=True)
HEAD_RECIPE = Recipe(batch_size=32, epochs=30)  # for a new head on fixed features

# The nets of which timm has published weights.
BACKBONES: dict[str, Callable[[Any, Shape, int], Any]] = {
    "resnet18": residual.resnet18,
    "resnet34": residual.resnet34,
    "resnet50": residual.resnet50,
    "mobilenetv2": mobile.mobilenetv2,
    "mobilenetv3_small": mobile.mobilenetv3_small,
    "mobilenetv3_large": mobile.mobilenetv3_large,
    "efficientnet_b0": mobile.efficientnet_b0,
    **{f"convnext_{size}": partial(convnext.convnext, size) for size in convnext.SIZES},
}
ARCHITECTURES = {
    each.name: each
    for each in (
        Architecture("lenet5", plain.lenet5, (64, 1, 28, 28), 10, Recipe(epochs=15, shift=1)),
        Architecture("deep-mnist", plain.deep_mnist, (50, 1, 28, 28), 10, _DEEP_MNIST),
        Architecture("shapes", plain.shapes, (32, 1, 72, 72), 3, _SHAPES),
        Architecture("mnist-bn", plain.mnist_bn, (64, 1, 28, 28), 10, Recipe(epochs=5)),
        Architecture("cifar-vgg", plain.cifar_vgg, (128, 3, 32, 32), 10, _CIFAR),
        Architecture("alexnet", plain.alexnet, (32, 3, 227, 227), 1000, _WIDE),
        Architecture("zfnet", plain.zfnet, (16, 3, 224, 224), 1000, _WIDE),
        Architecture("vgg16", plain.vgg16, (16, 3, 224, 224), 1000, _WIDE),
        *(
            Architecture(name, layers, (32, 3, 224, 224), 1000, _PHOTOS, _TUNING)
            for name, layers in BACKBONES.items()
        ),
        Architecture("speedrun", plain.speedrun, (1024, 3, 32, 32), 10, _SPEEDRUN),
    )
}


def architecture(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise ValueError(f"There is no model {name!r}. Choose from {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[name]
