"""`fit` with default options, through the real CuPy over the simulator."""

import pytest
from sample_data import bars

from pycnn import fit
from pycnn.backends.cuda.arch import ARCHS

DATA = (*bars(12, side=16), *bars(3, side=16, seed=1))
STEPS = 4


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("tuned", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    ("arch", "precision", "instruction"),
    [
        ("sm_75", "float16", "m16n8k8.row.col.f32.f16"),
        ("sm_86", "bfloat16", "m16n8k16.row.col.f32.bf16"),
        ("sm_90a", "bfloat16", "m16n8k16.row.col.f32.bf16"),
    ],
)
def test_the_default_run_is_on_tensor_cores(
    arch, precision, instruction, tuned, machine, monkeypatch
):
    machine.arch = ARCHS[arch]
    if not tuned:
        monkeypatch.setenv("PYCNN_TUNE", "1")
    # Two epochs, so that the kernels of the tests, in float32, run fewer times than the step's.
    gpu, cpu = (fit("lenet5", DATA, steps=STEPS, batch_size=6, device=d) for d in (None, "cpu"))
    assert (gpu.results["device"], gpu.settings.precision) == ("cuda:0", precision)

    in_a_step = [each for each in machine.launches if each.runs == STEPS]
    products = [each for each in in_a_step if "conv_" in each.compiled.entry]
    assert len(products) >= 14, "five layers of three passes, but for the first's input gradient"
    assert all(
        each.counts.opcode(f"mma.sync.aligned.{instruction}").instructions for each in products
    )
    ours, theirs = ([entry["loss"] for entry in run.history] for run in (gpu, cpu))
    assert ours == pytest.approx(theirs, rel=2e-3)
    assert ours[-1] < 0.99 * ours[0]
