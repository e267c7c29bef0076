"""The tuner, on the simulated GPU, whose time is the number of instructions run."""

import itertools
from dataclasses import replace

import pytest

from pycnn.backends.cuda import cache, conv, open_device, ops, trial
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.simulated import SimulatedGpu
from pycnn.check import verify
from pycnn.dtypes import float32, uint8
from pycnn.problems import (
    ActivationGrad,
    Conv,
    ConvDgrad,
    ConvShape,
    ConvWgrad,
    Epilogue,
    Map,
    Operand,
    View,
)

PROBLEM = Conv(ConvShape.checked((1, 2, 6, 6), (4, 2, 3, 3)), float32, epilogue=Epilogue(pool=True))
HUNGRY = 100_000


def followed_by(plan, op, operand, constant, arch):
    view = View(operand.dtype, operand.size, (1,))
    (launch,) = ops.plan(Map(op, (operand.size,), (view, constant), view), arch).launches
    spoil = launch.renamed({"x0": operand.name, "y": operand.name})
    return replace(plan, launches=(*plan.launches, spoil))


@pytest.fixture(autouse=True)
def no_stored_timings(monkeypatch, tmp_path):
    path_of = cache.path_of  # kernels stay in the usual cache, so that they compile only once
    monkeypatch.setattr(
        cache,
        "path_of",
        lambda kind, key: tmp_path / key if kind == "tuning" else path_of(kind, key),
    )


@pytest.fixture
def with_candidates(machine, monkeypatch):
    """Given names, opens a GPU that has those variations of the direct plan to choose from."""
    plain = conv.plans(replace(PROBLEM, algorithm="direct"), machine.arch)[0]
    variations = {
        "fast": plain,
        "slow": replace(plain, launches=plain.launches * 2),
        "idle": replace(plain, launches=()),
        "inexact": followed_by(plain, "mul", PROBLEM.operand("y"), 1.001, machine.arch),
        "inexact_too": followed_by(plain, "mul", PROBLEM.operand("y"), 1.001, machine.arch),
        "drifting": followed_by(plain, "mul", PROBLEM.operand("y"), 0.99975, machine.arch),
        "drifting_too": followed_by(plain, "mul", PROBLEM.operand("y"), 0.99976, machine.arch),
        "bad_mask": followed_by(plain, "mul", PROBLEM.operand("mask"), 0, machine.arch),
        "unfit": replace(plain, launches=(replace(plain.launches[0], shared=2**20),)),
        "hungry": replace(plain, launches=(replace(plain.launches[0], shared=HUNGRY),)),
        "roomy": replace(plain, scratch=(*plain.scratch, Operand("spare", (2**20,), uint8))),
    }
    monkeypatch.setattr(trial, "PERIOD", 31)
    monkeypatch.setattr(trial, "MAX_REPEATS", 2)

    def open_with(*names):
        offered = [replace(variations[name], name=name) for name in names]
        monkeypatch.setattr(
            conv, "plans", lambda problem, *_: offered if problem.algorithm == "auto" else [plain]
        )
        return open_device("cuda:0")

    return open_with


def test_the_fastest_wins_and_is_remembered(with_candidates, machine):
    gpu = with_candidates("slow", "fast")
    verify(gpu, PROBLEM)
    assert gpu.tuner.choices == {repr(PROBLEM): "fast"}
    timings = gpu.tuner.timings(PROBLEM)
    assert timings["slow"] == pytest.approx(2 * timings["fast"])
    machine.launches.clear()
    assert with_candidates("slow", "fast").plan(PROBLEM).name == "fast"
    assert not machine.launches


def test_a_damaged_record_is_tuned_again(with_candidates, tmp_path):
    with_candidates("slow", "fast").plan(PROBLEM)
    (record,) = tmp_path.iterdir()
    record.write_bytes(record.read_bytes()[:-9])
    gpu = with_candidates("slow", "fast")
    assert not gpu.tuner.timings(PROBLEM)
    assert gpu.plan(PROBLEM).name == "fast" and gpu.tuner.timings(PROBLEM)


def test_a_choice_stands_whatever_becomes_of_the_disk(with_candidates, machine, tmp_path):
    gpu = with_candidates("slow", "fast")
    gpu.plan(PROBLEM)
    (record,) = tmp_path.iterdir()
    machine.launches.clear()
    cache.store("tuning", record.name, {"slow": 1, "fast": 2})
    assert gpu.plan(PROBLEM).name == "fast"
    record.unlink()
    assert gpu.plan(PROBLEM).name == "fast" and not machine.launches


def test_a_record_does_not_outlive_a_change_of_kernel(with_candidates, edit_source):
    with_candidates("slow", "fast").plan(PROBLEM)
    edit_source("common/window.h", "#pragma once", "#pragma once\n")
    assert not with_candidates("slow", "fast").tuner.timings(PROBLEM)


@pytest.mark.parametrize(
    ("name", "output"), [("idle", "y"), ("inexact", "y"), ("bad_mask", "mask")]
)
def test_a_wrong_plan_is_dropped_by_name(with_candidates, name, output):
    with pytest.warns(RuntimeWarning, match=f"{name} is dropped .* {output} differs"):
        assert with_candidates(name, "slow").plan(PROBLEM).name == "slow"


def test_a_plan_that_cannot_be_launched_is_dropped(with_candidates):
    with pytest.warns(RuntimeWarning, match=r"unfit is dropped .* shared memory"):
        assert with_candidates("unfit", "slow").plan(PROBLEM).name == "slow"


def refuse(*args):
    from cupy.cuda.runtime import CUDARuntimeError

    raise CUDARuntimeError(700)  # cudaErrorIllegalAddress


@pytest.fixture
def refusing(with_candidates, machine, monkeypatch):
    """A GPU whose driver refuses the first plan."""
    allow = machine.allow_shared
    monkeypatch.setattr(
        machine,
        "allow_shared",
        lambda f, nbytes: (refuse if nbytes == HUNGRY else allow)(f, nbytes),
    )
    return with_candidates("hungry", "slow")


def test_a_plan_that_the_driver_refuses_is_dropped(refusing):
    with pytest.warns(RuntimeWarning, match="hungry is dropped"):
        assert refusing.plan(PROBLEM).name == "slow"


def test_a_plan_that_spoils_the_context_is_named(with_candidates, machine, monkeypatch):
    gpu, allow = with_candidates("slow", "hungry"), machine.allow_shared

    def spoiling(function, nbytes):
        if nbytes == HUNGRY:
            monkeypatch.setattr(gpu, "synchronize", refuse)
        allow(function, nbytes)

    monkeypatch.setattr(machine, "allow_shared", spoiling)
    with pytest.raises(trial.KernelFault, match=r"IllegalAddress.* the plan hungry"):
        gpu.plan(PROBLEM)


def test_if_all_are_wrong_the_direct_kernel_runs(with_candidates):
    with pytest.warns(RuntimeWarning):
        verify(with_candidates("idle", "inexact"), PROBLEM)


def test_plans_that_drift_alike_beat_the_direct_kernel(with_candidates):
    with pytest.warns(RuntimeWarning) as caught:
        gpu = with_candidates("drifting", "inexact", "drifting_too")
        assert gpu.plan(PROBLEM).name.startswith("drifting")
    assert [" is kept" in str(each.message) for each in caught] == [True, False, True]
    assert gpu.tuner.timings(PROBLEM).keys() == {"drifting", "drifting_too"}


def test_plans_that_share_a_fault_do_not(with_candidates):
    with pytest.warns(RuntimeWarning, match="is dropped"):
        assert with_candidates("inexact", "inexact_too").plan(PROBLEM).name.startswith("direct")


def test_a_wrong_direct_kernel_does_not_outvote_right_plans(machine, edit_source):
    problem = Conv(ConvShape.checked((3, 8, 6, 6), (8, 8, 3, 3)), float32)
    edit_source("cuda/conv/direct.cu", "column, own[j]);", "column, own[0]);")
    gpu = open_device("cuda:0")
    with pytest.warns(RuntimeWarning, match="is kept"):
        verify(gpu, problem)


def test_plans_take_turns_and_each_timed_replay_follows_a_warm_one(
    with_candidates, machine, monkeypatch
):
    gpu, timed, replays = with_candidates("slow", "fast"), [], [0]
    seconds = gpu.seconds

    def noting(work):
        assert machine.graph_launches == replays[0] + 1
        timed.append(seconds(work))
        replays[0] = machine.graph_launches
        return timed[-1]

    monkeypatch.setattr(gpu, "seconds", noting)
    gpu.plan(PROBLEM)
    assert timed[2:] == pytest.approx([timed[2], timed[2] / 2] * 3)


def test_disturbed_timings_are_not_stored(with_candidates, monkeypatch, tmp_path):
    gpu, delays = with_candidates("slow", "fast"), itertools.count(1)
    seconds = gpu.seconds
    monkeypatch.setattr(gpu, "seconds", lambda work: seconds(work) * next(delays))
    assert gpu.plan(PROBLEM).name == "fast" and gpu.tuner.timings(PROBLEM)
    assert not list(tmp_path.iterdir())


def test_a_record_does_not_outlive_a_change_of_driver(with_candidates, machine):
    with_candidates("slow", "fast").plan(PROBLEM)
    machine.driver_version += 10
    assert not with_candidates("slow", "fast").tuner.timings(PROBLEM)


def test_a_trial_gives_its_memory_back(with_candidates, machine):
    gpu = with_candidates("slow", "roomy")
    before = machine.allocated
    gpu.plan(PROBLEM)
    assert machine.allocated == before


def test_with_one_candidate_nothing_is_timed(with_candidates, machine, monkeypatch):
    monkeypatch.setenv("PYCNN_TUNE", "1")
    assert with_candidates("slow", "fast").plan(PROBLEM).name == "slow"
    assert not machine.launches


def test_without_memory_for_a_trial_the_cost_model_decides(with_candidates, machine):
    gpu = with_candidates("slow", "roomy")
    machine.memory_limit = 2**19
    assert gpu.plan(PROBLEM).name == "slow"


def test_a_choice_can_be_forced_and_restored(with_candidates, machine):
    gpu = with_candidates("fast", "slow")
    gpu.tuner.force(PROBLEM, "slow")
    assert gpu.plan(PROBLEM).name == "slow"
    later = with_candidates("fast", "slow")
    later.tuner.restore(gpu.tuner.choices)
    assert later.plan(PROBLEM).name == "slow" and not machine.launches
    gpu.tuner.force(PROBLEM, None)
    assert gpu.plan(PROBLEM).name == "fast"
    with pytest.raises(ValueError, match=r"no plan 'best'.*\['fast', 'slow'\]"):
        gpu.tuner.force(PROBLEM, "best")


def test_the_workspace_cap_removes_plans(with_candidates, monkeypatch):
    gpu = with_candidates("roomy", "slow")
    gpu.cap_workspace(2**19)
    assert [plan.name for plan in gpu.plans(PROBLEM)] == ["slow"]
    monkeypatch.setenv("PYCNN_WORKSPACE_MIB", "0")
    with pytest.raises(ValueError, match="Raise it with PYCNN_WORKSPACE_MIB"):
        with_candidates("roomy").plans(PROBLEM)


_DENSE = ConvShape.dense(2, 16, 8)
_OLD_PASS = f"shape={_DENSE}, dtype=dtype('float32'), algorithm='auto', tf32=False"


@pytest.mark.parametrize(
    ("stored", "problem"),
    [
        (
            f"Conv({_OLD_PASS}, epilogue=Epilogue(bias=True, pool=False, activation='relu', "
            "dropout=0.3, statistics=False))",
            Conv(_DENSE, float32, epilogue=Epilogue(True, False, "relu", 0.3)),
        ),
        (f"ConvDgrad({_OLD_PASS}, pooled=False, gate=None)", ConvDgrad(_DENSE, float32)),
        *(
            (
                f"ConvDgrad({_OLD_PASS}, pooled=False, gate=Gate(activation='relu', scale={by}))",
                ConvDgrad(_DENSE, float32, activation_grad=ActivationGrad(text)),
            )
            for by, text in ((1.0, "relu_grad"), (2.0, "mul(relu_grad(x0, x1), 2.0)"))
        ),
    ],
)
def test_the_choices_of_an_older_run_are_restored(stored, problem):
    device = SimulatedGpu(ARCHS["sm_80"])
    last = device.plans(problem)[-1]
    assert device.plan(problem) != last
    device.tuner.restore({stored: last.name})
    assert device.plan(problem) == last


def test_a_two_pass_split_is_restored_from_its_older_name():
    device = SimulatedGpu(ARCHS["sm_80"])
    problem = ConvWgrad(ConvShape.checked((128, 128, 28, 28), (128, 128, 3, 3)), float32)
    *_, plan = (each for each in device.plans(problem) if each.name.endswith("two-pass"))
    assert device.plan(problem) != plan
    device.tuner.restore({repr(problem): plan.name.replace("two-pass", "apart")})
    assert device.plan(problem) == plan
