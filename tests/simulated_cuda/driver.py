"""The functions of a fake libcuda.so.1, as cuda.h describes them at version 12000."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path

import numpy as np
from cupy_backends.cuda.api.runtime import CUDARuntimeError

from pycnn import sim
from pycnn.dtypes import bfloat16, float16, float32
from simulated_cuda import shared_library
from simulated_cuda.machine import INVALID_VALUE

LAUNCH_FAILED = 719
ERROR_NAMES = {
    INVALID_VALUE: b"CUDA_ERROR_INVALID_VALUE",
    LAUNCH_FAILED: b"CUDA_ERROR_LAUNCH_FAILED",
}
MAX_DYNAMIC_SHARED_SIZE_BYTES, PROGRAMMATIC_STREAM_SERIALIZATION = 8, 6
FIRST_CONTEXT = 0x1000


class Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class Config(ctypes.Structure):
    _fields_ = (
        *(("grid", c_uint * 3), ("block", c_uint * 3), ("shared", c_uint), ("stream", c_void_p)),
        *(("attributes", POINTER(Attribute)), ("count", c_uint)),
    )


class KernelNode(ctypes.Structure):
    _fields_ = (
        *(("function", c_void_p), ("grid", c_uint * 3), ("block", c_uint * 3), ("shared", c_uint)),
        *(("pointers", POINTER(c_void_p)), ("unused", c_uint64 * 3)),
    )


def exported(*types):
    def mark(method):
        method.types = types
        return method

    return mark


class Driver:
    def __init__(self, machine):
        """Answers for the library at `path`, for as long as it lives and no other is made."""
        self.machine, self.initialised = machine, False
        source = Path(__file__).with_suffix(".cpp").read_text()
        self.path = shared_library.build("simulated_driver.so", source)
        self.modules, self.functions, self.callbacks, self.nodes = [], [], [], []
        self.find = CFUNCTYPE(c_void_p, c_char_p, c_int)(self._find)
        slot = c_void_p.in_dll(ctypes.CDLL(self.path), "find_callback")
        slot.value = ctypes.cast(self.find, c_void_p).value

    def _find(self, name, version):
        method = getattr(self, name.decode(), None)
        if method is None or version != 12000:
            return None

        def call(*args):
            try:
                method(*args)
            except CUDARuntimeError:
                return INVALID_VALUE
            except Exception as error:  # it cannot pass through C
                print(f"{name}: {error!r}")
                return LAUNCH_FAILED
            return 0

        self.callbacks.append(CFUNCTYPE(c_int, *method.types)(call))
        return ctypes.cast(self.callbacks[-1], c_void_p).value

    @exported(c_uint)
    def cuInit(self, flags):
        self.initialised = flags == 0

    @exported(POINTER(c_int))
    def cuDriverGetVersion(self, version):
        version[0] = self.machine.driver_version

    @exported(c_int, POINTER(c_char_p))
    def cuGetErrorName(self, error, name):
        name[0] = ERROR_NAMES[error]

    @exported(POINTER(c_int), c_int)
    def cuDeviceGet(self, device, ordinal):
        assert self.initialised
        device[0] = ordinal

    @exported(POINTER(c_void_p), c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = FIRST_CONTEXT + device

    @exported(POINTER(c_void_p))
    def cuCtxGetCurrent(self, context):
        context[0] = None if self.machine.context is None else FIRST_CONTEXT + self.machine.context

    @exported(c_void_p)
    def cuCtxSetCurrent(self, context):
        self.machine.context = context and context - FIRST_CONTEXT

    @exported(POINTER(c_void_p), c_void_p)
    def cuModuleLoadData(self, module, image):
        assert self.machine.context is not None
        # An ELF header comes first, and says where the file ends.
        header = ctypes.string_at(image, 64)
        same = (cubin for cubin in self.machine.cubins if cubin.startswith(header))
        self.modules.append(next(c for c in same if ctypes.string_at(image, len(c)) == c))
        module[0] = len(self.modules)

    @exported(POINTER(c_void_p), c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        self.functions.append(self.machine.load(self.modules[module - 1], name.decode()))
        function[0] = len(self.functions)

    @exported(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.machine.allow_shared(self.functions[function - 1], value)

    @exported(POINTER(Config), c_void_p, POINTER(c_void_p), c_void_p)
    def cuLaunchKernelEx(self, config, handle, pointers, extra):
        assert self.machine.context is not None and extra is None
        config, function = config[0], self.functions[handle - 1]
        attributes = {each.id: each.value[0] for each in config.attributes[: config.count]}
        overlap = bool(attributes.pop(PROGRAMMATIC_STREAM_SERIALIZATION, 0))
        assert not attributes and (self.machine.arch.capability >= 90 or not overlap)
        shape = tuple(config.grid), tuple(config.block)
        self.machine.launch(
            "native", function, *shape, pointers, config.shared, config.stream or 0, overlap
        )

    @exported(c_void_p, POINTER(c_int), c_void_p, c_void_p, POINTER(c_void_p), POINTER(c_uint64))
    def cuStreamGetCaptureInfo(self, stream, status, number, graph, nodes, count):
        assert number is graph is None
        graph = self.machine.captures[stream]
        first = len(self.nodes) + 1
        self.nodes += [(graph, at) for at in graph.ends[stream]]
        self.listed = (c_void_p * len(graph.ends[stream]))(*range(first, len(self.nodes) + 1))
        status[0], nodes[0], count[0] = 1, ctypes.addressof(self.listed), len(self.listed)

    @exported(c_void_p, c_void_p, POINTER(KernelNode))
    def cuGraphExecKernelNodeSetParams(self, executable, node, given):
        from simulated_cuda.cupy_api import graph_of

        (graph, at), new = self.nodes[node - 1], given[0]
        assert self.machine.context is not None and graph_of(executable) is graph
        assert graph_of(graph.handle) is graph  # a node lasts only as long as the captured graph
        function, shape = self.functions[new.function - 1], (tuple(new.grid), tuple(new.block))
        assert function.compiled is graph.work[at].launch.compiled and not any(new.unused)
        launch = graph.work[at].launch
        graph.work[at] = self.machine.kernel(launch, function, *shape, new.pointers, new.shared)
        self.machine.nodes_changed += 1

    @exported(
        *(c_void_p, c_int, c_uint, c_void_p, POINTER(c_uint64), POINTER(c_uint64)),
        *(POINTER(c_uint), POINTER(c_uint), c_int, c_int, c_int, c_int),
    )
    def cuTensorMapEncodeTiled(self, out, kind, rank, address, dims, strides, box, steps, *modes):
        interleave, swizzle, _, fill = modes
        assert out % 64 == 0 and interleave == fill == 0
        dtype = {6: float16, 7: float32, 9: bfloat16}[kind]
        layout = dims[:rank], strides[: rank - 1], box[:rank], steps[:rank]
        encoded = sim.TensorMap(address, dtype, *layout, (0, 32, 64, 128)[swizzle]).encode()
        ctypes.memmove(out, np.array(encoded).tobytes(), 128)
