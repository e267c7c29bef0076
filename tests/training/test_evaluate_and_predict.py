import csv
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from sample_data import bars, csv_rows, csv_text, write_folders

import pycnn
from pycnn import evaluate, fit, nn, predict
from pycnn.data import Dataset
from pycnn.train import Evaluation, inference

IMAGES, LABELS = bars(60)
NAMES = ["=1+1", "b", "c"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("photos"), IMAGES, LABELS, NAMES)


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    return fit(
        "lenet5", photos, steps=50, batch_size=9, shift=0, out=tmp_path_factory.mktemp("run")
    )


def scaled_pixels(scale):
    """A run whose two logits are the two pixels of an image, scaled."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 2, bias=False))
    images = np.array([[[-10, 1]], [[1, -10]]], np.float32)
    run = fit(model, (images, [0, 1], images / 2, [0, 1]), steps=1, progress=False)
    model[1].weight.detach().copy_(pycnn.eye(2) * scale)
    return run


def test_a_short_last_batch_counts_by_its_rows(monkeypatch):
    monkeypatch.setattr(inference, "_LARGEST_BATCH", 4)
    logits = np.array([[0, 0]] * 8 + [[-10, 0]] * 2, np.float32)[:, None]
    evaluation = evaluate(scaled_pixels(1), (logits, [0] * 10))
    assert evaluation.loss == pytest.approx(2.55453, abs=1e-5)
    assert evaluation.confusion.tolist() == [[8, 2], [0, 0]]


def test_an_ensemble_averages_probabilities():
    [prediction] = predict([scaled_pixels(1), scaled_pixels(-3)], np.array([[[0.0, 1.0]]]))
    mean = (1 / (1 + np.e) + 1 / (1 + np.exp(-3))) / 2
    assert prediction == (1, "0", pytest.approx(mean))


def test_figures():
    split = Dataset.from_arrays(IMAGES[:4], [0, 0, 1, 2]).train.named(list("abcdefg"))
    rankings = np.array(
        [[7, 1, 2, 3, 4, 5, 6], [6, 7, 1, 2, 3, 4, 5], [1, 7, 2, 3, 4, 5, 6], [1] * 7]
    )
    rankings[3, 2] = 0
    evaluation = Evaluation.of(rankings.astype(float), split)
    assert (evaluation.accuracy, evaluation.top5_accuracy) == (0.5, 0.75)
    a, b, c, d, *_ = evaluation.per_class()
    assert a == {"label": "a", "images": 2, "precision": 0.5, "recall": 0.5, "f1": 0.5}
    assert (b["precision"], b["recall"], b["f1"]) == (0.5, 1, 2 / 3)
    assert np.isnan(c["precision"]) and c["recall"] == 0 and np.isnan(d["recall"])


@pytest.mark.parametrize(("side", "border"), [(8, 0), (12, 1)], ids=["cropped", "whole"])
def test_ten_crops_are_the_centre_and_corners_and_their_mirrors(side, border, run):
    sizes = {"size": (side, side), "crop": side / 12}
    preprocessing = replace(run.preprocessing, mean=(0.0,), std=(1.0,), **sizes)
    split = Dataset.from_arrays(IMAGES[:1], [0]).train
    outputs = inference.Outputs(nn.Flatten(), split, preprocessing, run.device, ten_crop=True)
    image = np.pad(IMAGES[0] / 255, border)
    corners = np.array([(1, 1), (0, 0), (0, 2), (2, 0), (2, 2)]) * (len(image) - side) // 2
    crops = [image[y : y + side, x : x + side] for y, x in corners]
    expected = [crop[:, ::direction].reshape(1, -1) for crop in crops for direction in (1, -1)]
    np.testing.assert_allclose(outputs.compute(), expected, rtol=1e-6)
    assert evaluate(run, ten_crop=True).loss != evaluate(run).loss


def test_the_images_that_were_trained_on_are_not_scored(run, photos, capsys):
    for data in (None, photos):
        assert evaluate(run.path, data).summary().items() <= run.results.items()
    assert "the 6 images that were held out" in capsys.readouterr().err


def test_labels_are_matched_by_name(run, tmp_path):
    images, chosen = bars(60, seed=1)[0], LABELS == 2
    write_folders(tmp_path, images[chosen], LABELS[chosen], ["", "", "C"])
    assert evaluate(run, tmp_path).confusion[2].tolist() == [0, 0, 20]
    assert evaluate(run, (images, LABELS)).accuracy == 1
    with pytest.raises(ValueError, match="the label '3', which is none of the model's 3 classes"):
        evaluate(run, (images, LABELS + 1))
    with pytest.raises(ValueError, match="different classes"):
        evaluate([run, scaled_pixels(1)])


def test_every_form_of_an_image_gets_the_same_prediction(run, tmp_path):
    images = IMAGES[:3]
    write_folders(tmp_path / "grey", images, LABELS[:3])
    write_folders(tmp_path / "colour", images[..., None].repeat(3, 3), LABELS[:3])
    (tmp_path / "rows.csv").write_text(csv_text(csv_rows(images)))
    (tmp_path / "fractions.csv").write_text(csv_text(csv_rows(images / 255, LABELS[:3])))
    expected = predict(run, images)
    assert [each.label for each in expected] == NAMES
    found = predict(run.path, sorted(tmp_path.iterdir()))
    assert [each.label for each in found] == NAMES * 4
    assert [p for *_, p in found] == pytest.approx([p for *_, p in expected] * 4, rel=1e-5)
    by_hand = run.model(run.batch([tmp_path / "grey"])).softmax(1).numpy().max(axis=1)
    assert by_hand == pytest.approx([p for *_, p in expected], rel=1e-5)


def test_a_larger_picture_is_scaled_and_cut_to_fit(run, tmp_path):
    wide = np.pad(IMAGES[1].repeat(5, 0).repeat(5, 1), ((0, 0), (20, 20)), constant_values=255)
    Image.fromarray(wide).save(tmp_path / "wide.jpg")
    assert predict(run, tmp_path / "wide.jpg")[0].label == "b"


def test_a_submission_has_kaggles_layout_and_no_formulas(run, tmp_path):
    table, out = tmp_path / "test.csv", tmp_path / "submission.csv"
    table.write_text(csv_text(csv_rows(IMAGES[:3])))
    predict(run, table, out=out)
    rows = list(csv.reader(out.read_text().splitlines()))
    assert rows == [["ImageId", "Label"], ["1", "'=1+1"], ["2", "b"], ["3", "c"]]
    with pytest.raises(ValueError, match="is an input"):
        predict(run, table, out=table)


def test_the_likeliest_classes_are_ranked_in_the_file_too(run, tmp_path):
    predictions = predict(run, IMAGES[:3], top_k=2, out=tmp_path / "top.csv")
    header, *rows = csv.reader((tmp_path / "top.csv").read_text().splitlines())
    assert header == ["ImageId", "Label", "Probability", "Label2", "Probability2"]
    expected = run.model(run.inputs(Dataset.from_arrays(IMAGES[:3], [0] * 3).train)).softmax(1)
    for each, row, probabilities in zip(predictions, rows, expected.numpy(), strict=True):
        ranking = np.argsort(-probabilities)[:2]
        assert each.top == [(NAMES[n], pytest.approx(probabilities[n], rel=1e-4)) for n in ranking]
        assert [cell.lstrip("'") for cell in row[1::2]] == [NAMES[n] for n in ranking]
        assert list(map(float, row[2::2])) == pytest.approx(probabilities[ranking], rel=1e-4)


def test_one_image_as_an_array_gets_one_prediction(run):
    assert [each.label for each in predict(run, IMAGES[1])] == ["b"]
