"""The test that the wgmma kernels must pass on a GPU, and which of its outcomes are kept."""

import sys

import pytest
from conv_support import simulator

from pycnn.backends.cuda import cache, open_device
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.conv import self_test
from pycnn.backends.cuda.simulated import SimulatedGpu

HOPPER = ARCHS["sm_90a"]


@pytest.fixture
def child_runs(monkeypatch, tmp_path):
    """Starts with no stored verdict. `child_runs(code)` replaces the child process."""
    kernels = cache.folder() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    (tmp_path / "kernels").symlink_to(kernels)  # so that they compile only once
    monkeypatch.setenv("PYCNN_CACHE_DIR", str(tmp_path))
    return lambda code: monkeypatch.setattr(self_test, "COMMAND", (sys.executable, "-c", code))


def test_a_pass_is_kept(child_runs, monkeypatch, tmp_path):
    (tmp_path / "pycnn.py").write_text("exit('not the package that the parent runs')")
    monkeypatch.chdir(tmp_path)
    assert self_test.passed(SimulatedGpu(HOPPER))
    child_runs("exit(1)")
    assert self_test.passed(SimulatedGpu(HOPPER))


# The case that must notice it, and a change to a file.
WRONG = {
    "taps": (3, "wgmma.cuh", "tap.col * Conv::Cols::kDilation", "0"),
    "row_stride": (3, "wgmma.cuh", "geometry.rows.start(corner.row) +", "corner.row - 1 +"),
    "groups": (3, "wgmma.cuh", "geometry.group", "0"),
    "narrow_channels": (3, "wgmma_images.cuh", "min(Conv::kSourceChannels,", "min(16,"),
    "halo": (6, "wgmma.cu", "b + use * Task::kTapBytes", "b"),
    "overlapping_panels": (8, "wgmma_filters.cuh", "kTile.halo ? kTapBytes", "kTile.halo ? 0"),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_kernel_is_noticed(fault, edit_source, monkeypatch):
    case, file, old, new = WRONG[fault]
    monkeypatch.setattr(self_test, "CASES", [self_test.CASES[case]])
    edit_source(f"cuda/conv/{file}", old, new)
    assert "differs from" in self_test.failure(simulator(HOPPER.name))


def test_a_kernel_fault_is_kept(machine, child_runs, monkeypatch):
    def fault():
        raise RuntimeError("an illegal instruction")

    gpu = open_device("cuda:0")
    monkeypatch.setattr(gpu, "synchronize", fault)
    self_test._main(gpu)
    child_runs("exit(1)")
    with pytest.warns(RuntimeWarning, match="failed their self-test .*an illegal instruction"):
        assert not self_test.passed(gpu)


def test_wgmma_can_be_turned_off(machine, child_runs, monkeypatch):
    child_runs("print('wgmma self-test: passed')")
    assert open_device("cuda:0").trusts_wgmma()
    monkeypatch.setenv("PYCNN_WGMMA", "off")
    assert not open_device("cuda:0").trusts_wgmma()


def test_a_full_card_is_no_verdict(machine, child_runs, tmp_path):
    gpu = open_device("cuda:0")
    machine.memory_limit = machine.allocated
    with pytest.raises(MemoryError):
        self_test._main(gpu)
    assert not (tmp_path / "self-tests").exists()


@pytest.mark.parametrize(
    ("child", "reason"),
    [
        ("print('wgmma self-test: y is off')", r"failed their self-test .*\(y is off\)"),
        ("raise RuntimeError('the GPU is busy')", r"could not be tested .*the GPU is busy\)"),
        ("exit(0)", "could not be tested"),
        ("import time; time.sleep(60)", "could not be tested .*timed out"),
    ],
)
def test_only_a_pass_admits_wgmma(child, reason, child_runs, monkeypatch):
    child_runs(child)
    if "sleep" in child:
        monkeypatch.setattr(self_test, "MAX_SECONDS", 0.1)
    with pytest.warns(RuntimeWarning, match=reason):
        assert not self_test.passed(SimulatedGpu(HOPPER))
    child_runs("print('wgmma self-test: passed')")  # the child alone stores a verdict
    assert self_test.passed(SimulatedGpu(HOPPER))
