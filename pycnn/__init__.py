"""Hand-written CUDA and SIMD kernels for convolutional nets, under a small autograd layer."""

# Names are loaded on first use, so that `pycnn --help` does not wait for NumPy.
# ruff: noqa: F401, F403

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pycnn.absent import absent
from pycnn.compile import compile

if TYPE_CHECKING:
    from pycnn import accelerator, amp, cuda, data, models, nn, optim, sim, utils
    from pycnn.api import *
    from pycnn.interop.onnx_export import export_onnx
    from pycnn.train import evaluate, fit, predict

_ELSEWHERE = {
    "export_onnx": "interop.onnx_export",
    "evaluate": "train",
    "fit": "train",
    "predict": "train",
}


def _api() -> dict[str, Any]:
    names = vars(import_module("pycnn.api"))
    return {name: value for name, value in names.items() if not name.startswith("_")}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("pycnn")
    if name in _ELSEWHERE:
        return getattr(import_module(f"pycnn.{_ELSEWHERE[name]}"), name)
    if name.isidentifier() and not name.startswith("_"):
        if find_spec(f"pycnn.{name}"):
            return import_module(f"pycnn.{name}")
        globals().update(_api())
        if name in globals():
            return globals()[name]
    return absent(__name__)(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_api(), *_ELSEWHERE})
