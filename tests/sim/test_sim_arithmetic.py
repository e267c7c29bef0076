"""What NVRTC emits for C++ arithmetic gives the results that C++ defines."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from sim_support import kernel

from pycnn import sim

N = 256
BF16 = ml_dtypes.bfloat16
HALVES = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>"


def evaluate(ctype, expressions, a, b, result=None, result_dtype=None, **compilation):
    """Each C++ expression of a and b, by name. One kernel computes them all."""
    stores = "\n".join(f"out[{row * N} + i] = {text};" for row, text in enumerate(expressions))
    parameters = f"const {ctype}* as, const {ctype}* bs, {result or ctype}* out"
    ptx = kernel(parameters, f"auto a = as[i], b = bs[i];\n{stores}", **compilation)
    out = np.zeros((len(expressions), N), result_dtype or a.dtype)
    sim.launch(ptx, "k", N // 64, 64, [a, b, out])
    return dict(zip(expressions, out, strict=True))


def truncated_quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def random_integers(dtype, seed):
    """Of every magnitude, and never zero."""
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, N, dtype)
    values >>= rng.integers(0, limits.bits - 1, N).astype(dtype)
    return np.where(values == 0, 3, values).astype(dtype)


def check_integers(ctype, dtype, cases):
    modulus = 2 ** np.iinfo(dtype).bits
    a, b = random_integers(dtype, 0), random_integers(dtype, 1)
    for text, got in evaluate(ctype, cases, a, b).items():
        expected = [value % modulus for value in map(cases[text], a.tolist(), b.tolist())]
        assert [value % modulus for value in got.tolist()] == expected, text


@pytest.mark.parametrize(
    ("ctype", "dtype", "high"),
    [
        ("int", np.int32, "__mulhi(a, b)"),
        ("unsigned", np.uint32, "__umulhi(a, b)"),
        ("long long", np.int64, "__mul64hi(a, b)"),
        ("unsigned long long", np.uint64, "__umul64hi(a, b)"),
        ("short", np.int16, "a * b >> 16"),
        ("unsigned char", np.uint8, "a * b >> 8"),
        ("signed char", np.int8, "a * b >> 8"),
    ],
)
def test_integer_operators(ctype, dtype, high):
    bits = np.iinfo(dtype).bits
    cases = {
        "a + b": lambda a, b: a + b,
        "a - b": lambda a, b: a - b,
        "a * b + a": lambda a, b: a * b + a,
        high: lambda a, b: a * b >> bits,
        "a / b": truncated_quotient,
        "a % b": lambda a, b: a - b * truncated_quotient(a, b),
        "a / 7": lambda a, b: truncated_quotient(a, 7),
        "a >> (b & 7)": lambda a, b: a >> (b & 7),
        "a << (b & 7)": lambda a, b: a << (b & 7),
        "a >> 3 & 15": lambda a, b: a >> 3 & 15,
        "(a & b) ^ (~a | 5)": lambda a, b: (a & b) ^ (~a | 5),
        "a < b ? a : b": min,
        "a > b ? a : b": max,
        "a < 0 ? -a : a": lambda a, b: abs(a),
        "(a < b) + 2 * (a >= 9 && b != 3)": lambda a, b: (a < b) + 2 * (a >= 9 and b != 3),
        "(signed char)a": lambda a, b: (a + 128) % 256 - 128,
    }
    check_integers(ctype, dtype, cases)


def test_bit_intrinsics():
    def dot(a, a_part, b, b_part):
        left, right = np.uint32([a]).view(a_part), np.uint32([b]).view(b_part)
        return int(left.astype(int) @ right[: len(left)])

    cases = {
        "__popc(a)": lambda a, b: a.bit_count(),
        "__clz(a)": lambda a, b: 32 - a.bit_length(),
        "__clzll(a)": lambda a, b: 64 - a.bit_length(),
        "__ffs(a)": lambda a, b: (a & -a).bit_length(),
        "__brev(a)": lambda a, b: int(f"{a:032b}"[::-1], 2),
        "__byte_perm(a, b, 0x5041)": lambda a, b: int.from_bytes(
            [b >> 8 & 255, a & 255, b & 255, a >> 8 & 255]
        ),
        "__funnelshift_l(a, b, b)": lambda a, b: (b << 32 | a) << (b & 31) >> 32,
        "__funnelshift_rc(a, b, b)": lambda a, b: (b << 32 | a) >> min(b, 32),
        "a << 13 | a >> 19": lambda a, b: a << 13 | a >> 19,
        "__usad(a, b, 5)": lambda a, b: abs(a - b) + 5,
        "__dp4a(a, b, 5u)": lambda a, b: dot(a, "u1", b, "u1") + 5,
        "__dp4a((int)a, (int)b, 5)": lambda a, b: dot(a, "i1", b, "i1") + 5,
        "__dp2a_lo(a, b, 5u)": lambda a, b: dot(a, "u2", b, "u1") + 5,
        "__dp2a_hi((int)a, (int)b, 5)": lambda a, b: dot(a, "i2", b >> 16, "i1") + 5,
        "__umul24(a, b)": lambda a, b: (a & 0xFFFFFF) * (b & 0xFFFFFF),
        "(int)(a << 4) >> 20": lambda a, b: ((a >> 16 & 0xFFF) ^ 0x800) - 0x800,
    }
    check_integers("unsigned", np.uint32, cases)


def test_instructions_that_only_inline_ptx_reaches():
    cases = {
        "lop3.b32 %0, %1, %2, 0xff00, 0xca;": lambda a, b: a & b | ~a & 0xFF00,
        "bfi.b32 %0, %1, %2, 4, 8;": lambda a, b: b & ~0xFF0 | (a & 0xFF) << 4,
        "bfe.s32 %0, %1, 4, 8;": lambda a, b: ((a >> 4 & 0xFF) ^ 0x80) - 0x80,
        "bfind.u32 %0, %1;": lambda a, b: a.bit_length() - 1,
        "prmt.b32 %0, %1, 0, 0x4480;": lambda a, b: a & 0xFF | (a >> 7 & 1) * 0xFF00,
        "shr.u32 %0, %1, %2;": lambda a, b: a >> min(b, 32),
        "shr.s32 %0, %1, %2;": lambda a, b: ((a ^ 2**31) - 2**31) >> min(b, 32),
        "cvt.sat.u8.u32 %0, %1;": lambda a, b: min(a, 255),
        "{.reg .b32 x; add.cc.u32 x, %1, -99; addc.u32 %0, 0, 0;}": lambda a, b: a >= 99,
        "{.reg .b32 x; sub.cc.u32 x, %1, %2; subc.u32 %0, 7, 0;}": lambda a, b: 7 - (a < b),
        "set.lt.u32.u32 %0, %1, %2;": lambda a, b: -(a < b),
        "{.reg .pred p, q; setp.gt.u32 p, %2, 99; setp.lt.and.u32 p|q, %1, %2, !p;"
        "selp.u32 %0, 1, 0, q;}": lambda a, b: a >= b and b <= 99,
    }
    call = '[=] {{ unsigned d; asm("{}" : "=r"(d) : "r"(a), "r"(b)); return d; }}()'
    check_integers("unsigned", np.uint32, {call.format(text): f for text, f in cases.items()})


FUNCTIONS = {
    "a * b + a": lambda a, b: a * b + a,
    "a / b": np.divide,
    "1 / b": lambda a, b: 1 / b,
    "sqrt(b)": lambda a, b: np.sqrt(b),
    "rsqrt(b)": lambda a, b: b**-0.5,
    "cbrt(a)": lambda a, b: np.cbrt(a),
    "exp(a)": lambda a, b: np.exp(a),
    "exp2(a)": lambda a, b: np.exp2(a),
    "expm1(a)": lambda a, b: np.expm1(a),
    "log(b)": lambda a, b: np.log(b),
    "log(a)": lambda a, b: np.log(a),
    "log2(b)": lambda a, b: np.log2(b),
    "log1p(b)": lambda a, b: np.log1p(b),
    "tanh(a)": lambda a, b: np.tanh(a),
    "erf(a)": lambda a, b: np.vectorize(math.erf)(a),
    "erfc(a)": lambda a, b: np.vectorize(math.erfc)(a),
    "pow(b, a)": lambda a, b: b**a,
    "sin(a)": lambda a, b: np.sin(a),
    "cos(a * 1048576 * 4096)": lambda a, b: np.cos(a * 2.0**32),
    "atan2(a, b)": np.arctan2,
    "fmod(a, b)": np.fmod,
    "floor(a) + 3 * ceil(a) + 5 * rint(a) + 7 * trunc(a)": lambda a, b: (
        np.floor(a) + 3 * np.ceil(a) + 5 * np.rint(a) + 7 * np.trunc(a)
    ),
    "round(a)": lambda a, b: np.copysign(np.floor(abs(a) + 0.5), a),
    "fmax(a, b)": np.fmax,
    "fmin(a, b)": np.fmin,
    "copysign(b, a)": lambda a, b: np.copysign(b, a),
    "isnan(a) + 2 * isinf(a) + 4 * !(a <= b)": lambda a, b: (
        np.isnan(a) + 2 * np.isinf(a) + 4 * ~(a <= b)
    ),
}


@pytest.mark.parametrize(("ctype", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_mathematical_functions(ctype, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(-6, 6, N).astype(dtype), rng.uniform(0.01, 9, N).astype(dtype)
    a[:5] = 0, np.inf, -np.inf, np.nan, 2.5
    for text, got in evaluate(ctype, FUNCTIONS, a, b).items():
        with np.errstate(all="ignore"):
            expected = FUNCTIONS[text](a.astype(float), b.astype(float))
        np.testing.assert_allclose(got, expected, rtol=6 * np.finfo(dtype).eps, err_msg=text)


@pytest.mark.parametrize(("ctype", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_rounding_modes(ctype, dtype):
    """Each result is the neighbour of the exact value on the side that its mode names."""
    letter, fma = ("f", "fmaf") if ctype == "float" else ("d", "fma")
    exact = {
        f"__{letter}add_MODE(a, b)": lambda a, b: a + b,
        f"__{letter}mul_MODE(a, b)": lambda a, b: a * b,
        f"__{letter}div_MODE(a, b)": lambda a, b: a / b,
        f"__{fma}_MODE(a, a, b)": lambda a, b: a * a + b,
        f"__ll2{ctype}_MODE((long long)(a * 0x1p40) * 4099 + 1)": lambda a, b: (
            int(a * 2**40) * 4099 + 1
        ),
    }
    cases = {
        text.replace("MODE", m): (m, f)
        for text, f in exact.items()
        for m in ("rn", "rz", "rd", "ru")
    }
    a, b = np.random.default_rng(0).uniform(-9, 9, (2, N)).astype(dtype)
    for text, results in evaluate(ctype, cases, a, b).items():
        mode, function = cases[text]
        for x, y, got in zip(a.tolist(), b.tolist(), results, strict=True):
            value = function(Fraction(x), Fraction(y))
            around = [Fraction(float(np.nextafter(got, to))) for to in (-2 * got, got, 2 * got)]
            down, up = max(v for v in around if v <= value), min(v for v in around if v >= value)
            allowed = {"rd": down, "ru": up, "rz": min(down, up, key=abs)}
            error = abs(allowed[mode] - value) if mode in allowed else min(value - down, up - value)
            assert abs(around[1] - value) == error, text


def test_conversions_at_the_edges():
    tf32 = """__device__ float tf32(float a) {
      unsigned bits; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(a));
      return __uint_as_float(bits); }"""
    tie, big = 1 + 2.0**-11, float(np.float32(3e38))
    inputs = [2.5, -3.5, tie, big, -np.inf, np.nan]
    cases = {
        "__float2int_rn(a)": [2, -4, 1, 2**31 - 1, -(2**31), 0],
        "__float2int_rd(a)": [2, -4, 1, 2**31 - 1, -(2**31), 0],
        "__float2int_rz(a)": [2, -3, 1, 2**31 - 1, -(2**31), 0],
        "__float2uint_ru(a)": [3, 0, 2, 2**32 - 1, 0, 0],
        "__float2ll_rz(a)": [2, -3, 1, 2.0**63, -(2**63), -(2**63)],
        "__half2float(__float2half_rn(a))": [2.5, -3.5, 1, np.inf, -np.inf, np.nan],
        "__half2float(__float2half_rz(a))": [2.5, -3.5, 1, 65504, -np.inf, np.nan],
        "tf32(a * (a != 3e38f))": [2.5, -3.5, 1 + 2**-10, 0, -np.inf, np.nan],
        "1 / fmaxf(a * 0, -0.f)": [np.inf, -np.inf, np.inf, np.inf, -np.inf, -np.inf],
    }
    a = np.resize(np.float32(inputs), N)
    results = evaluate("float", cases, a, a, "double", np.float64, prelude=f"{HALVES}\n{tf32}")
    for text, got in results.items():
        np.testing.assert_array_equal(got[: len(inputs)], cases[text], err_msg=text)


def test_flushing_subnormals():
    a, b = np.full(N, 1e-40, np.float32), np.ones(N, np.float32)
    assert evaluate("float", ["a * b"], a, b)["a * b"][0] == a[0]
    assert evaluate("float", ["a * b"], a, b, options=("-ftz=true",))["a * b"][0] == 0


def test_fast_intrinsics():
    cases = {
        "__expf(a)": lambda a, b: np.exp(a),
        "__logf(b)": lambda a, b: np.log(b),
        "__fdividef(a, b)": np.divide,
        "__sinf(a)": lambda a, b: np.sin(a),
        "__saturatef(a)": lambda a, b: a.clip(0, 1),
    }
    a, b = np.linspace(-3, 3, N, dtype=np.float32), np.linspace(2, 5, N, dtype=np.float32)
    for text, got in evaluate("float", cases, a, b).items():
        np.testing.assert_allclose(got, cases[text](a, b), rtol=1e-6, err_msg=text)


@pytest.mark.parametrize(("ctype", "dtype"), [("__half", np.float16), ("__nv_bfloat16", BF16)])
@pytest.mark.parametrize("arch", ["75", "80", "90a"])
def test_half_precision(ctype, dtype, arch):
    pair = f"{ctype}2"
    pack = "__floats2half2_rn" if dtype is np.float16 else "__floats2bfloat162_rn"
    cases = {
        "a + b": np.add,
        "a - b": np.subtract,
        "a * b": np.multiply,
        "-a": lambda a, b: -a,
        "__habs(a)": lambda a, b: abs(a),
        "__hmax(a, b)": np.maximum,
        "a < b ? a : b": np.minimum,
        "float(a) / float(b)": np.divide,
        "double(a) * 1.7": lambda a, b: a * 1.7,
        "int(float(a) * 9)": lambda a, b: np.trunc(a * 9),
        f"__hadd2({pair}(a, b), {pair}(b, b)).x": np.add,
        f"__hmul2({pair}(a, b), {pair}(b, b)).y": lambda a, b: b * b,
        f"__hgt2({pair}(a, b), {pair}(b, a)).y": lambda a, b: b > a,
        f"{pack}(float(a) * 3, b).x": lambda a, b: a * 3,
    }
    a, b = np.random.default_rng(0).uniform(-4, 4, (2, N)).astype(dtype)
    for text, got in evaluate(ctype, cases, a, b, prelude=HALVES, arch=arch).items():
        expected = cases[text](a.astype(float), b.astype(float)).astype(dtype)
        np.testing.assert_array_equal(got.astype(float), expected.astype(float), err_msg=text)
