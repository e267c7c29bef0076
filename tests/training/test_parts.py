"""No image that was trained on is scored, and the validation part alone steers a run."""

import copy
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sample_data import bars, same_weights, write_folders, write_idx
from test_fit import at_step, interrupt, linear, signal_at_step
from typer.testing import CliRunner

import pycnn
from pycnn import evaluate, fit, nn
from pycnn.cli import app
from pycnn.data import Dataset, Split, jpeg
from pycnn.train import Run, cross_validate
from pycnn.train.ensemble import scored
from pycnn.train.trainer import Trainer

IMAGES, LABELS = bars(120)


def part(count, seed):
    return Dataset.from_arrays(*bars(count, seed=seed)).train


def digests_scored(*arguments):
    return set(scored(*arguments)[0].digests.tolist())


def test_a_changed_folder_is_scored_on_what_was_held_out(tmp_path):
    photos = write_folders(tmp_path / "photos", IMAGES, LABELS)
    run = fit("lenet5", photos, steps=1, out=tmp_path / "run")
    held_out = digests_scored(run.path)
    assert len(held_out) == run.results["test_images"] == 12
    shutil.move(photos / "a" / "0.png", photos / "b" / "renamed.png")
    shutil.copy(photos / "c" / "2.png", photos / "c" / "copy.png")
    assert digests_scored(run.path) == held_out
    (photos / "b" / "1.png").unlink()
    assert len(held_out - digests_scored(run.path)) <= 1 and digests_scored(run.path) <= held_out
    assert digests_scored(run.path, (IMAGES[::-1], LABELS[::-1])) == held_out


def as_photos(folder, rows=slice(None), **options):
    """Writes JPEG files, and gives the pixels that they hold."""
    pixels = []
    for number in np.arange(120)[rows]:
        (place := folder / str(LABELS[number])).mkdir(parents=True, exist_ok=True)
        colour = np.stack([IMAGES[number], IMAGES[number].T, IMAGES[number]], -1)
        Image.fromarray(colour).save(place / f"{number}.jpg", **options)
        pixels.append(np.asarray(Image.open(place / f"{number}.jpg")))
    return np.stack(pixels)


@pytest.mark.parametrize("trained_on", ["jpeg", "arrays"])
def test_a_jpeg_is_known_in_every_form_that_keeps_its_pixels(trained_on, tmp_path):
    pixels = as_photos(tmp_path / "jpeg")
    as_photos(tmp_path / "progressive", progressive=True)
    write_folders(tmp_path / "png", pixels, LABELS, "012")
    forms = {each.name: each for each in tmp_path.iterdir()} | {"arrays": (pixels, LABELS)}
    run = fit("lenet5", forms[trained_on], steps=1, out=tmp_path / "run")
    held_out = digests_scored(run.path, forms[trained_on])
    assert len(held_out) == 12
    assert all(digests_scored(run.path, data) == held_out for data in forms.values())


def test_a_png_of_a_training_jpeg_is_no_test_image(tmp_path):
    pixels = as_photos(tmp_path / "train", slice(60))
    as_photos(tmp_path / "test", slice(60, 69))
    write_folders(tmp_path / "test", pixels[:20], LABELS[:20], "012")
    run = fit("lenet5", tmp_path, steps=1)
    assert run.results["test_images"] == evaluate(run).confusion.sum() == 9


def test_a_jpeg_file_is_known_to_another_decoder(tmp_path, monkeypatch):
    as_photos(tmp_path)
    run, decode = fit("lenet5", tmp_path, steps=1), jpeg.Jpeg.decode
    monkeypatch.setattr(jpeg.Jpeg, "decode", lambda *a: decode(*a).point(lambda value: value ^ 1))
    assert evaluate(run).confusion.sum() == 12


@pytest.mark.parametrize("form", ["folders", "idx", "npz"])
def test_the_training_part_is_read_only_if_the_test_part_will_not_do(form, tmp_path, monkeypatch):
    def write(test):
        shutil.rmtree(data := tmp_path / "data", ignore_errors=True)
        data.mkdir()
        parts = {"train": (IMAGES[30:90], LABELS[30:90]), "test": (IMAGES[test], LABELS[test])}
        arrays = {f"{k}_{p}": a for p in parts for k, a in zip("xy", parts[p], strict=True)}
        for part, pair in parts.items():
            match form:
                case "folders":
                    write_folders(data / part, *pair, "012")
                case "idx":
                    write_idx(data, part, *pair)
                case "npz":
                    np.savez(data / "a.npz", **arrays)
        return data

    run, sizes = fit(linear(), (IMAGES[:60], LABELS[:60], *bars(9, seed=1)), steps=1), []
    of = Split.of
    monkeypatch.setattr(Split, "of", lambda images, *a: sizes.append(len(images)) or of(images, *a))
    assert evaluate(run, write(slice(99, 120))).confusion.sum() == 21 and sizes == [21]
    assert evaluate(run, write(slice(21))).confusion.sum() == 30


def test_data_that_was_all_trained_on_gets_no_score():
    run = fit(linear(), (IMAGES, LABELS, *bars(9, seed=1)), steps=1)
    with pytest.raises(ValueError, match="Every image of arrays was trained on"):
        evaluate(run, (IMAGES[:50], LABELS[:50]))


def test_copies_in_the_test_part_are_left_out(capsys):
    data = IMAGES[:90], LABELS[:90], IMAGES[70:], LABELS[70:]
    run = fit(linear(), data, steps=1)
    assert run.results["test_images"] == evaluate(run, data).confusion.sum() == 30
    assert "20 test images are left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    "data",
    [(IMAGES.repeat(3, 0), LABELS.repeat(3)), (IMAGES, LABELS) * 2],
    ids=["repeated", "test_part_is_a_copy"],
)
def test_what_is_held_out_has_no_copy_in_training(data):
    run = fit(linear(), data, steps=1)
    assert (len(run.seen.trained), len(digests_scored(run, data))) == (108, 12)
    assert run.results["test_images"] == evaluate(run, data).confusion.sum()


def test_a_class_of_one_image_is_trained_on(capsys):
    labels = np.array(["ant", *["cat", "dog"] * 60][:120])
    ant = Dataset.from_arrays(IMAGES, labels).train.digests[0]
    runs = [fit("lenet5", (IMAGES, labels), steps=1, keep_best=True)]
    runs += cross_validate("lenet5", (IMAGES, labels), 2, steps=1)
    assert all(ant in run.seen.trained for run in runs)
    assert "says nothing of ant" in capsys.readouterr().err


def test_a_class_that_cannot_be_trained_on_is_refused():
    with pytest.raises(ValueError, match="no training image of 2, only images to score"):
        fit("lenet5", (IMAGES, LABELS % 2, *bars(9, seed=1)))


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return fit("lenet5", (IMAGES, LABELS), steps=1, out=tmp_path_factory.mktemp("parent"))


def test_folds_from_a_run_share_out_what_it_never_saw(parent):
    runs = cross_validate(None, (IMAGES, LABELS), 3, weights=parent.path, steps=1)
    held_out = [digest for run in runs for digest in digests_scored(run, (IMAGES, LABELS))]
    assert [run.results["test_images"] for run in runs] == [4, 4, 4]
    assert sorted(held_out) == sorted(digests_scored(parent, (IMAGES, LABELS)))


def test_more_images_join_the_parts_that_the_starting_run_had(parent):
    data = [np.concatenate(pair) for pair in zip(bars(30, seed=1), (IMAGES, LABELS), strict=True)]
    run = fit(data=tuple(data), weights=parent.path, steps=1)
    assert run.results["test_images"] == 12 + 3
    assert digests_scored(run, tuple(data)) > digests_scored(parent, (IMAGES, LABELS))


def test_a_copy_of_the_weights_remembers_through_generations(parent, tmp_path):
    weights = shutil.copy(parent.path / "model.safetensors", tmp_path / "copy.safetensors")
    fit("lenet5", bars(30, seed=1), weights=weights, steps=1, head_epochs=0, out=tmp_path / "child")
    assert evaluate(tmp_path / "child", (IMAGES, LABELS)).confusion.sum() == 12


def test_weights_that_have_seen_everything_cannot_be_tested(tmp_path):
    data = IMAGES, LABELS, *bars(9, seed=1)
    fit("lenet5", data, steps=1, out=tmp_path)
    with pytest.raises(ValueError, match="have seen 120 of the 120 training images"):
        cross_validate(None, data, 3, weights=tmp_path, steps=1)


def test_progress_is_measured_on_val_and_test_is_scored_once(monkeypatch):
    score, parts = Trainer._score, []
    monkeypatch.setattr(
        Trainer, "_score", lambda self, part: parts.append(part) or score(self, part)
    )
    data = Dataset("parts", part(60, 0), part(30, 1), val=part(15, 2))
    run = fit(linear(), data, epochs=3)
    assert parts == ["val"] * 3 + ["test"] and run.results["test_images"] == 30
    assert "val_accuracy" in run.history[-1] and "test_accuracy" not in run.history[-1]
    assert run.results["test_loss"] == pytest.approx(evaluate(run, data).loss)


def worsening():
    """The validation labels are wrong, so an early epoch is best."""
    images, labels = bars(15, seed=2)
    val = Dataset.from_arrays(images, (labels + 1) % 3).train
    return Dataset("parts", part(60, 0), part(30, 1), val=val)


OPTIONS = {"lr": 0.05, "schedule": "constant", "batch_size": 20}


def test_the_weights_that_validated_best_are_kept():
    run, last = (
        fit(linear(), worsening(), epochs=6, keep_best=k, **OPTIONS) for k in (None, False)
    )
    checks = [each for each in run.history if "val_loss" in each]
    best = max(checks, key=lambda each: (each["val_accuracy"], -each["val_loss"]))
    assert run.results["best_step"] == best["step"] < 18
    until_then = fit(linear(), worsening(), steps=best["step"], keep_best=False, **OPTIONS)
    assert same_weights(run.model, until_then.model) and not same_weights(run.model, last.model)
    assert run.results["test_loss"] == until_then.results["test_loss"]


def test_patience_stops_a_run_and_survives_a_resume(tmp_path, monkeypatch):
    options = OPTIONS | {"epochs": 100, "patience": 3}
    run = fit(linear(), worsening(), **options)
    assert run.results["steps"] == run.results["best_step"] + 3 * 3
    at_step(monkeypatch, run.results["steps"] - 1, interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(linear(), worsening(), out=tmp_path, checkpoint_every=1, **options)
    resumed = fit(linear(), worsening(), out=tmp_path, resume=True)
    assert resumed.history == run.history
    assert same_weights(Run.load(tmp_path, model=linear()).model, run.model)


@pytest.mark.parametrize("option", [{"keep_best": True}, {"patience": 1}])
def test_the_test_part_never_chooses_the_weights(option):
    run = fit(linear(), (IMAGES, LABELS), epochs=2, **option)
    trained, validated, held_out = vars(run.seen).values()
    assert len({*trained, *validated, *held_out}) == len([*trained, *validated, *held_out]) == 120
    assert len(validated) >= 9 and "best_step" in run.results
    assert digests_scored(run, (IMAGES, LABELS)) == set(held_out.tolist())


def test_a_model_that_trains_on_remembers_until_its_weights_are_replaced(tmp_path):
    model, data = linear(), (IMAGES[:100], LABELS[:100])
    fit(model, (*data, *bars(9, seed=1)), steps=1, out=tmp_path)
    with pytest.raises(ValueError, match="have seen 100 of the 100"):
        fit(model, data, steps=1)
    opened = Run.load(tmp_path, model=linear()).model
    assert fit(opened, (IMAGES, LABELS), steps=1).results["test_images"] == 2
    model.load_state_dict(linear().state_dict())
    assert fit(model, data, steps=1).results["test_images"] == 10


def test_the_layers_of_a_run_remember_in_any_module():
    data = IMAGES[:100], LABELS[:100]
    run = fit("lenet5", (*data, *bars(9, seed=1)), steps=1)
    twin = copy.deepcopy(run.model)
    rebuilt = pycnn.models.create("lenet5", num_classes=3, image_size=12)
    rebuilt.load_state_dict(run.model.state_dict())
    run.model[-1] = nn.Linear(run.model[-1].in_features, 3)
    for model in (twin, rebuilt, run.model):
        assert fit(model, (IMAGES, LABELS), steps=1).results["test_images"] == 2


def test_a_layer_that_did_not_learn_has_seen_nothing():
    def with_idle_layer():
        model = linear()
        model[0].idle = nn.Linear(2, 2)
        return model

    fit(with_idle_layer(), (IMAGES, LABELS, *bars(9, seed=1)), steps=1)
    assert fit(with_idle_layer(), (IMAGES, LABELS), steps=1).results["test_images"] == 12


def test_opening_a_run_leaves_the_generator_alone(parent):
    pycnn.manual_seed(3)
    expected = nn.Linear(2, 2)
    pycnn.manual_seed(3)
    Run.load(parent.path)
    assert same_weights(nn.Linear(2, 2), expected)


def test_a_checkpoint_needs_neither_its_starting_run_nor_the_datas_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit("lenet5", (IMAGES[:60], LABELS[:60]), steps=1, out="parent")
    np.savez("data.npz", x=IMAGES, y=LABELS)
    options = {"data": "data.npz", "weights": "parent", "freeze": True, "steps": 4}
    unbroken = fit(**options)
    at_step(monkeypatch, 3, interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(**options, out="run", checkpoint_every=1)
    shutil.rmtree("parent")
    shutil.move("data.npz", "moved.npz")
    assert same_weights(fit(data="moved.npz", out="run", resume=True).model, unbroken.model)
    assert evaluate("run").loss == pytest.approx(unbroken.results["test_loss"])


def test_a_signal_while_the_head_trains_leaves_a_checkpoint(parent, tmp_path, request):
    options = {"data": (IMAGES, LABELS), "weights": parent.path, "head_epochs": 1, "steps": 3}
    unbroken = fit(**options)
    signal_at_step(request, 1)
    with pytest.raises(KeyboardInterrupt):
        fit(**options, out=tmp_path)
    assert (tmp_path / "checkpoint.safetensors").exists()
    assert same_weights(fit(**options, out=tmp_path, resume=True).model, unbroken.model)


def test_too_many_folds_are_refused_before_any_is_trained(tmp_path):
    with pytest.raises(ValueError, match="too few different images"):
        cross_validate("lenet5", bars(9), 10, steps=1, out=tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_cross_validation_is_an_ensemble_of_its_folds(tmp_path):
    runs = cross_validate("lenet5", (IMAGES, LABELS), 2, steps=1, out=tmp_path)
    new = bars(9, seed=1)
    assert evaluate(tmp_path, new).loss == pytest.approx(evaluate(runs, new).loss)
    np.save(images := tmp_path / "new.npy", new[0])
    arguments = ["predict", *map(str, (runs[0].path, tmp_path, images)), "--json"]
    found = json.loads(CliRunner().invoke(app, arguments).stdout)["predictions"]
    expected = pycnn.predict([runs[0], *runs], images)
    assert [each["probability"] for each in found] == [each.probability for each in expected]
