"""The report's machinery, and its GPU stages as far as they can be taken without a GPU."""

import json
import os
import subprocess
import sys

import pytest
import typer

from pycnn.bench import catalogue
from pycnn.bench.cases import Setup
from pycnn.bench.report import running, writing
from pycnn.bench.report.stages import Goal, Plan, Stage
from pycnn.bench.results import summarise
from pycnn.cli import app
from pycnn.cli.bench import split

AT_LEAST_TWO = Goal("x", lambda result: result["x"], 2)


def python(code, **options):
    return Stage("stage", 600, (sys.executable, "-c", code))._replace(**options)


def run(stage, folder, seconds_left=600):
    return running.run(stage, seconds_left, folder, dict(os.environ))


@pytest.mark.parametrize(("x", "met"), [(2, True), (1.9, False)])
def test_a_result_is_found_among_other_output_and_judged(tmp_path, x, met):
    code = f"""print('a warning'); print('{{"x": {x}}}'); print('ERROR SUMMARY: 0 errors')"""
    outcome = run(python(code, goals=(AT_LEAST_TWO,)), tmp_path)
    assert outcome["status"] == "passed"
    assert outcome["goals"] == [{"goal": "x: at least 2", "measured": x, "met": met}]


def test_a_crash_keeps_what_was_saved_but_meets_no_goal(tmp_path):
    code = """open('part.json', 'w').write('{"x": 3}'); raise SystemExit('illegal address')"""
    outcome = run(python(code, goals=(AT_LEAST_TWO,), saves=tmp_path / "part.json"), tmp_path)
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


def test_nothing_starts_once_the_time_is_spent(tmp_path):
    outcome = run(python("open('started', 'w')"), tmp_path, seconds_left=1)
    assert outcome == {"status": "not run", "reason": "out of time; run it with --stages stage"}
    assert not (tmp_path / "started").exists()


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


def test_every_gpu_command_parses_and_has_cases_for_its_goals(tmp_path):
    commands = typer.main.get_command(app).commands
    stages = [s for s in Plan("cuda", "bfloat16", tmp_path).stages() if "pycnn" in s.command]
    assert len(stages) > 15
    for stage in stages:
        name, *args = stage.command[stage.command.index("pycnn") + 1 :]
        given = commands[name].make_context(name, args).params
        if name == "bench":
            choice = given["suite"], None, split(given["model"]), given["batch_size"]
            setup = Setup("cuda:0", given["precision"])
            cases = catalogue.cases(given["kind"], setup, *choice, split(given["passes"]))
            report = fabricated(cases)
            assert [goal.measure(report) for goal in stage.goals] == pytest.approx(
                [0.5 if "bandwidth" in goal.text else 3 for goal in stage.goals]
            )


def fabricated(cases):
    ours = {"contender": "pycnn", "speedup": {"torch": 3}, "roofline": 0.5}
    rows = [ours | {"name": case.name, "pass": case.pass_name} for case in cases]
    return {"results": rows, "summary": summarise(rows)}


def test_mistakes_are_named_before_anything_is_written(tmp_path):
    for wanted, precision, message in ((["conv"], "tf32", "no stage 'conv'"), ([], "fp16", "fp16")):
        with pytest.raises(ValueError, match=message):
            next(writing.write(tmp_path / "out", "cuda", precision, wanted, 60, build=False))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "stages", ["check,memcheck,relu", pytest.param("", marks=pytest.mark.exhaustive)]
)
def test_a_rehearsal_on_the_simulator(tmp_path, stages):
    command = ["-m", "pycnn", "report", "--device", "sim", "--stages", stages, "--minutes", "60"]
    subprocess.run([sys.executable, *command], env=os.environ | {"OUT": str(tmp_path)}, check=True)
    [report], [text] = tmp_path.glob("*.json"), tmp_path.glob("*.txt")
    outcomes = json.loads(report.read_text())["stages"]
    assert outcomes["check"]["result"]["passed"] > 0
    assert outcomes["memcheck"]["status"] == "skipped"
    assert outcomes["relu"]["goals"] == []  # no time is ever claimed from the simulator
    assert "warp instructions" in text.read_text()
