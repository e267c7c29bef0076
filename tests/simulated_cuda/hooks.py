"""Diverts CuPy's wrappers of the CUDA runtime and driver to `api`. All above them stays real.

Python callers find a wrapper as an attribute of its module. Cython callers copy a C pointer from
the module's `__pyx_capi__` as they are imported, so both are replaced before `import cupy`.
"""

import ctypes
import re
import sys
from functools import cache

from cupy_backends.cuda.api import driver, runtime

from simulated_cuda import shared_library
from simulated_cuda.cupy_api import CupyApi, release

REAL_GPU = "A real GPU is visible. To simulate one, hide it with CUDA_VISIBLE_DEVICES=''."

api = None  # of the machine that is being simulated

# Destructors call these, perhaps when their machine has gone.
_RELEASES = "free", "streamDestroy", "eventDestroy", "graphDestroy", "graphExecDestroy"
_RELEASES += ("moduleUnload",)

# A ctypes callback would swallow exceptions, so each C function is compiled. It returns the value
# that makes Cython look for one.
_FUNCTION = """
PyObject* {name}_target;
{result} {name}_hook({parameters}) {{
  PyObject* value = PyObject_CallFunction({name}_target, "({codes})"{arguments});
  {finish}
}}
"""
_CONVERT = """if (!value) return {failure};
  const {result} number = {conversion}(value);
  Py_DECREF(value);
  return number;"""

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


@cache
def install():
    """Whether the hooks are in place. A process that sees a real GPU is left alone.

    CuPy keeps streams, modules and the number of GPUs for good, so one process cannot have both.
    """
    try:
        if runtime.getDeviceCount():
            return False
    except runtime.CUDARuntimeError:
        pass
    if "cupy" in sys.modules:
        raise RuntimeError("CuPy has been imported already, so its calls cannot be diverted.")
    modules = {name: module for module in (runtime, driver) for name in module.__pyx_capi__}
    names = [name for name in (*_RELEASES, *vars(CupyApi)) if name in modules]
    signatures = {name: _capsule_name(modules[name].__pyx_capi__[name]) for name in names}
    functions = "".join(_c_function(name, signatures[name].decode()) for name in names)
    source = f'#include <Python.h>\nextern "C" {{{functions}}}'
    library = ctypes.CDLL(shared_library.build("cupy_hooks.so", source))
    for name in names:
        module = modules[name]
        # _ensure_context has no Python form. With no GPU, it fails as getDevice does.
        real = getattr(module, name, runtime.getDevice)
        target = release if name in _RELEASES else _diverted(name, real)
        setattr(module, name, target)
        ctypes.c_void_p.in_dll(library, f"{name}_target").value = id(target)
        module.__pyx_capi__[name] = _new_capsule(library[f"{name}_hook"], signatures[name], None)
        # The C code and the capsules point to these, even while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((target, signatures[name])))
    return True


def _diverted(name, real):
    return lambda *args: (getattr(api, name) if api else real)(*args)


def _c_function(name, signature):
    result, listed = (part.strip() for part in re.fullmatch(r"(.*?)\((.*)\)", signature).groups())
    if result.startswith("struct __pyx_obj"):
        result = "PyObject *"
    # Cython's own parameters, and then the optional ones, come last and are not needed.
    listed = listed.partition("int __pyx_skip_dispatch")[0].removeprefix("void")
    types = [each.strip() for each in listed.split(",") if each.strip()]
    objects = [kind == "PyObject *" for kind in types]
    convert = _CONVERT.format(
        result=result,
        failure=-2 if name == "funcGetAttribute" else -1 if result == "int" else 0,
        conversion="PyFloat_AsDouble" if result == "float" else "PyLong_AsLongLong",
    )
    return _FUNCTION.format(
        name=name,
        result=result,
        parameters=", ".join(f"{kind} a{i}" for i, kind in enumerate(types)),
        codes="".join("O" if each else "L" for each in objects),
        arguments="".join(
            f", a{i}" if each else f", (long long)a{i}" for i, each in enumerate(objects)
        ),
        finish="return value;" if result == "PyObject *" else convert,
    )
