"""Timing, isolation and the figures derived from times. No test here depends on a speed."""

import csv
import os
import time

import numpy as np
import pytest

from pycnn.bench import catalogue, display, implementations, results, timing
from pycnn.bench.cases import Setup
from pycnn.bench.roofline import Roofline, useful_flops
from pycnn.bench.runner import Runner
from pycnn.bench.suites import layer
from pycnn.bench.timing import Timing, race
from pycnn.children import Worker, WorkerError
from pycnn.dtypes import float64
from pycnn.problems import Conv
from pycnn.reference import solve

CPU = Setup("cpu")


def test_implementations_alternate_and_an_outlier_does_not_move_the_median():
    order, costs = [], iter([5e-3] * 3 + [1e-3, 1e-3, 5e-3, 1e-3, 0.1] + [1e-3] * 3)

    def steady(calls):
        order.append("steady")
        return calls * 2e-3

    def noisy(calls):
        order.append("noisy")
        return calls * next(costs)

    timings = race({"steady": steady, "noisy": noisy}, rounds=3)
    assert order[4:] == (["steady"] * 3 + ["noisy"] * 3) * 3
    assert timings["steady"] == pytest.approx(Timing(2e-3, 0))
    assert timings["noisy"].seconds == pytest.approx(1e-3)


def test_a_slow_first_call_does_not_shorten_the_samples():
    calls_made, first = [], iter([30.0])
    race({"compiler": lambda calls: calls_made.append(calls) or next(first, calls * 1e-4)}, 1)
    assert calls_made[-1] >= 100


def test_a_worker_has_its_own_environment_and_reports_errors_and_death():
    with Worker((("PYCNN_TEST_MARK", "here"),)) as child:
        assert child.call(os.getenv, "PYCNN_TEST_MARK") == "here"
        with pytest.raises(WorkerError, match="ValueError: invalid literal"):
            child.call(int, "x")
        with pytest.raises(WorkerError, match="ended with status 7"):
            child.call(os._exit, 7)


def test_a_worker_that_hangs_is_killed():
    with Worker() as child:
        with pytest.raises(WorkerError, match=r"had not ended after 0\.1 s"):
            child.call(time.sleep, 1000, timeout=0.1)
        with pytest.raises(WorkerError, match="ended with status -9"):
            child.call(int)


def test_settling_refuses_a_thread_that_never_sleeps(monkeypatch):
    monkeypatch.setattr(timing, "_MAX_SPIN_SECONDS", 0.05)
    monkeypatch.setattr(time, "process_time", time.monotonic)
    with pytest.raises(RuntimeError, match="OMP_WAIT_POLICY"):
        timing.settle()


def test_each_process_settles_before_another_is_timed(monkeypatch):
    log, call = [], Worker.call

    def logged(self, function, *args):
        log.append((self, function))
        return call(self, function, *args)

    monkeypatch.setattr(Worker, "call", logged)
    [case] = catalogue.cases("relu", CPU, "tiny", passes=["forward"])
    with Runner((), rounds=2) as runner:
        rows, failures = runner.run(case, ["numpy"])
    assert ([row["contender"] for row in rows], failures) == (["numpy", "pycnn"], [])
    spinning = set()
    for child, function in log:
        assert function is not implementations.seconds or spinning <= {child}
        (spinning.discard if function is timing.settle else spinning.add)(child)


def test_a_wrong_implementation_is_reported_and_never_timed(monkeypatch):
    [case] = catalogue.cases("relu", CPU, "tiny", passes=["forward"])
    values, expected = case.prepare()
    monkeypatch.setattr(type(case), "prepare", lambda _: (values, {"y": expected["y"] * 1.001}))
    with Runner((), rounds=1) as runner:
        rows, [failure] = runner.run(case, ())
    assert rows == []
    assert "pycnn: y differs from the reference by 1.0e-03" in str(failure)


@pytest.mark.parametrize(
    ("device", "kind", "pass_name", "expected"),
    [
        (
            "cpu",
            "step",
            "step",
            "torch nchw, torch channels-last, torch compile, torch-default, pycnn-eager eager",
        ),
        ("cpu", "gemm", "forward", "torch eager, torch-default"),
        (
            "cuda:0",
            "conv",
            "eager",
            "torch nchw, torch channels-last, torch-default, pycnn eager, pycnn-cupy eager",
        ),
        (
            "cuda:0",
            "block",
            "compiled",
            "torch nchw, torch channels-last, torch nchw+graph, torch channels-last+graph, "
            "torch compile+graph, torch-default",
        ),
    ],
)
def test_lineups(device, kind, pass_name, expected):
    case = catalogue.cases(kind, Setup(device), passes=[pass_name])[0]
    *others, last = implementations.lineup(case, ["torch"], implementations.TORCH_MODES)
    assert (", ".join(map(str, others)), last.library) == (expected, "pycnn")
    for each in (*others, last):
        assert ("mmap_max=0" in str(each.environment)) == (each.name == "torch")


def test_a_16_bit_step_on_the_cpu_also_races_pytorch_in_float32():
    case = catalogue.cases("step", Setup("cpu", "bfloat16"))[0]
    lineup = implementations.lineup(case, ["torch"], ["nchw", "compile"])
    assert {each.mode: each.setup(case).precision for each in lineup if each.name == "torch"} == {
        "nchw": "bfloat16",
        "compile": "bfloat16",
        "nchw+float32": "float32",
        "compile+float32": "float32",
    }


def rows_of(name, pass_name, ours, torch):
    return [
        {"name": name, "pass": pass_name, "contender": who, "seconds": seconds}
        for who, seconds in (("torch", torch), ("pycnn", ours))
    ]


def test_a_row_holds_the_fastest_mode():
    [case] = catalogue.cases("gemm", CPU, shape="m=10,n=20,k=5", passes=["forward"])
    row = results.timed_row(case, {"nchw": Timing(4e-9, 0.3), "compile": Timing(2e-9, 0.1)})
    assert (row["mode"], row["seconds"], row["spread"]) == ("compile", 2e-9, 0.1)
    assert (row["tflops"], row["gb_per_s"]) == pytest.approx((1, 4 * (50 + 100 + 200) / 2))
    assert Roofline(tflops=4, gb_per_s=1400).share(1, 700) == pytest.approx(0.5)
    assert Roofline(tflops=1.25, gb_per_s=1400).share(1, 700) == pytest.approx(0.8)


@pytest.mark.parametrize(
    "shape", [layer(2, 3, 14, 4, 5), layer(1, 6, (9, 8), 4, (3, 2), (2, 1), (4, 1), 2, (3, 1))]
)
def test_rates_count_no_product_with_padding(shape):
    """On ones, a convolution's outputs add up to the number of its products with real pixels."""
    problem = Conv(shape, float64)
    products = solve(problem, {"x": np.ones(shape.x), "w": np.ones(shape.w)})["y"].sum()
    assert useful_flops(problem) == 2 * products < problem.flops


def test_speedups_their_summary_and_the_csv(tmp_path):
    rows = []
    for name, pass_name, ours in (("a", "forward", 1), ("a", "dgrad", 4), ("b", "wgrad", 16)):
        case = rows_of(name, pass_name, ours, torch=8)
        results.add_ratios(case, None, saved=rows_of("a", "forward", 3, 1))
        rows += case
    assert rows[1]["speedup"] == {"torch": 8, "saved": 3}
    summary = {(each["pass"], each["peer"]): each for each in results.summarise(rows)}
    together = summary["three passes", "torch"]
    assert together["geometric_mean"] == pytest.approx(2)
    assert (together["cases"], together["minimum"], together["minimum_at"]) == (3, 0.5, "b")
    assert "8.00x torch, 3.00x saved" in display.table(rows)

    results.write_csv(tmp_path / "rows.csv", rows)
    with (tmp_path / "rows.csv").open() as file:
        assert [row["speedup.torch"] for row in csv.DictReader(file)][1::2] == ["8.0", "2.0", "0.5"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not a timed run"),
        ("[]", "is not a timed run"),
        ('{"kind": "conv", "precision": "float32", "results": [{}]}', "is not a timed run"),
        ('{"kind": "pool", "precision": "float32", "results": []}', "holds pool in float32"),
    ],
)
def test_a_bad_saved_run_is_named(tmp_path, text, message):
    (tmp_path / "old.json").write_text(text)
    with pytest.raises(ValueError, match=f"old.json {message}"):
        results.read_saved(tmp_path / "old.json", "conv", "float32")
