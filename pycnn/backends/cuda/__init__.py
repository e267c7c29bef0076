"""The CUDA back end: on a GPU through CuPy, or on the simulator."""

from importlib.util import find_spec

from pycnn.backends import Device, DeviceUnavailable
from pycnn.backends.cuda.arch import ARCHS

_GET_CUDA = (
    "Install it with `pip install 'pycnn[cuda13]'`, or 'pycnn[cuda12]' for a driver older than 580."
)


def open_device(name: str) -> Device:
    """The device "cuda:N" or "sim:sm_XX". Where a package is missing, nothing heavy is imported."""
    kind, _, which = name.partition(":")
    if kind == "cuda":
        _require(name, "cupy", _GET_CUDA)
        _require_nvrtc(name, _GET_CUDA)
        from pycnn.backends.cuda.gpu import Gpu

        return Gpu(int(which))
    if which not in ARCHS:
        raise ValueError(f"The simulator has no architecture {which!r}: use one of {list(ARCHS)}.")
    advice = "Install it with `pip install 'pycnn[sim]'`."
    _require(name, "numba", advice)
    _require_nvrtc(name, advice)
    from pycnn.backends.cuda.simulated import SimulatedGpu

    return SimulatedGpu(ARCHS[which])


def _require(name: str, package: str, advice: str) -> None:
    if find_spec(package) is None:
        raise DeviceUnavailable(f"The device {name} needs the package {package}. {advice}")


def _require_nvrtc(name: str, advice: str) -> None:
    try:
        from pycnn.backends.cuda import compiler

        compiler.version()
    except (ImportError, RuntimeError) as error:
        raise DeviceUnavailable(f"The device {name} needs NVRTC. {advice} ({error})") from error
