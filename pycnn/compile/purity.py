"""What is known of functions and types that are written in C, whose work cannot be observed."""

import types
from collections import OrderedDict, defaultdict, deque, namedtuple
from functools import partial, reduce
from typing import Any, Generic

import numpy as np

from pycnn.compile.names import REFLECTIVE

_PURE_MODULES = {"builtins", "math", "cmath", "_operator", "itertools"}
_IMPURE = "__import__ breakpoint compile eval exec globals hash id input locals open print"
_PURE = {reduce, np.arange, np.array, np.asarray, np.empty, np.zeros}
_PURE_TYPES = {OrderedDict, defaultdict, deque, partial, types.SimpleNamespace, np.ndarray, Generic}
_C_METHODS = types.WrapperDescriptorType, types.MethodDescriptorType

# Instances of these hold nothing that can change.
INERT = {
    *(object, bool, int, float, complex, str, bytes, range, Generic, np.ufunc, type(np.sum)),
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, types.UnionType),
    *(types.GenericAlias, types.MemberDescriptorType, types.GetSetDescriptorType, *_C_METHODS),
    type(vars(namedtuple("Pair", "first second"))["first"]),
}
# These never call a function that they are given. A profile function would not be told if they did.
_FIRST_ORDER = {abs, all, any, bool, dict, enumerate, float, int, isinstance, len, list, object}
_FIRST_ORDER |= {range, reversed, round, set, str, sum, super, tuple, zip, types.SimpleNamespace}
# The special attributes that lead neither to frames nor into the interpreter.
_HARMLESS = "call class dict enter exit getattr getitem init len name new post_init setitem wrapped"
_OUTSIDE = {"ctypes", "dump", "tofile", "tb_frame", "gi_frame", "cr_frame", "ag_frame"}
_OUTSIDE |= {"_base", "_version", "data_ptr", "storage_offset"}  # of a tensor


def leads_outside(attribute: str) -> bool:
    """Whether an attribute, of any object at all, gives access to state that is not watched."""
    if attribute.startswith("__") and attribute.endswith("__"):
        return attribute not in REFLECTIVE and attribute[2:-2] not in _HARMLESS.split()
    return attribute in _OUTSIDE


def is_native(kind: type) -> bool:
    """Whether a class is written in C."""
    for member in vars(kind).values():
        if type(member) in _C_METHODS and member.__objclass__ is kind:
            return True
        if type(member) is types.BuiltinFunctionType and member.__self__ is kind:
            return True
    return not kind.__flags__ & 1 << 9  # Py_TPFLAGS_HEAPTYPE


def is_inert(kind: type) -> bool:
    return kind in INERT or (issubclass(kind, np.generic | np.dtype) and kind is not np.void)


def is_pure(native: Any) -> bool:
    """Whether calling a C function or class reads and changes nothing but its arguments."""
    if isinstance(native, type) and (native in _PURE_TYPES or is_inert(native)):
        return True
    if native.__name__ in _IMPURE.split() or native.__name__.endswith(("getter", "caller")):
        return False
    return native in _PURE or native.__module__ in _PURE_MODULES


def calls_nothing(native: Any) -> bool:
    is_error = isinstance(native, type) and issubclass(native, BaseException)
    return is_error or native in _FIRST_ORDER or native.__module__ == "math"
