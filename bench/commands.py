"""Whole commands beside a PyTorch script for the same job: python bench/commands.py [SCALE...]

A scale of 1 is 60,000 training and 10,000 test images of 28x28, and one epoch of `lenet5`.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from pycnn.data.images import Form
from pycnn.data.shapes import shapes

PYTORCH = """
import sys, numpy as np, torch
from pycnn.models import ARCHITECTURES
job, data = sys.argv[1], np.load("data.npz")
model = ARCHITECTURES["lenet5"].build(torch.nn, 1, 3).to(memory_format=torch.channels_last)
if job == "train":
    x, y = torch.from_numpy(data["x_train"])[:, None], torch.from_numpy(data["y_train"])
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    for batch in torch.randperm(len(x)).split(64):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(x[batch] / 255), y[batch]).backward()
        optimiser.step()
    torch.save(model.state_dict(), "weights.pt")
else:
    model.load_state_dict(torch.load("weights.pt"))
with torch.inference_mode():
    x = torch.from_numpy(data["x_test"])[:, None]
    guesses = torch.cat([model.eval()(batch / 255).argmax(1) for batch in x.split(256)]).numpy()
if job == "predict":
    np.savetxt("theirs.csv", np.c_[np.arange(len(x)), guesses], "%d", ",")
else:
    print((guesses == data["y_test"]).mean())
"""
KEEP_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"}
COMMANDS = {
    "train": "--model lenet5 --data data.npz --epochs 1 --batch-size 64 --out run",
    "evaluate": "run",
    "predict": "run data.npz --out ours.csv",
}


def write_data(folder: Path, scale: int) -> None:
    split, rows = shapes().train, np.arange(10_000)
    images, labels = split.read(rows, Form((28, 28), 1))[..., 0], np.asarray(split.labels)[rows]
    arrays = {"x": np.tile(images, (7 * scale, 1, 1)), "y": np.tile(labels, 7 * scale)}
    # Each image gets its number in a corner, as pycnn would not score copies of training images.
    arrays["x"][:, 0, :4] = np.arange(70_000 * scale, dtype="<u4")[:, None].view(np.uint8)
    parts = {"train": slice(60_000 * scale), "test": slice(60_000 * scale, None)}
    np.savez(
        folder / "data.npz", **{f"{k}_{p}": arrays[k][parts[p]] for k in arrays for p in parts}
    )


def measured(arguments: list[str], folder: Path, environment: dict[str, str]) -> str:
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"This failed: {arguments}")
    return f"{time.perf_counter() - start:.2f} s, {usage.ru_maxrss / 1024:.0f} MiB"


if __name__ == "__main__":
    for scale in map(int, sys.argv[1:] or (1, 10)):
        with TemporaryDirectory() as name:
            # In a process of its own, as a child's peak memory starts at its parent's.
            with ProcessPoolExecutor(1) as writer:
                writer.submit(write_data, folder := Path(name), scale).result()
            for job, options in COMMANDS.items():
                ours = measured(
                    ["-m", "pycnn", job, *options.split(), "--device", "cpu"], folder, {}
                )
                theirs = measured(["-c", PYTORCH, job], folder, KEEP_PAGES)
                print(f"{job} x{scale}:  pycnn {ours}  torch {theirs}", flush=True)
