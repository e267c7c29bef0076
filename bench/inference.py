"""CPU inference beside PyTorch and ONNX Runtime: python bench/inference.py MODEL..."""

import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
import torch

import pycnn
from pycnn.bench.timing import Timer, race
from pycnn.bench.worker import settle
from pycnn.models import ARCHITECTURES


def implementations(name: str, images: np.ndarray, folder: Path) -> dict[str, Callable[[], Any]]:
    model = ARCHITECTURES[name].build(pycnn.nn).to("cpu").eval()
    compiled, x = pycnn.compile(model), pycnn.tensor(images, device="cpu")

    twin = ARCHITECTURES[name].build(torch.nn).eval()
    twin.load_state_dict({key: torch.tensor(t.numpy()) for key, t in model.state_dict().items()})
    twin.to(memory_format=torch.channels_last)
    twin_x = torch.tensor(images).contiguous(memory_format=torch.channels_last)

    pycnn.export_onnx(model, x, folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    feed = {session.get_inputs()[0].name: images}
    return {
        "pycnn": lambda: compiled(x).numpy(),
        "pycnn-eager": lambda: model(x).numpy(),
        "torch": lambda: twin(twin_x).numpy(),
        "onnxruntime": lambda: session.run(None, feed)[0],
    }


def timers(runs: dict[str, Callable[[], Any]]) -> dict[str, Timer]:
    latest = None

    def seconds(run: Callable[[], Any], calls: int) -> float:
        nonlocal latest
        if latest is not run:
            settle()  # the last implementation's threads may still be spinning
            latest = run
        return timeit.timeit(run, number=calls)

    return {key: partial(seconds, run) for key, run in runs.items()}


def compare(name: str, batch: int) -> str:
    shape = batch, *ARCHITECTURES[name].batch_shape[1:]
    with TemporaryDirectory() as folder:
        runs = implementations(
            name, np.random.default_rng(0).random(shape, np.float32), Path(folder)
        )
    with pycnn.no_grad(), torch.inference_mode():
        expected = runs["torch"]()
        for run in runs.values():
            np.testing.assert_allclose(run(), expected, atol=1e-3 * np.abs(expected).max())
        timings = race(timers(runs), rounds=3)
    return "  ".join(f"{key} {timing.seconds * 1e3:.3g} ms" for key, timing in timings.items())


if __name__ == "__main__":
    for name in sys.argv[1:]:
        for batch in (1, ARCHITECTURES[name].batch_shape[0]):
            print(f"{name}, batch {batch}:  {compare(name, batch)}", flush=True)
