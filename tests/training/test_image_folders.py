import numpy as np
import pytest
from PIL import Image
from sample_data import bars, names_of, pixels_of, write_folders

from pycnn.data import load
from pycnn.data.image_files import FileImages
from pycnn.data.images import ArrayImages, Form, open_image
from pycnn.data.tree import File

IMAGES, LABELS = bars(6)
RED, BLUE, WHITE = [255, 0, 0], [0, 0, 255], [255, 255, 255]


def palette():
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette(RED + BLUE)
    return image


MODES = {
    "sixteen_bit.png": (
        Image.fromarray(np.array([[0, 256, 32768, 65535]], np.uint16)),
        [0, 1, 128, 255],
    ),
    "float.tiff": (Image.fromarray(np.array([[0, 0.2, 1]], np.float32)), [0, 51, 255]),
    "palette.png": (palette(), [RED, BLUE]),
    "palette.gif": (palette(), [RED, BLUE]),
    "cmyk.tiff": (Image.new("CMYK", (1, 1), (0, 255, 255, 0)), [RED]),
    "one_bit.png": (Image.new("1", (1, 1), 1), [255]),
    "transparent.png": (Image.new("RGBA", (1, 1), (0, 0, 0, 0)), [WHITE]),
    "transparent_grey.png": (Image.new("LA", (1, 1), (0, 0)), [WHITE]),
}


@pytest.mark.parametrize("name", MODES)
def test_colour_modes(name, tmp_path):
    image, expected = MODES[name]
    image.save(tmp_path / name)
    assert np.asarray(open_image(tmp_path / name))[0].tolist() == expected


def test_exif_rotation(tmp_path):
    pixels, exif = np.zeros((16, 32), np.uint8), Image.Exif()
    pixels[:, :16], exif[0x0112] = 255, 6
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif)
    images = FileImages([File(tmp_path / "a.jpg")])
    assert images.size == (32, 16)
    [upright] = images.read(np.arange(1), Form((32, 16), 1))
    assert upright[:16].min() > 250 and upright[16:].max() < 5


def test_shrinking_does_not_alias(tmp_path):
    stripes = np.tile(np.array([0, 255], np.uint8), (30, 15))
    Image.fromarray(stripes).save(tmp_path / "a.png")
    for images in (FileImages([File(tmp_path / "a.png")]), ArrayImages(stripes[None], "stripes")):
        small = images.read(np.arange(1), Form((10, 10), 1))
        assert (small.min(), small.max()) == (113, 142)


def test_files_and_arrays_are_converted_alike(tmp_path, rng):
    photo = rng.integers(0, 256, (20, 30, 3), np.uint8)
    Image.fromarray(photo).save(tmp_path / "a.png")
    for form in (Form((8, 8), 3), Form((24, 24), 1, "bicubic")):
        sources = FileImages([File(tmp_path / "a.png")]), ArrayImages(photo[None], "photo")
        np.testing.assert_allclose(*(each.read(np.arange(1), form) for each in sources), atol=1)


def test_classes_keep_their_numbers_in_every_part(tmp_path):
    write_folders(tmp_path / "Train", IMAGES, LABELS)
    write_folders(tmp_path / "Train", IMAGES[:1], [0], [".ipynb_checkpoints"])
    write_folders(tmp_path / "validation", IMAGES[:2], [0, 1], "aC")
    dataset = load(tmp_path)
    assert dataset.classes == ("a", "b", "c")
    assert dataset.test.labels.tolist() == [0, 2]


def test_stray_files_change_nothing_but_are_mentioned(tmp_path):
    root = write_folders(tmp_path / "photos", IMAGES, LABELS)
    clean = pixels_of(load(root).train)
    (root / "__MACOSX").mkdir()
    (root / "empty").mkdir()
    (root / "a/loop").symlink_to(root)
    (root / "a/0.png").rename(root / "a/0.PNG")
    for stray in (".DS_Store", "a/._0.png", "a/Thumbs.db", "a/notes.txt", "__MACOSX/0.png"):
        (root / stray).write_text("not an image")
    for dataset in (load(root), load(tmp_path)):
        np.testing.assert_array_equal(pixels_of(dataset.train), clean)
        assert names_of(dataset.train) == list("aabbcc")
        assert "Not used: 1 " in dataset.notes[0] and "notes.txt" in dataset.notes[0]


def test_folders_that_only_wrap_the_data_are_looked_through(tmp_path):
    for part in ("seg_train", "seg_test"):
        write_folders(tmp_path / "archive" / part / part, IMAGES, LABELS)
    (tmp_path / "runs").mkdir()
    dataset = load(tmp_path)
    assert (dataset.classes, len(dataset.train), len(dataset.test)) == (("a", "b", "c"), 6, 6)


def test_a_folder_comes_before_a_data_set_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folders(tmp_path / "shapes", IMAGES, LABELS)
    assert load("shapes").classes == ("a", "b", "c")


def test_a_train_may_be_a_class(tmp_path):
    dataset = load(write_folders(tmp_path, IMAGES, LABELS, ["bus", "test tube", "train"]))
    assert (dataset.classes, dataset.test) == (("bus", "test tube", "train"), None)


def test_grey_saved_as_colour_is_grey(tmp_path):
    assert (
        load(write_folders(tmp_path, IMAGES[..., None].repeat(3, 3), LABELS)).train.images.channels
        == 1
    )


def test_an_image_cannot_claim_memory(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 100000 100000 255 ")
    with pytest.raises(ValueError, match=r"a\.pgm.*exceeds limit"):
        open_image(tmp_path / "a.pgm")


def test_nothing_to_read(tmp_path):
    with pytest.raises(ValueError, match="holds no images"):
        load(tmp_path)
    with pytest.raises(FileNotFoundError, match="mnits does not exist, and is none of shapes"):
        load("mnits")
