import json
import os
import shutil
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from sample_data import bars, same_weights, write_folders

from pycnn import _native, cli, fit
from pycnn.models import ARCHITECTURES
from pycnn.train import Run
from pycnn.train.folder import RunFolder

PYCNN = [sys.executable, "-m", "pycnn"]
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs pycnn beside a bars.npz, and gives its exit status, output and error output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(cli.__file__).parents[2]))
    np.savez("bars.npz", **dict(zip("xy", bars(60), strict=True)))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["pycnn", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


def json_of(outcome):
    status, out, err = outcome
    assert status == 0, err
    return json.loads(out)


def test_train_evaluate_and_predict(command):
    trained = json_of(command("train --data bars.npz --steps 30 --batch-size 9 --json"))
    expected = {"model": "mnist-bn", "out": "runs/1", "steps": 30, "device": "cpu", "ranks": 1}
    assert trained.items() >= expected.items() and trained["train_seconds"] > 0
    scored = json_of(command("evaluate runs/1 runs/1/model.safetensors --data bars.npz --json"))
    assert scored["test_accuracy"] == trained["test_accuracy"] == 1
    assert scored["confusion"] == (2 * np.eye(3)).tolist()
    predictions = json_of(command("predict runs/1 bars.npz --json"))["predictions"]
    assert [each["label"] for each in predictions] == list("012" * 20)
    assert all(1 / 3 < each["probability"] <= 1 for each in predictions)


def test_no_arguments_mean_shapes(command):
    status, out, err = command("train --steps 2")
    assert (status, "Training shapes on shapes" in err) == (0, True)
    assert "after 2 steps" in out and Path("runs/1/model.safetensors").exists()


def test_folds(command):
    result = json_of(command("train --data bars.npz --model lenet5 --steps 2 --folds 2 --json"))
    assert [fold["test_images"] for fold in result["folds"]] == [30, 30]
    assert "none can test these runs together" in command("evaluate runs/1/fold-1 runs/1/fold-2")[2]
    shutil.rmtree("runs/1/fold-2")
    resumed = json_of(command("train --resume --out runs/1 --json"))
    assert resumed["folds"][1]["test_loss"] == result["folds"][1]["test_loss"]


def test_an_ensemble_gives_its_likeliest_classes(command):
    for seed in "01":
        json_of(command(f"train --data bars.npz --steps 2 --seed {seed} --optimizer sgd --json"))
    assert Run.load("runs/1").settings.recipe.optimiser == "sgd"
    first, second, both = (
        json_of(command(f"predict {runs} bars.npz --top-k 5 --json"))["predictions"][0]["top"]
        for runs in ("runs/1", "runs/2", "runs/1 runs/2")
    )
    for each in both:
        own = [other["probability"] for other in first + second if other["label"] == each["label"]]
        assert each["probability"] == pytest.approx(sum(own) / 2)
    assert command("predict runs/1 bars.npz --top-k 2")[1].splitlines()[0].count("%") == 2


def test_version(command):
    assert command("--version")[:2] == (0, f"pycnn {version('pycnn')}\n")


def test_training_starts_with_the_classes_and_their_counts(command):
    images, labels = bars(60)
    write_folders(Path("photos"), images[:40], labels[:40] % 2, names=["cat", "dog"])
    lines = [line.split() for line in command("train --data photos --steps 1")[2].splitlines()]
    at = lines.index(["class", "training", "test"])
    counts = {name: int(train) + int(test) for name, train, test in lines[at + 1 : at + 3]}
    assert counts == {"cat": 27, "dog": 13}


def test_a_few_photos_from_scratch_get_a_hint(command, rng):
    write_folders(Path("photos"), rng.integers(0, 256, (30, 16, 16, 3), np.uint8), bars(30)[1])
    assert "--weights timm/" in command("train --data photos --steps 1")[2]
    for line in ("--data photos --weights runs/1", "--data bars.npz"):
        status, _, err = command(f"train {line} --steps 1")
        assert status == 0 and "--weights" not in err


def test_a_terminal_gets_a_progress_bar(command, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    outcome = command("train --data bars.npz --steps 7 --json")
    assert json_of(outcome)["steps"] == 7 and "7/7" in outcome[2]


def test_names_stay_text_in_the_terminal(command):
    write_folders(Path("photos"), *bars(30), names=["[bold]", "\x1b[2J", "two\nlines"])
    lines = "train --data photos --steps 1", "evaluate runs/1", "predict runs/1 photos"
    printed = ["".join(command(line)[1:]) for line in lines]
    assert not any("\x1b" in text for text in printed)
    for text in printed[1:]:
        assert "[bold]" in text and r"\x1b[2J" in text and r"two\nlines" in text


MISTAKES = {
    "train --data nowhere": "nowhere does not exist",
    "train --data bars.npz --model lenet": "There is no model 'lenet'",
    "train --data bars.npz --device tpu": "There is no device 'tpu'",
    "train --data bars.npz --batch-size 0": "batch_size must be 1 or more",
    "train --data bars.npz --image-size 3x": "--image-size takes 1 or 2 sizes",
    "train --data bars.npz --resume": "--resume needs --out",
    "train --data bars.npz --out bars.npz": "bars.npz",
    "train --data bars.npz --lr 1e30": "NaN or infinite at step",
    "train --data bars.npz --resume --out new": "no run to resume in new",
    "predict bars.npz": "Give a run, and then",
    "evaluate nowhere": "nowhere is not a run",
    "predict . bars.npz": "is not a run",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gives_one_line(line, command):
    status, out, err = command(f"{line} --json")
    last = err.splitlines()[-1]
    assert (status, out) == (1, "")
    assert last.startswith("Error: ") and MISTAKES[line] in last


def test_running_out_of_memory_gives_one_line(command, monkeypatch):
    allocate = _native.allocate
    monkeypatch.setattr(_native, "allocate", lambda n: allocate(n if n < 2**16 else 2**60))
    status, out, err = command("train --data bars.npz --json")
    assert (status, out) == (1, "")
    assert err.splitlines()[-1].startswith("Error: The CPU is out of memory")


def test_help_names_every_model(command, monkeypatch):
    status, out, _ = command("train --help")
    assert status == 0 and all(name in out for name in ARCHITECTURES)


@pytest.mark.parametrize(("stop", "status"), [("kill", -9), ("terminate", 143)])
def test_a_killed_run_resumes_with_the_same_bits(stop, status, command):
    line = "train --data bars.npz --steps 400 --batch-size 4 --shift 1"
    arguments = [*PYCNN, *line.split(), "--out", "killed", "--checkpoint-every", "1"]
    with subprocess.Popen(arguments) as process:
        while process.poll() is None and not Path("killed/checkpoint.safetensors").exists():
            time.sleep(0.005)
        getattr(process, stop)()
    assert process.returncode == status
    assert "Resuming after step" in command("train --resume --out killed")[2]
    command(f"{line} --out unbroken")
    assert same_weights(Run.load("killed").model, Run.load("unbroken").model)
    assert sorted(os.listdir("killed")) == sorted(os.listdir("unbroken"))


def mpiexec(*arguments):
    pytest.importorskip("mpi4py")
    if MPIEXEC is None:
        pytest.skip("there is no mpiexec")
    done = subprocess.run([MPIEXEC, *arguments], capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout, done.stderr


def test_two_ranks_match_one_process(command):
    options = {"model": "lenet5", "data": "bars.npz", "optimiser": "sgd", "lr": 0.05, "steps": 12}
    arguments = [f"--{name}={value}" for name, value in options.items()]
    outcome = mpiexec("-n", "2", *PYCNN, "train", *arguments, "--batch-size=13", "--json")
    assert json_of(outcome)["ranks"] == 2 and outcome[2].count("Training lenet5") == 1
    shared, alone = Run.load("runs/1"), fit(**options, batch_size=13)
    assert os.listdir("runs") == ["1"]
    for ours, theirs in zip(shared.history, alone.history, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    for ours, theirs in zip(shared.model.parameters(), alone.model.parameters(), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)


def test_two_ranks_resume_with_the_same_bits(command):
    """A finished run's last checkpoint is what a kill during its final steps would have left."""
    train = ["-n", "2", *PYCNN, "train", "--out", "run", "--json"]
    json_of(
        mpiexec(*train, "--data=bars.npz", "--steps=7", "--batch-size=9", "--checkpoint-every=4")
    )
    unbroken = Run.load("run")
    RunFolder(Path("run")).write(unbroken.settings, results=None)
    assert "Resuming after step 4" in mpiexec(*train, "--resume")[2]
    assert same_weights(Run.load("run").model, unbroken.model)


def test_two_ranks_fine_tune_and_stop_early_as_one_process_does(command):
    fit("lenet5", bars(30, classes=2, seed=1), steps=5, out="parent")
    options = {"data": "bars.npz", "weights": "parent", "optimiser": "sgd", "lr": 0.05}
    options |= {"head-epochs": 2, "epochs": 4, "patience": 1}
    train = ["train", *(f"--{name}={value}" for name, value in options.items()), "--balance"]
    shared = json_of(mpiexec("-n", "2", *PYCNN, *train, "--json"))
    alone = json_of(command(" ".join([*train, "--json"])))
    for key in ("best_step", "steps", "test_loss"):
        assert shared[key] == pytest.approx(alone[key], rel=1e-4)


def test_a_rank_that_fails_ends_the_job(command):
    first, second = (
        ["-n", "1", *PYCNN, "train", "--data", data] for data in ("bars.npz", "nowhere")
    )
    status, _, err = mpiexec(*first, ":", *second)
    assert status != 0 and "Error on rank 1 of 2: nowhere does not exist" in err
    assert "Traceback" not in err
