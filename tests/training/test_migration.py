"""Runs and checkpoints of format 1 open, predict and resume as they did."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from format_1_runs import CASES, FOLDER, module, new_inputs, pictures, training_data
from sample_data import csv_rows, csv_text

from pycnn import evaluate, fit, predict
from pycnn.data import format1, load
from pycnn.train import Run


@pytest.fixture(params=CASES)
def case(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FOLDER / request.param, "run")
    return request.param


def test_a_run_predicts_and_scores_as_it_did(case):
    run = Run.load("run", model=module(case))
    expected = json.loads(Path("run/predictions.json").read_text())
    found = predict(run, new_inputs(case))
    assert found == [(name, label, pytest.approx(p, abs=1e-5)) for name, label, p in expected]
    evaluation = evaluate(run, training_data(case))
    assert evaluation.loss == pytest.approx(run.results["test_loss"], abs=1e-5)
    np.testing.assert_array_equal(evaluation.confusion, run.confusion)


def test_a_checkpoint_resumes_to_the_same_end(case, capsys):
    unbroken, description = Run.load("run", model=module(case)), Path("run/run.json")
    description.write_text(json.dumps(json.loads(description.read_text()) | {"results": None}))
    Path("run/model.safetensors").unlink()
    with pytest.raises(ValueError, match="not the data that this run began with"):
        fit(module(case), pictures(case, 48, seed=2), out="run", resume=True)
    data = training_data(case)
    fit(module(case), data, out="run", resume=True)
    assert "Resuming after step 4" in capsys.readouterr().err
    assert json.loads(description.read_text())["format"] == 2
    resumed = Run.load("run", model=module(case))
    # A bias ahead of batch norm has no gradient, so Adam moves it by rounding alone. The running
    # mean follows it, and the two together move the test loss.
    adrift = ("0.bias", "1.running_mean") if module(case) else ()
    unscored = {"test_loss": 0} if adrift else {}
    for ours, theirs in zip(resumed.history, unbroken.history, strict=True):
        assert ours | unscored == pytest.approx(theirs | unscored, abs=1e-4)
    state, expected = resumed.model.state_dict(), unbroken.model.state_dict()
    for name in expected.keys() - adrift[:1]:
        np.testing.assert_allclose(state[name], expected[name], atol=1e-3)
    resumed.model.load_state_dict(state | {name: expected[name] for name in adrift})
    evaluation = evaluate(resumed, data)
    assert evaluation.loss == pytest.approx(unbroken.results["test_loss"], abs=1e-4)
    assert evaluation.confusion.sum() == unbroken.results["test_images"]
    assert fit(module(case), data, out="run", resume=True).results == resumed.results


@pytest.mark.parametrize("case", ["byte-files"], indirect=True)
def test_the_training_images_are_found_for_as_long_as_the_data_is_unchanged(case, capsys):
    data, held_out = training_data(case), Run.load("run").results["test_images"]
    arrays = pictures(case, 48, seed=0)
    assert evaluate("run", arrays).confusion.sum() == held_out
    assert fit(data=data, weights="run", steps=1).results["test_images"] == held_out
    Path(data, "0/0.png").unlink()
    with pytest.raises(ValueError, match="held-out ones cannot be found"):
        evaluate("run")
    evaluate("run", pictures(case, 6, seed=1))
    assert "no list of its training images" in capsys.readouterr().err


def described(folder, **changes):
    description = json.loads((path := Path(folder, "run.json")).read_text())
    path.write_text(json.dumps(description | {"settings": description["settings"] | changes}))


@pytest.mark.parametrize("case", ["byte-files"], indirect=True)
def test_the_images_of_a_run_s_parent_are_found_too(case):
    training_data(case)
    np.savez("later.npz", **dict(zip("xy", pictures(case, 12, seed=1), strict=True)))
    fingerprint = format1.fingerprint(load("later.npz"))
    child = shutil.copytree("run", "child")
    described(child, data="later.npz", fingerprint=fingerprint, weights="run")
    held_out = Run.load("run").results["test_images"]
    assert evaluate(child, pictures(case, 48, seed=0)).confusion.sum() == held_out


@pytest.mark.parametrize("parts", [("0", "1"), ("train", "test")])
@pytest.mark.parametrize("case", ["byte-files"], indirect=True)
def test_a_table_is_not_divided_by_a_column_that_was_ignored(case, parts):
    images, labels = pictures(case, 48, seed=0)
    rows = csv_rows(images, labels)
    Path("a.csv").write_text(csv_text(rows))
    shape = list(images.shape[1:])
    preprocessing = json.loads(Path("run/run.json").read_text())["settings"]["preprocessing"]
    fingerprint = format1.fingerprint(load("a.csv", row_shape=tuple(shape)))
    preprocessing["row_shape"] = shape
    described("run", data="a.csv", fingerprint=fingerprint, preprocessing=preprocessing)
    expected = evaluate("run").confusion
    cells = ["split", *parts * 24]
    Path("a.csv").write_text(csv_text([*row, cell] for row, cell in zip(rows, cells, strict=True)))
    np.testing.assert_array_equal(evaluate("run").confusion, expected)


@pytest.mark.parametrize("case", ["byte-files"], indirect=True)
def test_a_layout_that_is_now_refused_is_read_as_it_was(case):
    data, unbroken = training_data(case), Run.load("run")
    for file in list(Path(data, "0").iterdir()):
        folder = file.with_name("a" if int(file.stem) < 24 else "b")
        folder.mkdir(exist_ok=True)
        file.rename(folder / file.name)
    with pytest.raises(ValueError, match="two ways"):
        fit(data=data)
    np.testing.assert_array_equal(evaluate("run").confusion, unbroken.confusion)
    description = Path("run/run.json")
    description.write_text(json.dumps(json.loads(description.read_text()) | {"results": None}))
    resumed = fit(out="run", resume=True)
    assert resumed.results["test_loss"] == pytest.approx(unbroken.results["test_loss"], abs=1e-3)
