"""Edge, sharpen and blur filters: a convolution whose weights are set by hand.

python examples/hand_set_filters.py photo.jpg --out filtered.png
"""

import argparse

import numpy as np
from PIL import Image, ImageOps

import pycnn
import pycnn.nn.functional as F

SOBEL = np.outer([1, 2, 1], [-1, 0, 1])
SHARPEN = np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]])
BLUR = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256


def apply(kernel, image):
    """Filters each colour on its own, as a depthwise convolution."""
    weights = np.tile(kernel, (3, 1, 1, 1)).astype(np.float32)
    return F.conv2d(image, pycnn.tensor(weights), padding="same", groups=3)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image")
parser.add_argument("--out", default="filtered.png")
args = parser.parse_args()

photo = ImageOps.exif_transpose(Image.open(args.image)).convert("RGB")
image = pycnn.tensor(np.asarray(photo).transpose(2, 0, 1)[None]).float()
edges = (apply(SOBEL, image) ** 2 + apply(SOBEL.T, image) ** 2).sqrt() / 2
panels = pycnn.cat([image, edges, apply(SHARPEN, image), apply(BLUR, image)], dim=3)
pixels = panels.clamp(0, 255).numpy()[0].transpose(1, 2, 0)
Image.fromarray(pixels.round().astype(np.uint8)).save(args.out)
print(f"Wrote {args.out}: the original, its edges, sharpened, blurred.")
