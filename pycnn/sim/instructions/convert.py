"""Conversions between numeric types."""

from functools import partial

import numpy as np

from pycnn.sim import rounding
from pycnn.sim.decoder import Decoder, Run, instruction
from pycnn.sim.instructions.elementwise import Function, apply, elementwise
from pycnn.sim.types import BF16, F32, F64, FLOATS, INTEGERS, PAIRS, S8, SIGNED, U8, U32, UNSIGNED

_TYPES = INTEGERS | FLOATS | {"u8": U8, "s8": S8}


@instruction("cvt")
def convert(decoder: Decoder) -> Run:
    if decoder.option("tf32"):
        return _to_tf32(decoder)
    if pair := decoder.option(*PAIRS):
        return _to_pair(decoder, PAIRS[pair])
    result, source = decoder.type(_TYPES), decoder.type(_TYPES)
    target = decoder.target(result, or_wider=result.kind in "iu")
    slot = decoder.source(source, or_wider=source.kind in "iu")
    stages = _stages(decoder, result, source)

    # Integers may sit in wider registers: a source is truncated, a result extended.
    held_as, kept_as = (decoder.slots.dtypes[each].itemsize for each in (slot, target))
    if held_as > source.itemsize:
        stages.insert(0, _cast(source))
        source = UNSIGNED[held_as]
    if kept_as > result.itemsize:
        stages.append(_cast(SIGNED[kept_as]))
    return apply(_chain(stages), target, [(slot, source)])


def _cast(dtype: np.dtype) -> Function:
    return lambda values: values.astype(dtype)


def _chain(stages: list[Function]) -> Function:
    def run_stages(values: np.ndarray) -> np.ndarray:
        for stage in stages:
            values = stage(values)
        return values

    return stages[0] if len(stages) == 1 else run_stages


def _stages(decoder: Decoder, result: np.dtype, source: np.dtype) -> list[Function]:
    flush: list[Function] = [rounding.flush_to_zero] if decoder.option("ftz") else []
    saturates = decoder.option("sat")
    stages = flush.copy() if source is F32 else []
    if result.kind in "iu":
        if source.kind not in "iu":
            whole = rounding.TO_INTEGER[decoder.choice(*rounding.TO_INTEGER)]
            nan = 1 << 8 * result.itemsize - 1 if 8 in (source.itemsize, result.itemsize) else 0
            return [*stages, _cast(F64), whole, partial(_float_to_integer, dtype=result, nan=nan)]
        return [partial(_clamp, dtype=result) if saturates else _cast(result)]

    if source.kind in "iu":
        mode = decoder.choice(*rounding.MODES)
        stages.append(partial(_integer_to_float, dtype=result, mode=mode))
    elif result.itemsize < source.itemsize or (result.itemsize == 2 and result is not source):
        stages.append(_narrowing(decoder, result))
    elif whole_mode := decoder.option(*rounding.TO_INTEGER):
        stages += [rounding.TO_INTEGER[whole_mode], _cast(result)]
    else:
        stages.append(_cast(result))
    return stages + flush * (result is F32) + [rounding.saturate] * bool(saturates)


def _narrowing(decoder: Decoder, dtype: np.dtype) -> Function:
    narrow = partial(rounding.narrow, dtype=dtype, mode=decoder.option(*rounding.MODES) or "rn")
    return (lambda a: narrow(np.maximum(a, 0))) if decoder.option("relu") else narrow


def _clamp(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    wanted, possible = np.iinfo(dtype), np.iinfo(values.dtype)
    return values.clip(max(wanted.min, possible.min), min(wanted.max, possible.max)).astype(dtype)


def _float_to_integer(whole: np.ndarray, dtype: np.dtype, nan: int) -> np.ndarray:
    """Saturates, and gives the bits `nan` for a NaN."""
    limits = np.iinfo(dtype)
    result = np.maximum(whole, limits.min).astype(dtype)
    result[whole >= float(limits.max)] = limits.max
    result.view(UNSIGNED[dtype.itemsize])[np.isnan(whole)] = nan
    return result


def _integer_to_float(values: np.ndarray, dtype: np.dtype, mode: str) -> np.ndarray:
    nearest = rounding.narrow(values.astype(F64), dtype) if dtype is BF16 else values.astype(dtype)
    if mode == "rn":
        return nearest
    low = (
        values & 0x7F if values.itemsize < 8 else values & 0xFFFF
    )  # both parts are exact in float64
    error = ((values - low).astype(F64) - nearest.astype(F64)) + low
    return rounding.directed(nearest, error, mode)


def _to_pair(decoder: Decoder, dtype: np.dtype) -> Run:
    decoder.needs_architecture(80)
    decoder.require("f32")
    narrow = _narrowing(decoder, dtype)

    def pack(high: np.ndarray, low: np.ndarray) -> np.ndarray:
        return narrow(np.stack([low, high], axis=1).ravel()).view(U32)

    return elementwise(decoder, pack, U32, F32, F32)


def _to_tf32(decoder: Decoder) -> Run:
    decoder.needs_architecture(80)
    decoder.require("f32")
    mode = decoder.choice("rna", "rn", "rz")

    def round_off(values: np.ndarray) -> np.ndarray:
        bits = values.view(U32)
        carry = {"rna": 0x1000, "rz": 0}[mode] if mode != "rn" else 0xFFF + (bits >> 13 & 1)
        return np.where(np.isnan(values), np.uint32(0x7FFFE000), (bits + carry) & 0xFFFFE000)

    return elementwise(decoder, round_off, U32, F32)
