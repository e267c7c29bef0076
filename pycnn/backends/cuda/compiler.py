"""Compiles one kernel at a time with NVRTC, which needs neither a GPU nor a driver."""

import base64
import functools
import posixpath
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from importlib import metadata
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from pycnn.backends import KERNELS
from pycnn.backends.cuda import cache
from pycnn.backends.cuda.launch import Kernel

_OPTIONS = ("-std=c++20", "-default-device", "-lineinfo")
_INCLUDE = re.compile(r'^#include "(.+?)"', re.MULTILINE)
_UNIT = """#define PYCNN_RELEASES_EARLY {releases_early:d}
#include "cuda/{source}"
#include "cuda/signature.cuh"
{definitions}
__device__ auto pycnn_signature = signature::kText<decltype({instance})>;
"""


class CompileError(RuntimeError):
    """NVRTC refused a kernel; the message holds its log."""


class Compiled(NamedTuple):
    key: str
    entry: str  # the kernel's mangled name
    ptx: str
    cubin: bytes  # empty if only PTX was asked for, as the assembler's figures below are then 0
    log: str

    def _reported(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)), default=0)

    @property
    def registers(self) -> int:
        return self._reported(r"Used (\d+) registers")

    @property
    def local_bytes(self) -> int:
        """A thread's stack frame: spills, and arrays that did not fit in registers."""
        return self._reported(r"(\d+) bytes (?:stack frame|spill stores)")

    @property
    def static_shared(self) -> int:
        if self.cubin:
            return self._reported(r"(\d+) bytes smem")
        declared = re.findall(
            r"^\s*\.shared \.align \d+ \.[a-z](\d+) [\w$]+(?:\[(\d+)\])?;", self.ptx, re.MULTILINE
        )
        return sum(int(bits) // 8 * int(count or 1) for bits, count in declared)


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed with {status.name}.")
    return values[0] if len(values) == 1 else tuple(values)


@functools.cache
def version() -> tuple[int, int]:
    return _checked(nvrtc.nvrtcVersion())


def capabilities() -> list[int]:
    """The compute capabilities that this NVRTC can target."""
    return _checked(nvrtc.nvrtcGetSupportedArchs())


def read_source(name: str) -> str:
    return (KERNELS / name).read_text(encoding="utf-8")


@functools.cache
def with_headers(name: str) -> dict[str, str]:
    """A file and all that it includes. NVRTC gets these very strings, so the key covers them."""
    files: dict[str, str] = {}

    def resolve(include: re.Match[str]) -> str:
        header = posixpath.normpath(posixpath.join(posixpath.dirname(name), include[1]))
        files.update(with_headers(header))
        return f'#include "{header}"'

    files[name] = _INCLUDE.sub(resolve, read_source(name))
    return files


def _recipe(kernel: Kernel, target: str, cubin: bool) -> tuple[str, dict[str, str], list[str]]:
    files = with_headers(f"cuda/{kernel.source}") | with_headers("cuda/signature.cuh")
    virtual = target.replace("sm_", "compute_")
    output = [f"-arch={target}", "--ptxas-options=-v"] if cubin else [f"-arch={virtual}"]
    return _UNIT.format(**kernel._asdict()), files, [*_OPTIONS, *output]


@functools.cache
def key_of(kernel: Kernel, target: str, cubin: bool) -> str:
    """A hash of everything that decides the compiler's output."""
    return cache.digest(_recipe(kernel, target, cubin), version())


def _output(program: Any, get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
    buffer = bytearray(_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)


def run_nvrtc(kernel: Kernel, target: str, cubin: bool) -> dict[str, str]:
    unit, files, options = _recipe(kernel, target, cubin)
    if version() >= (12, 9):
        options.append("--no-cache")  # a hit in the driver's cache would leave the log empty
    texts, names = ([each.encode() for each in column] for column in (files.values(), files))
    program = _checked(
        nvrtc.nvrtcCreateProgram(unit.encode(), b"unit.cu", len(files), texts, names)
    )
    try:
        instance = kernel.instance.encode()
        _checked(nvrtc.nvrtcAddNameExpression(program, instance))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)[:-1].decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"{kernel.instance} does not compile for {target}:\n{log}")
        binary = _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN) if cubin else b""
        return {
            "entry": _checked(nvrtc.nvrtcGetLoweredName(program, instance)).decode(),
            "ptx": _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)[:-1].decode(),
            "cubin": base64.b64encode(binary).decode(),
            "log": log,
        }
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def compile_kernel(kernel: Kernel, target: str, *, cubin: bool) -> Compiled:
    """PTX for a target such as "sm_80" and, if asked, the cubin that a GPU loads."""
    key = key_of(kernel, target, cubin)
    entry = cache.load("kernels", key)
    if entry is None:
        entry = run_nvrtc(kernel, target, cubin)
        cache.store("kernels", key, entry)
    return Compiled(key, **entry | {"cubin": base64.b64decode(entry["cubin"])})


def compile_all(kernels: Iterable[Kernel], target: str, cubin: bool) -> None:
    """Fills the cache on every core; NVRTC releases the GIL. Errors wait for the kernel's use."""
    pool = ThreadPoolExecutor()
    try:
        wait([pool.submit(compile_kernel, each, target, cubin=cubin) for each in set(kernels)])
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C need not wait for the whole queue


def sass(compiled: Compiled) -> str:
    """The machine code, disassembled by the package nvidia-cuda-nvdisasm."""
    try:
        files = metadata.files("nvidia-cuda-nvdisasm") or []
    except metadata.PackageNotFoundError as error:
        raise ImportError("Disassembling needs nvdisasm: `pip install 'pycnn[sim]'`.") from error
    tool = next(file.locate() for file in files if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.cubin)
        cubin.flush()
        return subprocess.check_output([tool, "--print-code", cubin.name], text=True)
