"""The data and the options of the runs in format_1/, which commit 747a5a9 wrote with this script.

Each run has finished, and has kept its checkpoint of step 4 of 7.
"""

import json
import tempfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import pycnn
import pycnn.data
from pycnn import nn

FOLDER = Path(__file__).with_name("format_1").absolute()
OPTIONS = {"steps": 7, "batch_size": 8, "lr": 0.02, "shift": 1, "flip": True, "standardise": True}
# The pixels' type and range, and where they lie: in arrays, or in files with these folders.
CASES = {
    "byte-files": ("u1", 0, 255, "{label}/{row}.png"),
    "byte-parts": ("u1", 0, 255, "{part}/00{label}/{row}.png"),
    "byte-arrays": ("u1", 0, 100, None),
    "16-bit-files": ("u2", 0, 65535, "{label}/{row}.png"),
    "12-bit-files": ("u2", 0, 4095, "{label}/{row}.png"),
    "16-bit-arrays": ("u2", 0, 4095, None),
    "float-files": ("f4", 0, 1, "{label}/{row}.tif"),
    "float-arrays": ("f4", -1, 1, None),
    "large-float-arrays": ("f8", 0, 1000, None),
}


def pictures(case, count, seed):
    dtype, low, high, _ = CASES[case]
    labels, channels = np.arange(count) % 3, (3,) * (case == "byte-files")
    shares = np.random.RandomState(seed).uniform(0, 0.4, (count, 10, 10, *channels))
    shares[np.arange(count), 1 + 3 * labels] += 0.6
    return (low + shares * (high - low)).astype(dtype), labels


def source(case, name, count, seed):
    """Arrays, or a folder of that name."""
    images, labels = pictures(case, count, seed)
    if CASES[case][3] is None:
        return images, labels
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        part = ("train", "train", "val", "test")[row % 4]
        path = Path(name, CASES[case][3].format(part=part, label=label, row=row))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path, **{"compress_level": 0} if path.suffix == ".png" else {})
    return name


def training_data(case):
    return source(case, "data", 48, seed=0)


def new_inputs(case):
    inputs = source(case, "new", 6, seed=1)
    return inputs if isinstance(inputs, str) else inputs[0]


def module(case):
    """None for the one run of a named model, which takes more room."""
    if case == "byte-files":
        return None
    pycnn.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3, 2), nn.BatchNorm2d(2), nn.ReLU(), nn.Dropout(0.1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, 3))


if __name__ == "__main__":
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            data = training_data(case)
            if isinstance(data, str):
                data = replace(pycnn.data.load(data), name=data)
            model = module(case) or "shapes"
            run = pycnn.fit(model, data, out=FOLDER / case, checkpoint_every=4, **OPTIONS)
            predictions = pycnn.predict(run, new_inputs(case))
            (FOLDER / case / "predictions.json").write_text(json.dumps(predictions) + "\n")
