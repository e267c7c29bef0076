"""Bank conflicts, sectors and the instruction mix, against cases worked out on paper."""

import numpy as np
import pytest
from sim_support import compile_cuda, run

from pycnn import sim


@pytest.mark.parametrize(
    ("ctype", "stride", "wavefronts", "conflicts"),
    [
        ("int", 0, 1, 0),  # a broadcast
        ("int", 1, 1, 0),
        ("int", 2, 2, 1),
        ("int", 32, 32, 31),
        ("int", 33, 1, 0),
        ("short", 1, 1, 0),  # two lanes share each word
        ("double", 1, 2, 0),
        ("double", 2, 4, 2),
        ("int4", 1, 4, 0),
        ("int4", 8, 32, 28),
    ],
)
def test_bank_conflicts(ctype, stride, wavefronts, conflicts):
    body = f"""__shared__ {ctype} s[1056];
      for (int j = t; j < 1056; j += 32) s[j] = x[j];
      __syncthreads(); x[t] = s[t * stride];"""
    x = np.zeros(1056 * 16, np.uint8)
    counts = run(f"{ctype}* x, int stride", body, x, np.int32(stride), block=32, count_traffic=True)
    loads = counts.opcode("ld.shared")
    assert (loads.shared_wavefronts, loads.bank_conflicts) == (wavefronts, conflicts)
    assert counts.opcode("st.shared").bank_conflicts == 0


@pytest.mark.parametrize(
    ("stride", "start", "sectors", "used"),
    [(1, 0, 4, 128), (1, 1, 5, 128), (2, 0, 8, 128), (8, 0, 32, 128), (0, 0, 1, 4)],
)
def test_sectors(stride, start, sectors, used):
    args = np.zeros(512, np.int32), np.zeros(64, np.int32), np.int32(stride), np.int32(start)
    parameters, body = "int* x, int* y, int stride, int start", "y[t] = x[t * stride + start];"
    loads = run(parameters, body, *args, count_traffic=True).opcode("ld.global")
    assert (loads.global_sectors, loads.global_bytes_used) == (2 * sectors, 2 * used)
    assert loads.sector_efficiency == used / (32 * sectors)


NESTED = """extern "C" __global__ void k(float* x, int n) {
  float v = x[threadIdx.x];
  _Pragma("unroll 1") for (int a = 0; a < n; ++a) {
    v = __fsqrt_rn(v);
    _Pragma("unroll 1") for (int b = 0; b < n; ++b)
      v = fmaf(v, v, 0.1f);
  }
  x[threadIdx.x] = v;
}"""


def test_mix_by_loop_and_line():
    counts = sim.launch(compile_cuda(NESTED), "k", 1, 40, [np.zeros(40, np.float32), np.int32(3)])
    assert [counts.mix[name] for name in ("st", "sqrt", "fma")] == [2, 6, 18]
    assert [counts.in_loops().mix[name] for name in ("st", "sqrt", "fma")] == [0, 6, 18]
    assert [counts.in_loops(2).mix[name] for name in ("st", "sqrt", "fma")] == [0, 0, 18]
    assert [counts.at("test.cu", 6).mix[name] for name in ("sqrt", "fma")] == [0, 18]
    with pytest.raises(ValueError, match="count_traffic"):
        _ = counts.bank_conflicts
