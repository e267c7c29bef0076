"""`pycnn bench`, `check` and `info`, and the pytest-benchmark suite, as a user runs them."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

from pycnn.backends import get_device
from pycnn.bench import checking, roofline
from pycnn.bench.suites import SUITES, layer
from pycnn.check import PlanCheck, cases
from pycnn.cli import app
from pycnn.dtypes import bfloat16, float16

SHAPE = "n=6,c=21,h=19,w=23,k=35,r=3,s=5"


def invoke(*args, code=0):
    result = CliRunner().invoke(app, [*map(str, args)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout


def bench(*args):
    return json.loads(invoke("bench", *args, "--rounds", 1, "--json"))


def test_a_step_is_counted_from_its_plans():
    pytest.importorskip("cuda.bindings")
    options = "--model", "lenet5", "--batch-size", 64, "--plan-only"
    (row,) = bench("step", *options, "--device", "sim:sm_90a", "--precision", "bfloat16")["results"]
    assert list(row) == ["name", "launches", "longest_chain", "bytes"] and all(row.values())
    for wrong, reason in (
        (("step", *options, "--device", "cpu"), "simulated GPU"),
        (("step", *options, "--device", "sim", "--memory"), "only one of"),
        (("conv", "--plan-only", "--device", "sim"), "is for `pycnn bench step`"),
    ):
        with pytest.raises(ValueError, match=reason):
            bench(*wrong)


def test_conv_beside_its_peers(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(roofline, "_CPU_PRODUCT", (64, 64))
    monkeypatch.setattr(roofline, "_CPU_COPY_BYTES", 2**21)
    saved, plot = tmp_path / "run.json", tmp_path / "roof.png"
    files = "--save", saved, "--plot", plot, "--csv", tmp_path / "rows.csv"
    report = bench("conv", "--shape", SHAPE, "--against", "torch,numpy", *files)
    rows = {(row["pass"], row["contender"]): row for row in report["results"]}
    passes, names = ("forward", "dgrad", "wgrad", "eager"), ("torch", "torch-default", "pycnn")
    assert rows.keys() == {*product(passes, names), *product(passes[:3], ["numpy"])}
    ours, peer = rows["wgrad", "pycnn"], rows["wgrad", "torch"]
    assert peer["seconds"] == min(peer["modes"]["nchw"], peer["modes"]["channels-last"])
    assert ours["speedup"]["torch"] == pytest.approx(peer["seconds"] / ours["seconds"])
    default = rows["wgrad", "torch-default"]
    assert ours["speedup"]["torch-default"] == pytest.approx(default["seconds"] / ours["seconds"])
    assert ours["tflops"] * ours["seconds"] == pytest.approx(2e-12 * 6 * 17 * 19 * 35 * 21 * 15)
    assert ours["roofline"] > 0
    assert json.loads(saved.read_text())["results"] == report["results"]
    assert Image.open(plot).format == "PNG"

    again = "--pass", "wgrad", "--against", "none", "--no-roofline", "--rounds", 1
    assert "x saved" in invoke("bench", "--shape", SHAPE, "--compare", saved, *again)


def test_cold_buffers():
    shape = "--shape", "n=4096,c=1024", "--pass", "forward", "--no-roofline"
    report = bench("relu", *shape, "--cache", "cold", "--against", "numpy")
    assert [row["cache"] for row in report["results"]] == ["cold", "cold"]


def test_layers_that_an_algorithm_does_not_take_are_skipped(monkeypatch):
    monkeypatch.setitem(
        SUITES, "tiny", {"": layer(2, 16, 8, 16, 3), "strided": layer(2, 4, 9, 4, 3, 2, dilation=2)}
    )
    options = "--against", "none", "--no-roofline", "--pass", "forward"
    report = bench("conv", "--suite", "tiny", "--algorithm", "winograd", *options)
    assert ["winograd" in row["plan"] for row in report["results"]] == [True]
    assert ["3x3 s2" in reason for reason in report["skipped"]] == [True]


def test_a_step_is_timed_eager_and_compiled():
    report = bench("step", "--model", "lenet5", "--batch-size", 4, "--against", "none")
    assert [row["contender"] for row in report["results"]] == ["pycnn-eager", "pycnn"]
    assert all(row["seconds"] > 0 for row in report["results"])


@pytest.mark.exhaustive
def test_torch_compile_takes_part():
    pytest.importorskip("torch")
    peer = bench("step", "--model", "lenet5", "--against", "torch")["results"][0]
    assert list(peer["modes"]) == ["nchw", "channels-last", "compile"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_step_needs_at_least_its_parameters_and_their_moments():
    options = "--batch-size", 2, "--memory", "--steps", 2, "--against", "none"
    for row in bench("step", "--model", "deep-mnist", *options)["results"]:
        assert 3 < row["peak_bytes"] / (4 * 3_274_634) < 9


def test_the_simulator_gives_counts_and_no_times():
    report = bench("relu", "--device", "sim", "--shape", "n=8,c=128", "--pass", "forward")
    [row] = report["results"]
    assert "seconds" not in row
    assert (row["launches"], row["global_bytes_used"], row["global_sectors"]) == (1, 8192, 256)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("--precision", "tf32"), "CPU computes tf32 in float32"),
        (("--against", "jax"), "no peer 'jax'"),
        (("--torch-modes", "fast"), "no PyTorch mode 'fast'"),
        (("--device", "sim", "--against", "numpy"), "counts, never times"),
        (("probes",), "time CUDA kernels"),
        (("--algorithm", "wgmma"), "wgmma"),
        (("--memory",), "is for `pycnn bench step`"),
        (("step", "--cache", "cold"), "is for single kernels"),
        (("pool", "--plot", "roof.png"), "roofline plot needs"),
        (("--csv", "missing/rows.csv"), "folder that exists"),
    ],
)
def test_bench_names_a_mistake_before_any_work(args, message):
    with pytest.raises(ValueError, match=message):
        invoke("bench", *args)


def test_check_passes_on_the_cpu():
    result = json.loads(invoke("check", "--all-plans", "--json"))
    assert (result["failed"], result["unfinished"]) == (0, [])
    usual, kernels = (checking.select(get_device("cpu"), gradients=each) for each in (True, False))
    assert result["passed"] > len(usual) > len(kernels)


def test_all_plans_are_all_that_the_planner_offers_and_reach_every_tile():
    hopper = get_device("sim:sm_90a")
    from pycnn.backends.cuda.conv import tiles

    checks = checking.select(hopper, ["auto", "float32"], gradients=False, all_plans=True)
    plans, names = [check.plan for check in checks], {check.name for check in checks}
    assert len(names) == len(checks)
    for algorithm in ("auto", "direct", "im2col", "implicit", "wgmma"):
        problem = replace(cases(bfloat16)["ConvWgrad-whole_tiles"], algorithm=algorithm)
        assert all(plan in plans for plan in hopper.plans(problem))
    wanted = [f"bfloat16 auto (implicit {tile}" for tile in tiles.TILES]
    wanted += ["(wgmma 128x", "ping-pong boxes", "halo boxes", "halo resident", "then statistics"]
    wanted += ["float32 tf32 auto (implicit mma"]
    assert [each for each in wanted if not any(each in name for name in names)] == []


def test_a_failure_names_the_plan_and_the_others_pass(monkeypatch):
    device = get_device("sim")
    honest = device.plans

    def second_does_nothing(problem):
        first, *others = honest(problem)
        return [first, *(replace(plan, launches=()) for plan in others[:1])]

    monkeypatch.setattr(device, "plans", second_does_nothing)
    options = "--device", "sim", "--only", "Conv-dense float16 auto", "--jobs", 1, "--json"
    assert json.loads(invoke("check", *options))["passed"] == 1
    result = json.loads(invoke("check", "--all-plans", *options, code=1))
    second = honest(cases(float16)["Conv-dense"])[1]
    assert result["passed"] == 1
    assert [*result["failures"]] == [f"Conv-dense float16 auto ({second.name})"]


class Crash(PlanCheck):
    def run(self, device):
        os._exit(3)


def test_check_outlives_a_crash_and_saves_as_it_goes(monkeypatch, tmp_path):
    first, second, third = checking.select(get_device("cpu"), only="Map-relu")[:3]
    monkeypatch.setattr(checking, "select", lambda *_: [Crash(*first), second, third])
    run = checking.run

    def killed_before_the_third(device, checks, jobs):
        yield from run(device, checks[:2], jobs)
        raise KeyboardInterrupt

    monkeypatch.setattr(checking, "run", killed_before_the_third)
    invoke("check", "--save", tmp_path / "so-far.json", code=130)
    result = json.loads((tmp_path / "so-far.json").read_text())
    assert (result["passed"], result["unfinished"]) == (1, [third.name])
    assert result["failures"] == {first.name: "its process ended with status 3"}


def test_check_refuses_to_check_nothing():
    with pytest.raises(ValueError, match="No check has 'Cnov'"):
        invoke("check", "--only", "Cnov")


def test_info_says_why_a_device_is_missing():
    facts = json.loads(invoke("info", "--json"))
    assert facts["device"] == "cpu"
    assert facts["devices"]["cpu"]["instruction_set"]
    assert facts["devices"]["cuda"]["available"] or facts["devices"]["cuda"]["reason"]
    assert f"folder: {facts['cache']['folder']}" in invoke("info")


def test_info_outlives_a_package_that_fails_to_import(tmp_path):
    get_device("sim")  # skips where there is no NVRTC
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs an older NumPy')")
    command = [sys.executable, "-m", "pycnn", "info", "--json"]
    facts = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert "older NumPy" in facts["devices"]["sim"]["reason"]


def test_the_pytest_benchmark_suite_runs(tmp_path, monkeypatch):
    pytest.importorskip("pytest_benchmark")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it would turn the benchmarks off
    options = ["--kinds", "conv,step", "--suite", "small", "-k", "lenet5 or k6 and wgrad"]
    quick = ["--benchmark-max-time", "0", "--benchmark-json", tmp_path / "out.json"]
    command = [sys.executable, "-m", "pytest", "bench", "-p", "no:cacheprovider", *options, *quick]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    names = [
        each["param"] for each in json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    ]
    assert {"conv 64x1x28x28 k6 5x5 p2 wgrad", "step lenet5 step"} <= set(names)
