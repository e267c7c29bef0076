"""Running an op on images along the dimensions of signals (N, C, L) and volumes (N, C, D, H, W).

Both are stored channels-last, so they are seen as images without a copy.
"""

from collections.abc import Callable

from pycnn.core import Tensor
from pycnn.core.primitives.orders import as_maps, images_of

ImageOp = Callable[[Tensor], Tensor]


def from_images(images: Tensor, like: Tensor) -> Tensor:
    """Undoes `images_of(like)`, after an op that may have changed the images' channels and size."""
    _, channels, *sizes = images.shape
    kept = sizes[max(4 - like.ndim, 0) :]
    return as_maps(images, (like.shape[0], channels, *like.shape[2:-2], *kept))


def over_planes(op: ImageOp, x: Tensor) -> Tensor:
    """The op on the last two dimensions. A signal is an image one row high."""
    return op(x) if x.ndim == 4 else from_images(op(images_of(x)), x)


def depth_as_rows(x: Tensor) -> Tensor:
    """Volumes as images with a row for each plane."""
    n, c, depth, height, width = x.shape
    return as_maps(x, (n, c, depth, height * width))


def along_depth(op: ImageOp, x: Tensor) -> Tensor:
    """An op that keeps the width of images, on `depth_as_rows(x)`."""
    y = op(depth_as_rows(x))
    return as_maps(y, (*y.shape[:3], *x.shape[3:]))
