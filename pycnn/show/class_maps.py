"""Grad-CAM (Selvaraju et al., 2017): where in an image a net found its evidence for a class."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

import pycnn
from pycnn import Tensor, nn
from pycnn.dtypes import Array
from pycnn.show.backbone import Backbone, Tap
from pycnn.show.grids import Section, Tile, grid, resized, shortened, stretched

_COLUMNS, _TILE_INCHES = 4, 2.75


class GradCam:
    """For inputs (N, C, H, W), at a layer: by default the end of the net's last stage."""

    def __init__(self, model: nn.Module, x: Tensor, layer: str | None = None) -> None:
        if x.ndim != 4 or len(x) == 0:
            raise ValueError(f"Grad-CAM takes inputs of shape (N, C, H, W), not {x.shape}.")
        backbone, x = Backbone(model), x.detach()
        self.tap = backbone.chosen(x, layer)[-1]
        self._maps = self.tap.output.detach().requires_grad_()

        def substitute(tap: Tap) -> Tensor | None:
            return self._maps.clone() if tap.name == self.tap.name else None

        with pycnn.enable_grad():
            scores = backbone.run(x, substitute)
            if not isinstance(scores, Tensor) or scores.ndim < 2 or set(scores.shape[2:]) - {1}:
                given = scores.shape if isinstance(scores, Tensor) else type(scores).__name__
                raise ValueError(f"Grad-CAM needs scores of shape (N, classes), not {given}.")
            self.scores = scores.flatten(1)
        if not self.scores.requires_grad:
            raise ValueError(f"No gradient reaches {self.tap.name} from the model's scores.")

    def heat(self, targets: int | Sequence[int] | Array) -> Array:
        """The (N, h, w) maps, at the layer's size, for one class or one for each input."""
        count, classes = self.scores.shape
        chosen = np.broadcast_to(targets, count)[:, None] == np.arange(classes)
        if not chosen.any(1).all():
            raise ValueError(f"A target is a class from 0 to {classes - 1}, not {targets}.")
        seed = pycnn.tensor(chosen, self.scores.dtype, self.scores.device)
        (gradient,) = pycnn.autograd.grad(self.scores, self._maps, seed, retain_graph=True)
        weights = gradient.float().numpy().mean((2, 3), keepdims=True)
        return np.maximum((weights * self._maps.detach().float().numpy()).sum(1), 0)


def gradcam(
    model: nn.Module,
    x: Tensor,
    layer: str | None = None,
    *,
    classes: Sequence[str] | None = None,
    label: str | int | None = None,
    pixels: Array | None = None,
) -> Figure:
    """Each input beside its heat map for `label`, a class's name or number. By default that is the
    likeliest class, and for a single input the likeliest three.

    The maps lie over `pixels`, (N, C, H, W) from 0 to 1, or else over the inputs themselves.
    """
    cam = GradCam(model, x, layer)
    probabilities = cam.scores.detach().float().softmax(1).numpy()
    count = probabilities.shape[1]
    names = list(map(str, range(count) if classes is None else classes))
    if len(names) != count:
        raise ValueError(f"The model scores {count} classes, but {len(names)} are named.")
    if label is None:
        targets = np.argsort(-probabilities, 1, kind="stable")[:, : 3 if len(x) == 1 else 1]
    elif isinstance(label, str) and label not in names:
        raise ValueError(f"There is no class {label!r}. Choose from {', '.join(names)}.")
    else:
        targets = np.full((len(x), 1), names.index(label) if isinstance(label, str) else label)
    heats, tiles = [cam.heat(column) for column in targets.T], []
    images = map(stretched, x.detach().float().numpy()) if pixels is None else pixels
    for row, image in enumerate(images):
        tiles.append(Tile(image, "input"))
        for heat, target in zip(heats, targets[row], strict=True):
            caption = f"{shortened(names[target])}: {probabilities[row, target]:.1%}"
            note = "" if heat[row].any() else ", no evidence"
            tiles.append(Tile(_overlaid(image, heat[row]), caption + note))
    heading = f"Grad-CAM at {cam.tap.title}"
    return grid([Section(heading, tiles)], min(_COLUMNS, len(tiles)), _TILE_INCHES)


def _overlaid(image: Array, heat: Array) -> Array:
    """Over the image in grey, so that all colour is evidence."""
    enlarged = resized(heat[None] / (heat.max() or 1), *image.shape[1:])[0]
    colours = colormaps["turbo"](enlarged.clip(0, 1))[..., :3].transpose(2, 0, 1)
    return (image.clip(0, 1).mean(0) + colours) / 2
