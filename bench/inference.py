"""Compiled CPU inference beside OpenVINO, ONNX Runtime and PyTorch.

python bench/inference.py MODEL... [--batch N] [--plan]
"""

import sys
import timeit
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
import torch

import pycnn
from pycnn.backends import get_device
from pycnn.bench.timing import Timer, race, settle
from pycnn.core.precision import fastest_precision
from pycnn.models import ARCHITECTURES

Runs = dict[str, Callable[[], np.ndarray]]
THREADS = pycnn.get_num_threads()


def with_pycnn(compiled: Any, images: np.ndarray) -> Runs:
    x = pycnn.tensor(images, device="cpu")
    names = "float32", fastest_precision(get_device("cpu"))
    return {f"pycnn {name}": lambda: compiled(x).float().numpy() for name in names}


def precision_of(key: str) -> Any:
    """pycnn's is a mode, which holds for a whole loop of calls."""
    return pycnn.precision(key.split()[1] if key.startswith("pycnn") else "float32")


def with_openvino(path: Path, images: np.ndarray) -> Runs:
    sys.modules["openvino.tools.ovc"] = None  # its converter reports each import to its makers
    import openvino

    core, runs = openvino.Core(), {}
    model = core.read_model(path)
    model.reshape(images.shape)
    for capability, name in {"FP32": "f32", "BF16": "bf16", "FP16": "f16"}.items():
        if capability in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            settings = {
                "PERFORMANCE_HINT": "LATENCY",
                "INFERENCE_NUM_THREADS": THREADS,
                "INFERENCE_PRECISION_HINT": name,
            }
            request = core.compile_model(model, "CPU", settings).create_infer_request()
            request.set_input_tensor(openvino.Tensor(images))
            runs[f"openvino {name}"] = partial(_infer, request)
    return runs


def _infer(request: Any) -> np.ndarray:
    return request.infer(share_inputs=True, share_outputs=True)[0]


def with_onnxruntime(path: Path, images: np.ndarray) -> Runs:
    """It has no faster floating-point type on x86."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options)
    feed = {session.get_inputs()[0].name: images}
    return {"onnxruntime": lambda: session.run(None, feed)[0]}


def with_torch(name: str, model: Any, images: np.ndarray) -> Runs:
    twin = ARCHITECTURES[name].build(torch.nn).eval()
    twin.load_state_dict({key: torch.tensor(t.numpy()) for key, t in model.state_dict().items()})
    twin.to(memory_format=torch.channels_last)
    x = torch.tensor(images).contiguous(memory_format=torch.channels_last)
    return {"torch": lambda: twin(x).numpy()}


def timers(runs: Runs) -> dict[str, Timer]:
    latest = None

    def seconds(key: str, calls: int) -> float:
        nonlocal latest
        if latest != key:
            settle()  # the last implementation's threads may still be spinning
            latest = key
        with precision_of(key):
            return timeit.timeit(runs[key], number=calls)

    return {key: partial(seconds, key) for key in runs}


def compare(name: str, batch: int, show_plan: bool) -> float:
    """Prints the times, and gives the faster peer's over pycnn's, each at its best precision."""
    architecture = ARCHITECTURES[name]
    images = np.random.default_rng(0).random((batch, *architecture.batch_shape[1:]), np.float32)
    model = architecture.build(pycnn.nn).to("cpu").eval()
    compiled = pycnn.compile(model)
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        pycnn.export_onnx(model, pycnn.tensor(images[:1], device="cpu"), path)
        peers = with_openvino(path, images) | with_onnxruntime(path, images)
    ours = with_pycnn(compiled, images)
    runs = ours | peers | with_torch(name, model, images)
    with pycnn.no_grad(), torch.inference_mode():
        expected = runs["torch"]()
        for key, run in runs.items():
            bound = (5e-2 if "16" in key else 1e-3) * np.abs(expected).max()
            np.testing.assert_allclose(precision_of(key)(run)(), expected, atol=bound, err_msg=key)
        times = {key: timing.seconds for key, timing in race(timers(runs), rounds=3).items()}
    ratio = min(map(times.get, peers)) / min(map(times.get, ours))
    listed = "  ".join(f"{key} {seconds * 1e3:.3g}" for key, seconds in times.items())
    print(f"{name}, batch {batch}, ms:  {listed}  ratio {ratio:.2f}", flush=True)
    if show_plan:
        print(compiled.plan())
    return ratio


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=ARCHITECTURES)
    parser.add_argument("--batch", type=int, help="by default 1, then the model's usual batch")
    parser.add_argument("--plan", action="store_true", help="also print each kernel's time")
    given = parser.parse_args()
    torch.set_num_threads(THREADS)
    ratios = [
        compare(name, batch, given.plan)
        for name in given.models
        for batch in ([given.batch] if given.batch else [1, ARCHITECTURES[name].batch_shape[0]])
    ]
    print(f"geometric mean {geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")
