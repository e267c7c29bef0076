"""The report's machinery, and its GPU stages as far as they can be taken without a GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from pycnn.backends import get_device
from pycnn.bench import catalogue
from pycnn.bench.cases import Setup
from pycnn.bench.report import budget, building, running, writing
from pycnn.bench.report.stages import Goal, Plan, Stage
from pycnn.bench.results import summarise
from pycnn.cli import app
from pycnn.cli.bench import split
from pycnn.cli.report import MINUTES

AT_MIN_TWO = Goal("x", lambda result: result["x"], 2)


def python(code, **options):
    return Stage("stage", 600, (sys.executable, "-c", code))._replace(**options)


def run(stage, folder):
    return running.run(stage, folder, dict(os.environ))


def report(monkeypatch, out, stages, *options):
    """`pycnn report` on these stages: its run, and the outcomes that it wrote."""
    monkeypatch.setattr(Plan, "stages", lambda plan, wanted: stages(plan))
    ran = CliRunner().invoke(app, ["report", "--out", str(out), *options], catch_exceptions=False)
    [written] = out.glob("*.json")
    return ran, json.loads(written.read_text())["stages"]


@pytest.mark.parametrize(("x", "met"), [(2, True), (1.9, False)])
def test_a_result_is_found_among_other_output_and_judged(tmp_path, x, met):
    code = f"""print('a warning'); print('{{"x": {x}}}'); print('ERROR SUMMARY: 0 errors')"""
    outcome = run(python(code, goals=(AT_MIN_TWO,)), tmp_path)
    assert outcome["status"] == "passed"
    assert outcome["output"] == "a warning\nERROR SUMMARY: 0 errors"
    assert outcome["goals"] == [{"goal": "x: at least 2", "measured": x, "met": met}]


def test_a_crash_keeps_what_was_saved_but_meets_no_goal(tmp_path):
    code = """open('part.json', 'w').write('{"x": 3}'); raise SystemExit('illegal address')"""
    outcome = run(python(code, goals=(AT_MIN_TWO,), saves=tmp_path / "part.json"), tmp_path)
    assert (outcome["status"], outcome["result"]) == ("failed", {"x": 3})
    assert outcome["goals"][0]["met"] is None
    assert "illegal address" in outcome["output"]


def test_a_hang_is_ended_with_its_children(tmp_path):
    os.mkfifo(tmp_path / "alive")
    alive = os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK)
    stage = Stage("hang", 1, ("sh", "-c", "sleep 1000 > alive & sleep 1000"))
    assert run(stage, tmp_path)["status"] == "timed out"
    os.set_blocking(alive, True)
    assert os.read(alive, 1) == b""  # this returns only once the last writer is gone
    os.close(alive)


def schedule(stages, seconds, used=1.0):
    """Each stage's limit on a clock of our own, if each uses that share of its listed limit."""
    listed, limits = {stage.name: stage.limit for stage in stages}, {}
    clock = [seconds]
    for stage in budget.scheduled(stages, lambda: clock[0]):
        limits[stage.name] = stage.limit
        clock[0] -= stage.limit if used is None else listed[stage.name] * used
    return limits


@pytest.fixture
def gpu_stages(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    return Plan("cuda", "auto", tmp_path).stages()


def test_one_call_has_time_for_a_build_and_what_matters_most_even_if_every_stage_hangs(gpu_stages):
    seconds = 60 * MINUTES - 50  # less the build
    limits = schedule(gpu_stages, seconds, used=None)
    assert [*limits] == ["info", "check", "train", "probes", "step-small", "resnet50", "memcheck"]
    assert sum(limits.values()) == pytest.approx(seconds)
    assert all(limits[stage.name] >= stage.limit > 0 for stage in gpu_stages[: len(limits)])
    assert MINUTES < 10


def test_time_that_is_not_used_goes_first_to_the_stages_that_were_promised_time():
    stages = [Stage(name, 10, ()) for name in "abcde"]
    assert schedule(stages, 30, used=0.6) == pytest.approx({"a": 10, "b": 12, "c": 18, "d": 12})
    assert schedule(stages, 4) == {"a": 4}


def test_a_report_that_runs_out_of_time_says_how_to_go_on(tmp_path, monkeypatch):
    stages = [python("", name=name, limit=6000) for name in "abc"]
    ran, outcomes = report(monkeypatch, tmp_path, lambda _: stages)
    assert [each["status"] for each in outcomes.values()] == ["passed", "not run", "not run"]
    assert (ran.exit_code, "Go on with --stages b,c\n" in ran.stderr) == (0, True)


def test_a_stage_that_fails_or_hangs_keeps_its_checks_and_stops_no_other(tmp_path, monkeypatch):
    tally = {"passed": 7, "failed": 1, "failures": {"a plan": "wrong"}, "unfinished": ["b", "c"]}

    def stages(plan):
        (saves := plan.scratch / "check.json").write_text(json.dumps(tally))
        return [
            python("import numba_of_old", name="info"),
            Stage("check", 1e-3, ("sleep", "1000"), saves=saves),
            python("import warnings; warnings.warn('a plan is dropped', RuntimeWarning)"),
        ]

    ran, outcomes = report(monkeypatch, tmp_path, stages, "--minutes", "30")
    assert [each["status"] for each in outcomes.values()] == ["failed", "timed out", "passed"]
    assert (ran.exit_code, outcomes["check"]["result"]) == (1, tally)
    for words in ("numba_of_old", "7 checks passed, 1 failed, 2 unfinished", "a plan is dropped"):
        assert words in ran.stderr


def test_the_extension_is_built_again_only_when_its_own_sources_change(tmp_path, monkeypatch):
    checkout, pip = tmp_path / "checkout", tmp_path / "pip.sh"
    for name in (*building._PROJECT, "pycnn/a.py", "kernels/cpu/a.cpp", "kernels/cuda/a.cu"):
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text("first")
    pip.write_text(
        f"""echo >> {tmp_path}/builds; ! grep wrong kernels/cpu/a.cpp || exit
        mkdir -p $3/pycnn; cp kernels/cpu/a.cpp $3/pycnn/{building._EXTENSION}"""
    )
    monkeypatch.setattr(building, "_PIP", ("sh", str(pip)))

    def after_writing(name, text):
        """The number of builds so far, and what the extension was built from."""
        (checkout / name).write_text(text)
        shutil.rmtree(copy := tmp_path / "copy", ignore_errors=True)
        passed = building.build(checkout, copy, 600, dict(os.environ))["status"] == "passed"
        assert (copy / name).read_text() == text
        builds = len((tmp_path / "builds").read_text())
        return builds, passed and (copy / "pycnn" / building._EXTENSION).read_text()

    assert after_writing("pycnn/a.py", "first") == (1, "first")
    assert after_writing("pycnn/a.py", "second") == (1, "first")
    assert after_writing("kernels/cuda/a.cu", "second") == (1, "first")
    assert after_writing("kernels/cpu/a.cpp", "wrong") == (2, False)
    assert after_writing("kernels/cpu/a.cpp", "wrong") == (3, False)
    assert after_writing("kernels/cpu/a.cpp", "second") == (4, "second")


def test_the_report_starts_before_there_is_an_extension():
    code = "import sys, pycnn.cli, pycnn.bench.report.writing; exit('pycnn._native' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ('[ "$PYCNN_POOL" = off ] && [ "$1 $2" = "--tool memcheck" ]', "passed"),
        ("echo '========= Invalid __global__ write of size 4'; exit 1", "failed"),
        ("echo '========= Error: Device not supported. Please refer'; exit 1", "skipped"),
    ],
)
def test_the_sanitizer_stage(tmp_path, monkeypatch, script, status):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text(f"#!/bin/sh\n{script}\n")
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    [stage] = Plan("cuda", "bfloat16", tmp_path).stages(["memcheck"])
    assert run(stage, tmp_path)["status"] == status


def parsed(stage):
    name, *args = stage.command[stage.command.index("pycnn") + 1 :]
    return name, typer.main.get_command(app).commands[name].make_context(name, args).params


def test_mnist_is_trained_with_the_default_options_on_the_folder_given(tmp_path, monkeypatch):
    (tmp_path / "digits").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(running, "run", lambda stage, *_: {"status": "-", "seconds": stage})
    [(_, outcome)] = writing.write(tmp_path, "cuda", "auto", ["train"], 60, False, Path("digits"))
    stage = outcome["seconds"]
    given, defaults = parsed(stage)[1], parsed(Stage("", 0, ("pycnn", "train")))[1]
    changed = {name for name in given if given[name] != defaults[name]}
    assert changed == {"model", "data", "out", "device", "as_json"}
    assert (given["model"], given["data"]) == ("lenet5", str(tmp_path / "digits"))
    assert [goal.bound for goal in stage.goals] == [0.992]


def test_every_gpu_command_parses_and_has_cases_for_its_goals(gpu_stages):
    stages = [stage for stage in gpu_stages if "pycnn" in stage.command]
    assert len(stages) > 15
    for stage in stages:
        name, given = parsed(stage)
        if name in ("check", "bench"):
            assert Path(given["save"]) == stage.saves
        if name == "bench":
            choice = given["suite"], None, split(given["model"]), given["batch_size"]
            setup = Setup("cuda:0", "bfloat16")
            cases = catalogue.cases(given["kind"], setup, *choice, split(given["passes"]))
            assert [goal.measure(fabricated(cases)) for goal in stage.goals] == pytest.approx(
                [0.5 if "bandwidth" in goal.text else 3 for goal in stage.goals]
            )


def fabricated(cases):
    ours = {"contender": "pycnn", "speedup": {"torch-default": 9, "torch": 3}, "roofline": 0.5}
    rows = [ours | {"name": case.name, "pass": case.pass_name} for case in cases]
    return {"results": rows, "summary": summarise(rows)}


def test_mistakes_are_named_before_anything_is_written(tmp_path):
    for wanted, precision, message in ((["conv"], "tf32", "no stage 'conv'"), ([], "fp16", "fp16")):
        with pytest.raises(ValueError, match=message):
            next(writing.write(tmp_path / "out", "cuda", precision, wanted, 60, build=False))
    with pytest.raises(ValueError, match="there is no nowhere"):
        next(writing.write(tmp_path / "out", "cuda", "auto", [], 60, False, Path("nowhere")))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "stages", ["check,probes,memcheck,relu", pytest.param("", marks=pytest.mark.exhaustive)]
)
def test_a_rehearsal_on_the_simulator(tmp_path, stages):
    get_device("sim")  # skips where there is no NVRTC
    command = ["-m", "pycnn", "report", "--device", "sim", "--stages", stages, "--minutes", "240"]
    subprocess.run([sys.executable, *command], env=os.environ | {"OUT": str(tmp_path)}, check=True)
    [report], [text] = tmp_path.glob("*.json"), tmp_path.glob("*.txt")
    outcomes = json.loads(report.read_text())["stages"]
    assert outcomes["check"]["result"]["passed"] > 0
    assert outcomes["memcheck"]["status"] == "skipped"
    assert [row["launches"] for row in outcomes["probes"]["result"]["results"][:2]] == [20, 20]
    assert outcomes["relu"]["goals"] == []  # no time is ever claimed from the simulator
    assert "warp instructions" in text.read_text()
