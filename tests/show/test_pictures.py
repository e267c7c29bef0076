"""The pictures show the right numbers, and `pycnn show` writes each of them."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import pycnn
from pycnn import models, nn, show
from pycnn.cli import app
from pycnn.show.runs import _inputs, draw
from pycnn.train import Run
from pycnn.train.ensemble import scored

NAMES = ["$\\notmath{$", "a_b^c $5 and $6", "x" * 60 + "end"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    images, labels = rng.integers(0, 256, (12, 20, 20), np.uint8), np.array(NAMES * 4)
    np.savez(folder / "data.npz", x_train=images, y_train=labels, x_test=~images, y_test=labels)
    Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8)).save(folder / "photo.png")
    pycnn.fit("lenet5", folder / "data.npz", epochs=2, out=folder / "run", progress=False)
    return folder


def shown(figure):
    return [np.asarray(image.get_array()) for axes in figure.axes for image in axes.images]


@pytest.mark.parametrize(
    ("kind", "args"),
    [
        ("curves", []),
        ("confusion", []),
        ("mistakes", []),
        ("mistakes", ["data.npz", "--count", "2"]),
        ("gradcam", []),
        ("gradcam", ["photo.png", "--label", NAMES[0], "--layer", "1"]),
        ("filters", []),
        ("features", []),
        ("deconv", ["photo.png", "--layer", "2"]),
        ("dream", ["photo.png", "--size", "64", "--steps", "1"]),
        ("dream", ["--size", "64", "--steps", "1"]),
    ],
)
def test_the_command_writes_a_png(folder, monkeypatch, kind, args):
    monkeypatch.chdir(folder)
    result = CliRunner().invoke(app, ["show", kind, "run", *args, "--json"], catch_exceptions=False)
    assert json.loads(result.stdout)["out"] == f"run/{kind}.png"
    picture = Image.open(f"run/{kind}.png")
    assert picture.format == "PNG"
    assert np.ptp(np.asarray(picture.convert("L"))) > 20


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("weights", {}, "no picture 'weights'. Choose from curves"),
        ("filters", {"image": "photo.png"}, "filters takes no image"),
        ("features", {"steps": 3}, "takes no steps; that is for dream"),
        ("features", {"layer": "9"}, r"no layer '9'. Choose from 0 \(Conv2d\), 1 \(ReLU\)"),
        ("dream", {"image": "photo.png", "out": "photo.png"}, "is an input"),
        ("dream", {"image": "data.npz"}, "data.npz: this image cannot be read"),
        ("gradcam", {"label": "cat"}, "no class 'cat'. Choose from"),
        ("mistakes", {"image": "photo.png"}, "needs labelled data"),
        ("curves", {"count": 3}, "takes no count; that is for mistakes"),
        ("curves", {"out": "run/model.safetensors"}, "must be a .png file"),
    ],
)
def test_bad_requests_are_named_and_leave_no_file(folder, kind, options, message):
    paths = {key: folder / options[key] for key in ("image", "out") if key in options}
    before = sorted(folder.rglob("*"))
    with pytest.raises(ValueError, match=message):
        draw(kind, Run.load(folder / "run"), **options | paths)
    assert sorted(folder.rglob("*")) == before


def test_a_run_whose_data_has_gone_asks_for_an_image(folder):
    run = Run.load(folder / "run")
    with pytest.raises(ValueError, match="Name an image"):
        draw("features", replace(run, settings=replace(run.settings, data="gone.npz")))


def test_training_images_are_never_drawn_as_test_images(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (12, 20, 20), np.uint8)
    labels = np.arange(12) % 2
    np.savez(data := tmp_path / "data.npz", x_train=images, y_train=labels)
    run = pycnn.fit("lenet5", data, steps=1, progress=False)
    assert len(_inputs(run, None, 8)) == run.results["test_images"] < 8
    trained = np.isin(pycnn.data.load(data).train.digests, run.seen.trained)
    np.savez(data, x_train=images[trained], y_train=labels[trained])
    with pytest.raises(ValueError, match="Name an image"):
        _inputs(run, None, 8)


def test_curves_plot_the_history():
    history = [
        {"step": 5, "loss": 2.0, "accuracy": 0.2},
        {"step": 9, "loss": 1.0, "accuracy": 0.6, "test_loss": 1.5, "test_accuracy": 0.5},
    ]
    lines = [
        line.get_xydata().tolist() for axes in show.curves(history).axes for line in axes.lines
    ]
    assert lines == [[[5, 2], [9, 1]], [[9, 1.5]], [[5, 0.2], [9, 0.6]], [[9, 0.5]]]


def test_confusion_has_true_classes_down_and_names_as_plain_text():
    figure = show.confusion(np.array([[3, 1, 0], [0, 0, 0], [0, 0, 4]]), NAMES)
    figure.savefig(io.BytesIO())  # the first name would fail here if it were read as mathematics
    axes = figure.axes[0]
    assert shown(figure)[0].tolist() == [[0.75, 0.25, 0], [0, 0, 0], [0, 0, 1]]
    assert {text.get_position(): text.get_text() for text in axes.texts}[1, 0] == "1"
    assert [each.get_text() for each in axes.get_yticklabels()][:2] == NAMES[:2]
    assert axes.get_title() == "87.50% of 8 right"


def one_by_one(*weights):
    conv = nn.Conv2d(1, len(weights), 1, bias=False)
    conv.load_state_dict({"weight": np.array(weights, np.float32).reshape(-1, 1, 1, 1)})
    return conv


def test_filters_keep_their_sign_and_orientation():
    conv = nn.Conv2d(1, 1, (2, 3), bias=False)
    conv.load_state_dict({"weight": np.array([[[[-4, 0, 2], [0, 0, 4]]]], np.float32)})
    assert shown(show.filters(conv))[0].tolist() == [[0, 0.5, 0.75], [0.5, 0.5, 1]]


def test_features_put_the_liveliest_map_first():
    x = pycnn.tensor(np.array([[[[0, 1], [2, 4]]]], np.float32))
    _, first, second = shown(show.features(nn.Sequential(one_by_one(-1, 3), nn.ReLU()), x))
    assert (first.tolist(), second.tolist()) == ([[0, 0.25], [0.5, 1]], [[0, 0], [0, 0]])


@pytest.mark.parametrize(("guided", "expected"), [(False, 4 * (3 * 2 + 5 * -1)), (True, 4 * 3 * 2)])
def test_a_projection_unpools_to_the_argmax_and_rectifies_what_comes_back(guided, expected):
    """Of three maps, the second is off on the way up, and the third is negative on the way down."""
    top = nn.Conv2d(3, 1, 1, bias=False)
    top.load_state_dict({"weight": np.array([3, 5, -2], np.float32).reshape(1, 3, 1, 1)})
    model = nn.Sequential(one_by_one(2, -1, 1), nn.ReLU(), top, nn.MaxPool2d(2))
    x = pycnn.tensor(np.array([[[[0.5, 0.2], [1.0, 0.1]]]], np.float32))
    projection = show.Deconvnet(model, guided).project(x, "3", (0, 0, 0))
    np.testing.assert_allclose(projection, [[[0, 0], [expected, 0]]], rtol=1e-6)
    assert isinstance(model[1], nn.ReLU)
    assert top.weight.grad is None


def test_a_residual_net_is_drawn_by_stage_with_guided_projections():
    pycnn.manual_seed(0)
    figure = show.deconv(models.create("resnet18"), pycnn.rand(1, 3, 64, 64))
    headings = [text.get_text() for text in figure.texts]
    assert "guided" in headings[0]
    assert [each.split()[0] for each in headings[1:]] == ["act1", *(f"layer{n}.1" for n in "1234")]


def test_a_dream_excites_its_layer(rng):
    pycnn.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
    start = rng.uniform(0.4, 0.6, (3, 33, 47)).astype(np.float32)
    dreamt = show.dream(model, start, [0.5] * 3, [0.25] * 3, steps=5)
    before, after = (
        model(pycnn.tensor(4 * (x[None] - 0.5))).square().sum() for x in (start, dreamt)
    )
    assert after.item() > 2 * before.item()
    assert dreamt.shape == start.shape
    assert 0 <= dreamt.min() < dreamt.max() <= 1


def test_curves_show_validation_and_the_weights_that_were_kept():
    history = [{"step": 5, "loss": 2.0, "accuracy": 0.2, "val_loss": 3.0, "val_accuracy": 0.1}]
    lines = {line.get_label(): line for line in show.curves(history, best_step=5).axes[0].lines}
    assert lines["validation"].get_xydata().tolist() == [[5, 3]]
    assert list(lines["weights kept"].get_xdata()) == [5, 5]


def captions(figure):
    return [text.get_text() for axes in figure.axes for text in axes.texts]


def test_mistakes_are_the_worst_images_that_were_not_trained_on(folder):
    with np.load(folder / "data.npz") as data:
        seen, fresh, labels = data["x_train"], data["x_test"], data["y_test"]
    run, labels = Run.load(folder / "run"), np.roll(labels, 1)
    mixed = np.concatenate([seen, fresh]), np.tile(labels, 2)
    figure = show.mistakes(run, mixed, count=3, progress=False)

    scaled = (fresh[:, None] / 255 - run.preprocessing.mean) / run.preprocessing.std
    scores = run.model(pycnn.tensor(scaled, pycnn.float32)).log_softmax(1).detach().numpy()
    true = [run.classes.index(each) for each in labels]
    wrong = sorted(np.flatnonzero(scores.argmax(1) != true), key=lambda i: scores[i, true[i]])
    assert figure.texts[0].get_text().startswith(f"{len(wrong)} of 12 held-out images")
    np.testing.assert_allclose(shown(figure), fresh[wrong[:3]] / 255, atol=1e-5)
    assert [int(each.split()[-1]) for each in captions(figure)] == [13 + i for i in wrong[:3]]
    with pytest.raises(ValueError, match="was trained on"):
        show.mistakes(run, (seen, labels), progress=False)


def test_a_run_that_makes_no_mistakes_says_so(folder):
    images = np.load(folder / "data.npz")["x_test"]
    labels = [each.label for each in pycnn.predict(folder / "run", images, progress=False)]
    figure = show.mistakes(folder / "run", (images, np.array(labels)), progress=False)
    figure.savefig(io.BytesIO())
    assert (figure.texts[0].get_text()[:7], shown(figure)) == ("0 of 12", [])


def test_the_default_images_are_held_out_ones(tmp_path, rng):
    images = rng.integers(0, 256, (40, 14, 14), np.uint8)
    np.savez(tmp_path / "data.npz", x_train=images, y_train=np.arange(40) % 2)
    run = pycnn.fit("lenet5", tmp_path / "data.npz", steps=1, progress=False)
    held_out, _ = scored(run, progress=False)
    np.testing.assert_array_equal(_inputs(run, None, 40).numpy(), run.inputs(held_out).numpy())
