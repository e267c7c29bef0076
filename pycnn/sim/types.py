"""PTX's scalar types as NumPy dtypes."""

import ml_dtypes
import numpy as np

WARP = 32

PRED = np.dtype(np.bool_)
U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
S8, S16, S32, S64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
F16, F32, F64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
BF16 = np.dtype(ml_dtypes.bfloat16)

UNSIGNED = {dtype.itemsize: dtype for dtype in (U8, U16, U32, U64)}
SIGNED = {dtype.itemsize: dtype for dtype in (S8, S16, S32, S64)}

BITS = {"b16": U16, "b32": U32, "b64": U64}
INTEGERS = {"u16": U16, "u32": U32, "u64": U64, "s16": S16, "s32": S32, "s64": S64}
BYTES = {"b8": U8, "u8": U8, "s8": S8}
FLOATS = {"f16": F16, "bf16": BF16, "f32": F32, "f64": F64}
PAIRS = {"f16x2": F16, "bf16x2": BF16}  # two elements in a 32-bit register, the low half first
SCALARS = BITS | INTEGERS | BYTES | FLOATS
DECLARABLE = SCALARS | {"pred": PRED, "f16x2": U32, "bf16x2": U32}


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
