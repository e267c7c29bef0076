"""`fit` with default options, through the real CuPy over the simulator, and what `auto` spares."""

import re
from typing import ClassVar

import pytest
from sample_data import bars

import pycnn
from pycnn import fit, nn
from pycnn.backends import get_device
from pycnn.backends.cuda.arch import ARCHS

DATA = (*bars(12, side=16), *bars(3, side=16, seed=1))
STEPS = 4


def lenet5_on(device, **options):
    return fit("lenet5", DATA, steps=STEPS, batch_size=6, device=device, **options)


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
    gpu, cpu = lenet5_on(None), lenet5_on("cpu", precision="float32")
    assert (gpu.results["device"], gpu.settings.precision) == ("cuda:0", precision)

    # The tuner also runs the direct kernel, and the tests are forward passes in float32.
    products = [
        each for each in machine.launches if re.search("conv_(gemm|halo)", each.compiled.entry)
    ]
    narrow = [each for each in products if "conv_gemmIf" not in each.compiled.entry]
    assert all("Pass0" in each.compiled.entry for each in products if each not in narrow)
    assert sum(each.runs for each in narrow) >= 14 * STEPS, "five layers; the first has no dgrad"
    assert all(
        each.counts.opcode(f"mma.sync.aligned.{instruction}").instructions for each in narrow
    )
    ours, theirs = ([entry["loss"] for entry in run.history] for run in (gpu, cpu))
    assert ours == pytest.approx(theirs, rel=2e-3)
    assert ours[-1] < 0.99 * ours[0]


def test_the_default_run_on_a_real_gpu_follows_the_cpu():
    if not pycnn.cuda.is_available():
        pytest.skip("needs a GPU")
    gpu, cpu = lenet5_on("cuda"), lenet5_on("cpu", precision="float32")
    assert gpu.settings.precision in ("bfloat16", "float16")
    ours, theirs = ([entry["loss"] for entry in run.history] for run in (gpu, cpu))
    assert ours == pytest.approx(theirs, rel=2e-2)


class Noting(pycnn.Function):
    types: ClassVar = set()

    @staticmethod
    def forward(ctx, x):
        Noting.types.add(x.dtype)
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return dy


class Own(nn.Module):
    def __init__(self, first, last):
        super().__init__()
        self.first, self.linear, self.last = first, nn.Linear(256, 3), last

    def forward(self, x):
        return self.last(self.linear(self.first(x.flatten(1))))


@pytest.mark.parametrize(("asked", "used"), [(None, "float32"), ("bfloat16", "bfloat16")])
def test_a_function_of_ones_own_gets_16_bits_only_if_asked(asked, used):
    Noting.types.clear()
    run = fit(Own(nn.Identity(), Noting.apply), DATA, steps=1, device="sim", precision=asked)
    assert run.settings.precision == used
    assert {each.name for each in Noting.types} == {"float32", used}


def test_a_module_of_ones_own_gets_its_input_in_float32():
    model = Own(lambda x: (x + 1e-8).log() / 20, nn.Identity())  # 1e-8 is zero in float16
    assert fit(model, DATA, steps=2, device="sim:sm_75").settings.precision == "float16"


def test_frozen_layers_are_on_tensor_cores_too(tmp_path):
    def model():
        return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 14 * 14, 3))

    pycnn.save(model().state_dict(), weights := tmp_path / "start.safetensors")
    with get_device("sim").counting(traffic=False) as activity:
        fit(model(), DATA, weights=weights, freeze=True, steps=1, device="sim")
    convolutions = [
        (launch.constants[0].name, bool(counts.mix.get("mma")))
        for launch, counts in activity.kernels
        if launch.kernel in ("conv_gemm", "conv_halo") and launch.constants[2].k == 2
    ]
    training, (scoring, _) = convolutions
    assert (training, scoring) == (("bfloat16", True), "float32")
