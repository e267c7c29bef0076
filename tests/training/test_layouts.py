import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sample_data import (
    bars,
    csv_rows,
    csv_text,
    names_of,
    pixels_of,
    write_folders,
    write_idx,
    write_tree,
)

from pycnn import fit, predict
from pycnn.data import Dataset, load
from pycnn.data.sources import files_of, read_inputs

IMAGES, LABELS = bars(12)


def summary(dataset):
    """The classes, and the sizes of the train, val, test and unlabelled parts."""
    parts = dataset.train, dataset.val, dataset.test, dataset.unlabelled
    return " ".join(dataset.classes), *(len(part or ()) for part in parts)


def each(*parts):
    return " ".join(f"{part}/{name}" for part in parts for name in "ab")


UNDERSTOOD = {  # every folder has two images
    "examples_beside": ("Dataset/0 Dataset/1 Examples", ("0 1", 4, 0, 0, 0)),
    "figures_beside": ("flowers/a flowers/b docs/img .", ("a b", 4, 0, 0, 0)),
    "camel_case": (each("TrainImages", "TestImages"), ("a b", 4, 0, 4, 0)),
    "run_together": (each("trainingset", "validationset"), ("a b", 4, 0, 4, 0)),
    "years": (each("train2017", "val2017"), ("a b", 4, 0, 4, 0)),
    "three_parts": (each("Training-Data", "dev", "hold-out") + " dev/b/more", ("a b", 4, 6, 4, 0)),
    "unlabelled_test": (each("train", "val") + " test", ("a b", 4, 0, 4, 2)),
    "test_in_one_folder": (each("train") + " test/unknown", ("a b", 4, 0, 0, 2)),
    "test_of_one_class": (each("train") + " test/b", ("a b", 4, 0, 2, 0)),
    "to_predict": (each("seg_train", "seg_test") + " seg_pred/seg_pred", ("a b", 4, 0, 4, 2)),
    "second_test": (each("Training", "Test") + " test-multiple_fruits", ("a b", 4, 0, 4, 0)),
    "class_first": ("a/train a/test b/train b/test", ("a b", 4, 0, 4, 0)),
    "images_in_each_class": ("a/images b/images", ("a b", 4, 0, 0, 0)),
    "patients_under_train": ("train/a/1 train/a/2 train/b/3 train/b/4", ("a b", 8, 0, 0, 0)),
    "wrapped_parts": (
        each("repo/data/train", "repo/data/test") + " repo/docs",
        ("a b", 4, 0, 4, 0),
    ),
    "valid_is_a_class": ("invalid valid", ("invalid valid", 4, 0, 0, 0)),
    "numbered_samples": ("Sample001 Sample002", ("Sample001 Sample002", 4, 0, 0, 0)),
    "everyday_words": ("figs party static", ("figs party static", 6, 0, 0, 0)),
    "wrapper_like_a_part": (each("my_test/train", "my_test/test"), ("a b", 4, 0, 4, 0)),
    "zeros_are_kept": ("001 01 010", ("001 01 010", 6, 0, 0, 0)),
    "zeros_in_one_part": ("train/01 train/02 test/1 test/2", ("01 02", 4, 0, 4, 0)),
}


@pytest.mark.parametrize("layout", UNDERSTOOD)
def test_a_layout_is_understood(layout, tmp_path):
    folders, expected = UNDERSTOOD[layout]
    assert summary(load(write_tree(tmp_path, folders))) == expected


REFUSED = {
    "breeds": ("cats/manx cats/rex dogs", "two ways: with the classes cats, dogs; .* manx, rex"),
    "two_sets": (each("colour", "grey"), "two ways: with the classes colour, grey; .* a, b"),
    "two_sets_in_train": (each("train/colour", "train/grey"), "two ways: .* colour, grey; .* a, b"),
    "test_among_classes": ("cat dog test", "two ways: with test as a class"),
    "examples_among_classes": ("cat dog examples", "two ways: with examples as a class"),
    "two_trains": (each("train_1", "train_2", "test"), "train_1, train_2 could each be the train"),
    "parts_and_classes_in_one": ("train_a train_b test_a test_b", "could each be the test"),
    "flat_parts": ("train test", "has no labels"),
    "storage": ("images_part_1 images_part_2", "has no labels"),
    "masks": ("train/images train/masks", "images, masks, which are not classes"),
    "other_classes": (each("train") + " test/x test/y", "x, y, and none of them is a class"),
}


@pytest.mark.parametrize("layout", REFUSED)
def test_a_layout_is_refused_with_its_cause(layout, tmp_path):
    folders, message = REFUSED[layout]
    with pytest.raises(ValueError, match=message):
        load(write_tree(tmp_path, folders)).labelled()


def test_tables_of_pixels_in_subfolders(tmp_path):
    for part, rows in {"train": slice(9), "test": slice(9, 12)}.items():
        (tmp_path / part).mkdir()
        (tmp_path / part / "data.csv").write_text(csv_text(csv_rows(IMAGES[rows], LABELS[rows])))
    (tmp_path / "classes.csv").write_text("0,zero\n1,one\n")
    write_tree(tmp_path, "docs .")
    np.testing.assert_array_equal(pixels_of(load(tmp_path).test)[..., 0], IMAGES[9:])
    write_tree(tmp_path, "x y")
    with pytest.raises(ValueError, match=r"two ways: as the image files .* data\.csv"):
        load(tmp_path)


def test_an_empty_class_is_mentioned(tmp_path):
    (write_tree(tmp_path, each("train", "test")) / "train/c").mkdir()
    assert load(tmp_path).notes == ("These folders hold no images, so they are no classes: c.",)


def test_an_archive_for_each_class(tmp_path):
    for name in "ab":
        shutil.make_archive(tmp_path / "data" / name, "zip", write_tree(tmp_path, name) / name)
    assert summary(load(tmp_path / "data")) == ("a b", 4, 0, 0, 0)


def test_a_folder_s_own_files_come_before_their_copies(tmp_path):
    for folder, count in ((tmp_path, 6), (tmp_path / "copy", 3)):
        for part in ("train", "t10k"):
            write_idx(folder, part, IMAGES[:count], LABELS[:count])
    assert summary(load(tmp_path)) == ("0 1 2", 6, 0, 6, 0)


def test_a_test_file_is_not_trained_on_in_place_of_another(tmp_path):
    for name in ("digits.npz", "test.npz"):
        np.savez(tmp_path / name, x=IMAGES, y=LABELS)
    with pytest.raises(ValueError, match=r"digits\.npz beside test\.npz"):
        load(tmp_path)


def test_test_labels_that_are_no_classes():
    assert summary(Dataset.from_arrays(IMAGES, LABELS, IMAGES, [-1] * 12))[1:] == (12, 0, 0, 12)
    with pytest.raises(ValueError, match="3, 4, 5, and none of them is a class"):
        Dataset.from_arrays(IMAGES, LABELS, IMAGES, LABELS + 3)


def test_npy_files_are_paired_by_name(tmp_path):
    arrays = {"X_train": IMAGES[:9], "y_train": LABELS[:9], "X_test": IMAGES[10:], "y_test": [1, 2]}
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    assert summary(load(tmp_path)) == ("0 1 2", 9, 0, 2, 0)
    assert {path.stem for path in files_of(tmp_path / "X_test.npy")} == {"X_test", "y_test"}


def test_an_npz_file_has_all_of_its_parts(tmp_path):
    sizes = {"train": 6, "val": 3, "test": 2}
    arrays = {f"{part}_images": IMAGES[:n] for part, n in sizes.items()}
    labels = {f"{part}_labels": LABELS[:n] for part, n in sizes.items()}
    np.savez(tmp_path / "a.npz", **arrays, **labels)
    assert summary(load(tmp_path)) == ("0 1 2", 6, 3, 2, 0)
    del labels["test_labels"]
    np.savez(tmp_path / "a.npz", **arrays, **labels)
    assert summary(load(tmp_path)) == ("0 1 2", 6, 0, 3, 2)
    assert [len(split) for _, split in read_inputs([tmp_path / "a.npz"])] == [2]


def test_emnist_is_turned_upright(tmp_path):
    stored = IMAGES.transpose(0, 2, 1)
    write_idx(tmp_path / "idx", "emnist-letters-train", stored, LABELS)
    write_idx(tmp_path / "other", "femnist-train", IMAGES, LABELS)
    (tmp_path / "emnist-digits-test.csv").write_text(csv_text(csv_rows(stored, LABELS)[1:]))
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(pixels_of(load(path).train)[..., 0], IMAGES)


NAMES = [("cat", "dog", "007")[label] for label in LABELS]


def write_named(root, header, row, path="images/{i}.png", table="labels.csv"):
    lines = [header] * bool(header)
    for i, (image, name) in enumerate(zip(IMAGES, NAMES, strict=True)):
        hot = ",".join(str(int(name == each)) for each in ("cat", "dog", "007"))
        cells = {"i": i, "name": name, "half": i // 6, "number": LABELS[i], "hot": hot}
        cells |= {"part": ("train", "test")[i // 6], "tags": ("a", "b", "a b")[i % 3]}
        cells["rare"] = ("a", "b", "c", "d", "e", "a;b")[i % 6]
        (file := root / path.format(**cells)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
        lines.append(row.format(**cells))
    (root / table).write_text("\n".join(lines))
    return root


TABLES = {
    "ids": ("id,label", "{i},{name}"),
    "kaggle_s_header": ("ImageId,Label", "{i}.png,{name}"),
    "no_header": ("", "{i}.png,{name}"),
    "label_first": ("kind;file", "{name};images/{i}.PNG"),
    "windows_paths": ("path,class", r"C:\data\images\{i}.png,{name}"),
    "zeros_lost": ("id,label", "{i},{name}", "images/00{i}.png"),
    "index_and_metadata": (
        ",image_id,dx,sex",
        "{half},im{i},{name},{half}",
        "part_{half}/im{i}.png",
    ),
    "ids_as_floats": ("Photos,Truth\nid,label", "{i}.0,{name}"),
    "one_hot": ("filename, cat, dog, 007", "{i}.png,{hot}"),
    "numbers_and_names": ("file,class_id,class_name", "{i}.png,{number},{name}"),
    "title": ("Labels of May\n\nimage,label", "{i}.png,{name}"),
    "beside_the_images": ("image,label", "{i}.png,{name}", "{i}.png"),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_gives_each_file_its_label(form, tmp_path):
    write_named(tmp_path, *TABLES[form])
    for path in (tmp_path, tmp_path / "labels.csv"):
        split = load(path).train
        assert names_of(split) == NAMES
        np.testing.assert_array_equal(pixels_of(split)[..., 0], IMAGES)


def test_a_competition_has_an_unlabelled_test_part(tmp_path):
    write_named(tmp_path, "id,label", "{i},cat", "test/{i}.png", "sample_submission.csv")
    write_named(tmp_path, "id", "{i}", "test/{i}.png", "test.csv")
    write_named(tmp_path, "id,label", "{i},{name}", "train/{i}.png", "train.csv")
    assert summary(load(tmp_path)) == ("007 cat dog", 12, 0, 0, 12)
    [(names, _)] = read_inputs([tmp_path / "test.csv"])
    assert names == [str(tmp_path / f"test/{i}.png") for i in range(12)]


@pytest.mark.parametrize(
    "form",
    [
        ("file,label,is_valid", "{i}.png,{name},{half}", "{name}/{i}.png"),
        ("file,label,is_train", "{i}.png,{name},{half}"),
        ("file,mode,label,split", "{i}.png,RGB,{name},{part}"),
        ("file,label", "{i}.png,{name}", "learning/{part}/{i}.png", "learning/labels.csv"),
    ],
)
def test_a_table_s_images_are_divided(form, tmp_path):
    assert summary(load(write_named(tmp_path, *form))) == ("007 cat dog", 6, 0, 6, 0)


def write_divided(root, kind, header, cells):
    """Twelve images, with `cells` for the first six, the next four and the last two."""
    more = np.repeat(cells.split(" "), (6, 4, 2))
    starts = [f"{i}.png" for i in range(12)]
    if kind == "files":
        write_named(root, "", "")
    else:
        starts = [(" " if kind == "cell" else ",").join(map(str, each.flat)) for each in IMAGES]
    first = {"files": "file", "cell": "pixels"}.get(kind, ",".join(csv_rows(IMAGES)[0]))
    rows = zip([first, *starts], ["label", *NAMES], [header, *more], strict=True)
    (root / "labels.csv").write_text(csv_text(rows))
    return root / "labels.csv"


DIVISIONS = {  # the sizes of train, val and test, or the error
    ("type", "train val test"): (6, 4, 2),
    ("data_split", "Training Training Test"): (10, 0, 2),
    ("is_train", "Y Y N"): (10, 0, 2),
    ("is_training_img", "1 1 0"): (10, 0, 2),
    ("test", "False False True"): (10, 0, 2),
    ("is_valid,is_test", "0,0 1,0 0,1"): (6, 4, 2),
    ("is_train,is_test", "1,0 0,0 0,1"): (6, 4, 2),
    ("is_test", "  x"): (10, 0, 2),
    ("mode", "RGB L L"): (12, 0, 0),
    ("test", "PCR PCR none"): (12, 0, 0),
    ("split", "1 1 1"): (12, 0, 0),
    ("split", "0 0 1"): "'0' in the column split is none of train, val and test",
    ("partition", "0 1 2"): "'0' in the column partition",
    ("set", "True True False"): "'False' in the column set",
    ("origin", "train train train"): (12, 0, 0),
    ("is_test", "0E+00 0E+00 1E+00"): (10, 0, 2),
    ("type", "train test tset"): "'tset' in the column type",
    ("split", "tr tr te"): "'te' in the column split",
    ("is_test", "0 0 2"): "'2' in the column is_test is neither 0 nor 1",
    ("is_valid", "1 1 0"): "is_valid marks most rows",
    ("is_train,is_test", "1,0 1,1 0,1"): "do not put image 7 in one part",
}


@pytest.mark.parametrize("kind", ["files", "columns", "cell"])
@pytest.mark.parametrize("division", DIVISIONS, ids=" ".join)
def test_a_column_of_parts_is_understood_or_refused(division, kind, tmp_path):
    path, expected = write_divided(tmp_path, kind, *division), DIVISIONS[division]
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            load(tmp_path)
    else:
        assert summary(load(tmp_path)) == ("007 cat dog", *expected, 0)
    assert [len(split) for _, split in read_inputs([path])] == [12]


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("layout", ["folders", "table"])
def test_predictions_are_never_labels(layout, top_k, tmp_path, monkeypatch):
    run = fit("lenet5", (IMAGES, NAMES), steps=1)
    write_named(tmp_path, "id", "b{i}", "test/b{i}.png", "test.csv")
    if layout == "table":
        write_named(tmp_path, "ImageId,Label", "a{i}.png,{name}", "train/a{i}.png", "train.csv")
    else:
        write_folders(tmp_path / "train", IMAGES, LABELS, ["cat", "dog", "007"])
    monkeypatch.chdir(tmp_path / "test")
    predict(run, ".", top_k=top_k, out="../labels.csv")
    predict(run, sorted(Path().iterdir()), top_k=top_k, out="../bare.csv")
    predict(run, ".", top_k=top_k, out="own.csv")
    assert summary(load(tmp_path)) == ("007 cat dog", 12, 0, 0, 12)
    for path in ("../labels.csv", "own.csv", "."):
        with pytest.raises(ValueError, match="looks like a file of `pycnn predict`"):
            load(path)


def test_a_text_file_labels_what_the_folders_do_not(tmp_path):
    write_tree(tmp_path, "train/cat/images train/dog/images train/007/images")
    write_named(
        tmp_path, "", "v{i}.png\t{name}\t0\t{i}", "val/images/v{i}.png", "val/val_notes.txt"
    )
    assert names_of(load(tmp_path).test) == NAMES


def test_a_sample_of_answers_gives_no_labels(tmp_path):
    write_named(tmp_path, "id,label", "b{i},cat", "test/b{i}.png", "SampleSub.csv")
    write_named(tmp_path, "id,label", "a{i},{name}", "train/a{i}.png", "train.csv")
    assert summary(load(tmp_path)) == ("007 cat dog", 12, 0, 0, 12)


BESIDE_FOLDERS = {
    "credits": ("file,author,licence", "{i}.png,{half},free"),
    "predictions": ("ImageId,Label", "{name}/{i}.png,{half}"),
    "class_list": ("id,label", "{i},kind {i}"),
    "numbers": ("file,label", "{i}.png,{number}"),
}


@pytest.mark.parametrize("form", BESIDE_FOLDERS)
def test_class_folders_keep_their_names_beside_a_table(form, tmp_path):
    name = "train.csv" if form == "numbers" else "more.csv"
    write_named(tmp_path, *BESIDE_FOLDERS[form], "{name}/{i}.png", name)
    (tmp_path / "notes.csv").write_bytes("café,thé".encode("latin-1"))
    assert summary(load(tmp_path)) == ("007 cat dog", 12, 0, 0, 0)


def test_a_table_may_label_one_part_only(tmp_path):
    write_folders(tmp_path / "Train", IMAGES, LABELS, ["cat", "dog", "007"])
    write_named(tmp_path, "Path,ClassId", "Test/{i}.png,{name}", "Test/{i}.png", "Test.csv")
    assert names_of(load(tmp_path).test) == NAMES
    assert summary(load(tmp_path)) == ("007 cat dog", 12, 0, 12, 0)


def test_a_table_of_other_facts_leaves_the_folders_as_classes(tmp_path):
    write_named(tmp_path, "file,url", "{i}.png,site/{i}", "{name}/{i}.png")
    (tmp_path / "log.csv").write_text("epoch,class\n1,5\n2,6\n3,5\n4,6\n")
    assert summary(load(tmp_path)) == ("007 cat dog", 12, 0, 0, 0)


BAD_TABLES = {
    "unnamed": (("file,sex,kind", "{i}.png,{half},{name}"), "could be any of sex, kind"),
    "two_labels": (
        ("file,label", "{half}.png,{name}"),
        "'cat' in .* line 2 and 'dog' in .* line 3",
    ),
    "flags": (("file,a,b", "{i}.png,1,{half}"), "image 7 .* multi-label"),
    "tags": (("file,label", "{i}.png,{tags}"), "'a b', which lists several classes"),
    "one_list": (("file,label", "{i}.png,{rare}"), "'a;b', which lists several classes"),
    "against_numbered_folders": (
        ("file,source", "{i}.png,{half}", "class_{number}/{i}.png"),
        "two ways: .* class_0, class_1, class_2",
    ),
    "files_gone": (("file,label", "{i}{half}.png,{name}"), "11 of 12 images cannot be read"),
    "against_folders": (
        ("file,label", "{i}.png,{half}", "{name}/{i}.png"),
        r"two ways: with the labels in .*labels\.csv; or with the folders 007, cat, dog",
    ),
}


@pytest.mark.parametrize("fault", BAD_TABLES)
def test_a_table_is_refused_with_its_cause(fault, tmp_path):
    form, message = BAD_TABLES[fault]
    with pytest.raises(ValueError, match=message):
        load(write_named(tmp_path, *form))


def test_a_missing_file_is_listed(tmp_path):
    (write_named(tmp_path, *TABLES["ids"]) / "images/0.png").unlink()
    dataset = load(tmp_path)
    assert names_of(dataset.train) == NAMES[1:]
    assert "line 2 names it" in dataset.skipped[0].reason
