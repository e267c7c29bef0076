"""In ONNX Runtime, an exported run gives the probabilities of `predict`."""

import json
import re
import shutil

import format_1_runs
import numpy as np
import pytest
from manual import ROOT
from peers import optional
from PIL import Image, ImageOps
from typer.testing import CliRunner

import pycnn
from pycnn import models
from pycnn.cli import app
from pycnn.train import Run, export

onnx, onnxruntime = optional("onnx"), optional("onnxruntime")

NAMES = np.array(["001", 'a "b", c', "猫"])
PIXELS = {  # the type and range of the training data
    "bytes": ("uint8", 0, 255),
    "12_bit": ("uint16", 0, 4095),
    "far_from_zero": ("uint16", 29_000, 31_000),
    "signed": ("int32", -1000, 3000),
    "unit": ("float32", 0, 1),
    "standardised": ("float32", -3, 3),
}


def pictures(shape, kind="bytes", count=12, seed=0):
    dtype, low, high = PIXELS[kind]
    shares = np.random.default_rng(seed).uniform(0, 0.6, (count, *shape))
    for image, label in zip(shares, np.arange(count) % 3, strict=True):
        np.array_split(image, 3)[label] += 0.4
    return (low + shares * (high - low)).astype(dtype)


def trained(model, images, **options):
    labels = NAMES[np.arange(len(images)) % 3]
    return pycnn.fit(model, (images, labels), steps=3, batch_size=4, progress=False, **options)


def resized(image, steps):
    """As the metadata says, for one (H, W, C) image."""
    planes = [Image.fromarray(plane) for plane in image.transpose(2, 0, 1)]
    for step in steps:
        if step["op"] == "crop":
            planes = [plane.crop(step["box"]) for plane in planes]
        elif step["op"] != "draft":
            call = ImageOps.fit if step["op"] == "fit" else Image.Image.resize
            method = Image.Resampling[step["filter"].upper()]
            planes = [call(plane, tuple(step["size"]), method) for plane in planes]
    return np.dstack(planes)


def assert_agrees(run, images, folder, inputs=None):
    out = export(run, folder / "run.onnx")["out"]
    onnx.checker.check_model(out, full_check=True)
    session = onnxruntime.InferenceSession(out)
    metadata, [pixels] = session.get_modelmeta().custom_metadata_map, session.get_inputs()
    assert pixels.shape[1:] == [*run.preprocessing.size, run.preprocessing.channels]
    batch = np.stack([resized(each, json.loads(metadata["resize_steps"])) for each in images])
    [got] = session.run(None, {pixels.name: batch})
    predictions = pycnn.predict(run, images if inputs is None else inputs, progress=False)
    assert [json.loads(metadata["classes"])[each] for each in got.argmax(1)] == [
        each.label for each in predictions
    ]
    expected = [each.probability for each in predictions]
    np.testing.assert_allclose(got.max(1), expected, atol=2e-5)
    np.testing.assert_allclose(got.sum(1), 1, atol=1e-6)
    return np.ptp(expected)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kind", PIXELS)
def test_pixels_come_in_their_own_type_and_range(tmp_path, kind, channels):
    run = trained("lenet5", pictures((18, 14, channels), kind))
    assert assert_agrees(run, pictures((18, 14, channels), kind, 5, seed=1), tmp_path) > 1e-3


QUICK = {*list(models.ARCHITECTURES)[:5], "resnet18", "mobilenetv2", "speedrun"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in QUICK))
        for name in models.ARCHITECTURES
    ],
)
def test_every_model(tmp_path, name):
    side = 67 if name in ("alexnet", "zfnet") else 32
    run = trained(name, pictures((side, side, 3)), image_size=side)
    assert_agrees(run, pictures((side, side, 3), count=3, seed=1), tmp_path)


@pytest.mark.parametrize("crop", [1.0, 0.7])
@pytest.mark.parametrize(
    ("own", "size"),
    [((41, 57), (20, 24)), ((21, 24), (21, 24)), ((10, 12), (20, 24)), ((18, 21), (24, 28))],
    ids=str,
)
def test_the_metadata_says_how_to_resize(tmp_path, own, size, crop):
    run = trained("lenet5", pictures((*own, 3)), image_size=size, crop=crop)
    for shape in (own, (60, 33)):
        assert assert_agrees(run, pictures((*shape, 3), count=4, seed=1), tmp_path) > 1e-3


@pytest.mark.parametrize("crop", [1.0, 0.7])
@pytest.mark.parametrize("own", [(41, 57), (20, 24), (10, 12), (15, 18)], ids=str)
def test_the_same_array_gives_the_same_probabilities(tmp_path, own, crop):
    run = trained("lenet5", pictures((*own, 3)), image_size=(20, 24), crop=crop)
    images = pictures((20, 24, 3), count=3, seed=1)
    session = onnxruntime.InferenceSession(export(run, tmp_path / "run.onnx")["out"])
    expected = session.run(None, {"pixels": images})[0].max(1)
    found = [each.probability for each in pycnn.predict(run, images)]
    np.testing.assert_allclose(found, expected, atol=2e-5)

    other = pictures((30, 33, 3), count=1)[0]
    files = [tmp_path / f"{number}.png" for number in range(4)]
    for file, image in zip(files, [*images[:2], other, images[2]], strict=True):
        Image.fromarray(image).save(file)
    expected = np.insert(expected, 2, pycnn.predict(run, other)[0].probability)
    found = [each.probability for each in pycnn.predict(run, files)]
    np.testing.assert_allclose(found, expected, atol=2e-5)
    direct = run.model(run.batch(files)).softmax(1).detach().numpy().max(1)
    np.testing.assert_allclose(direct, expected, atol=2e-5)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_run_from_trained_weights(tmp_path, freeze):
    first = trained("cifar-vgg", pictures((16, 16, 3)), out=tmp_path / "first")
    run = trained(None, pictures((16, 16, 3), seed=2), weights=str(first.path), freeze=freeze)
    assert assert_agrees(run, pictures((16, 16, 3), count=4, seed=1), tmp_path) > 1e-3


@pytest.mark.parametrize("case", format_1_runs.CASES)
def test_a_run_of_format_1(tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    run = Run.load(format_1_runs.FOLDER / case, model=format_1_runs.module(case))
    images = format_1_runs.pictures(case, 6, seed=1)[0]
    images = images.reshape(*images.shape[:3], -1)
    inputs = format_1_runs.new_inputs(case)
    if isinstance(inputs, str):
        inputs = sorted(map(str, tmp_path.rglob("*.*")), key=lambda name: name[-5])
        if images.dtype != np.uint8:  # these runs were trained on bytes
            images = np.round(images * 255.0 / (65535 if case.endswith("bit-files") else 1))
    assert_agrees(run, images.astype(run.preprocessing.scale.dtype), tmp_path, inputs)


@pytest.mark.parametrize(
    "own", [(40, 40, 3), (12, 12, 3), (40, 40)], ids=["cropped", "enlarged", "grey"]
)
def test_the_manuals_client_agrees_on_a_large_sideways_jpeg(tmp_path, monkeypatch, own):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    run = trained("lenet5", pictures(own), image_size=20, crop=0.8)
    export(run, "pets.onnx")
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = Image.fromarray(pictures((20, 30, 3))[0]).resize((330, 220), Image.Resampling.NEAREST)
    photo.save("photo.jpg", exif=exif)
    names = {}
    exec(re.search(r"```py\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)[1], names)
    [expected] = pycnn.predict(run, "photo.jpg", progress=False)
    assert names["label"] == expected.label
    assert names["probabilities"].max() == pytest.approx(expected.probability, abs=2e-6)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    pytest.importorskip("onnx")
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x_train=pictures((14, 14)), y_train=NAMES[np.arange(12) % 3])
    pycnn.fit("lenet5", "data.npz", steps=1, out="run", progress=False)
    return tmp_path


def test_the_command_writes_through_a_link(folder):
    (folder / "served.onnx").touch(0o640)
    (folder / "latest.onnx").symlink_to("served.onnx")
    shutil.move("data.npz", "gone.npz")
    args = ["export", "run", "--out", "latest.onnx", "--json"]
    result = json.loads(CliRunner().invoke(app, args, catch_exceptions=False).stdout)
    assert result["classes"] == NAMES.tolist()
    assert "grey pixels as uint8" in result["input"]
    assert (folder / "latest.onnx").is_symlink()
    assert (folder / "served.onnx").stat().st_mode & 0o777 == 0o640
    assert [each.name for each in onnx.load("served.onnx").graph.output] == ["probabilities"]


@pytest.mark.parametrize("out", ["run/model.safetensors", "run/run.json", "data.npz"])
def test_nothing_of_the_run_is_replaced(folder, out):
    before = (folder / out).read_bytes()
    with pytest.raises(ValueError, match="Choose another"):
        export("run", out)
    assert (folder / out).read_bytes() == before
