import json
import struct
import zlib
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image, ImageOps
from sample_data import bars, csv_rows, csv_text, pixels_of, write_folders

from pycnn.data import Dataset, Fold, Split, image_files, load
from pycnn.data.images import ArrayImages, Form
from pycnn.data.preprocessing import Preprocessing
from pycnn.data.sources import read_array, read_inputs

IMAGES, LABELS = bars(6)
IMAGES[:, 1, 1] = 255
SHARES = IMAGES / 255
AS = {
    "bytes": IMAGES,
    "int64": IMAGES.astype(int),
    "whole floats": IMAGES.astype("f4"),
    "0 to 1": SHARES,
    "-1 to 1": SHARES * 2 - 1,
    "12 bits": (SHARES * 4095).round().astype("u2"),
    "16 bits": IMAGES.astype("u2") * 257,
    "standardised": (SHARES - 0.2) / 0.3,
    "kelvin": SHARES * 40 + 280,
    "hounsfield": (SHARES * 4000 - 1000).astype("i2"),
}


def split_of(images):
    return Split.of(ArrayImages(images, "images"))


def trained_on(split, size=(12, 12), channels=1):
    """As it comes back from a run's file."""
    saved = json.dumps(asdict(Preprocessing.plain(split, size, channels)))
    return Preprocessing.from_json(json.loads(saved))


def model_input(preprocessing, split):
    pixels = split.read(np.arange(len(split)), preprocessing.form)
    assert pixels.dtype == preprocessing.dtype(split.images)
    scale, offset = preprocessing.scale_and_offset()
    return pixels * scale + offset


CONVERTED = [
    *(("bytes", other) for other in ("int64", "whole floats", "0 to 1", "16 bits")),
    *(("0 to 1", other) for other in ("bytes", "int64", "whole floats", "16 bits")),
    *(
        (own, other)
        for own in ("12 bits", "16 bits", "whole floats")
        for other in ("bytes", "0 to 1")
    ),
    ("-1 to 1", "bytes"),
]


@pytest.mark.parametrize(("own", "other"), CONVERTED)
def test_another_type_is_converted(own, other):
    preprocessing = trained_on(split_of(AS[own]))
    expected, found = (model_input(preprocessing, split_of(AS[each])) for each in (own, other))
    np.testing.assert_allclose(found, expected, atol=2e-4)


REFUSED = [
    *(("bytes", other) for other in ("-1 to 1", "12 bits", "standardised", "hounsfield")),
    *((own, "bytes") for own in ("standardised", "kelvin", "hounsfield")),
    ("12 bits", "16 bits"),
    ("0 to 1", "-1 to 1"),
    ("kelvin", "0 to 1"),
]


@pytest.mark.parametrize(("own", "other"), REFUSED)
def test_another_range_is_refused(own, other):
    with pytest.raises(ValueError, match=r"image 1 has \w+ pixels from .* training images had"):
        model_input(trained_on(split_of(AS[own])), split_of(AS[other]))


@pytest.mark.parametrize("own", AS)
def test_an_image_is_read_the_same_whatever_it_comes_with(own):
    preprocessing, images = trained_on(split_of(AS[own]), (8, 8)), AS[own].copy()
    if own != "kelvin":
        images[1] = images[1] / 40
        images[1] = images[1].round() if own == "whole floats" else images[1]
    alone = [model_input(preprocessing, split_of(image[None]))[0] for image in images]
    images[0, 5, 5] = 30_000.5 if images.dtype.kind == "f" else np.iinfo(images.dtype).max
    np.testing.assert_array_equal(model_input(preprocessing, split_of(images))[1:], alone[1:])


@pytest.mark.parametrize("size", [(12, 12), (8, 8)])
@pytest.mark.parametrize("own", AS)
def test_files_give_what_arrays_give(own, size, tmp_path):
    dtype = {"f": "f4", "i": "i4"}.get(AS[own].dtype.kind, AS[own].dtype)
    images = AS[own].astype(dtype)
    for number, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{number}.tif")
    files, arrays = load(tmp_path).train, split_of(images)
    preprocessing = trained_on(files, size)
    assert preprocessing == trained_on(arrays, size)
    np.testing.assert_array_equal(*(model_input(preprocessing, each) for each in (files, arrays)))
    np.testing.assert_array_equal(pixels_of(files)[..., 0], images)
    np.testing.assert_array_equal(files.digests, arrays.digests)


def test_pixels_far_from_zero_fill_the_range():
    split = split_of(AS["kelvin"])
    np.testing.assert_allclose(model_input(trained_on(split), split)[..., 0], SHARES, atol=1e-6)


def test_a_hot_pixel_in_training_leaves_the_scale_alone():
    images = SHARES.copy()
    images[0, 0, 0] = 200
    np.testing.assert_allclose(
        model_input(trained_on(split_of(images)), split_of(SHARES))[..., 0], SHARES
    )


def test_a_folder_of_8_and_16_bits_is_on_one_scale(tmp_path):
    for number, image in enumerate([*IMAGES[:4], *AS["16 bits"][4:]]):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    split = load(tmp_path).train
    np.testing.assert_allclose(model_input(trained_on(split), split)[..., 0], SHARES, atol=1e-6)


def deep_png(pixels):
    """Pillow cannot write 16-bit colour."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = b"IHDR" + header, b"IDAT" + rows, b"IEND"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_16_bit_colour_keeps_every_bit(tmp_path, rng):
    colour = rng.integers(0, 4096, (5, 7, 3), np.uint16)
    opaque = np.dstack([colour, np.full((5, 7), 65535)])
    (tmp_path / "1.png").write_bytes(deep_png(colour))
    (tmp_path / "2.png").write_bytes(deep_png(opaque))
    (tmp_path / "3.ppm").write_bytes(b"P6 7 5 65535\n" + colour.astype(">u2").tobytes())
    (tmp_path / "4.png").write_bytes(deep_png(opaque[..., 2:]))
    expected = [colour] * 3 + [colour[..., 2:].repeat(3, 2)]
    np.testing.assert_array_equal(pixels_of(load(tmp_path).train), expected)


def packed_tiff(pixels, planes=1):
    """Compressed and big-endian, as Pillow cannot write it."""
    data = zlib.compress(pixels.astype(pixels.dtype.newbyteorder(">")).tobytes())
    height, width, channels = pixels.shape
    tags = {256: width, 257: height, 258: 8 * pixels.itemsize, 259: 8, 262: 1 + (channels == 3)}
    tags |= {273: 8, 277: channels, 279: len(data), 284: planes}
    tags[339] = " uif".index(pixels.dtype.kind)
    entries = b"".join(struct.pack(">HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    directory = struct.pack(">H", len(tags)) + entries + bytes(4)
    return b"MM\0*" + struct.pack(">I", 8 + len(data)) + data + directory


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "f4", "u2"])
def test_a_compressed_big_endian_tiff_keeps_its_values(dtype, tmp_path, rng):
    pixels = rng.integers(-100, 100, (5, 7, 3 if dtype == "u2" else 1)).astype(dtype)
    (tmp_path / "a.tif").write_bytes(packed_tiff(pixels))
    np.testing.assert_array_equal(pixels_of(load(tmp_path).train), [pixels])


@pytest.mark.parametrize(("dtype", "cause"), [("u2", "separate planes"), ("f8", "64-bit floats")])
def test_a_tiff_that_pillow_cannot_read_exactly_is_refused(dtype, cause, tmp_path):
    (tmp_path / "a.tif").write_bytes(packed_tiff(np.ones((5, 7, 3), dtype), planes=2))
    with pytest.raises(ValueError, match=cause):
        pixels_of(load(tmp_path).train)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_one_colour_image_keeps_the_colour(suffix, tmp_path):
    for number in range(130):
        picture = Image.new("RGB", (8, 8), "grey")
        picture.paste("red", (0, 0, 2, 2 * (number == 77)))
        picture.save(tmp_path / f"{number}.{suffix}")
    assert load(tmp_path).train.images.channels == 3


def test_images_that_are_not_kept_are_decoded_again(tmp_path, monkeypatch):
    kept = pixels_of(load(write_folders(tmp_path, IMAGES, LABELS)).train)
    monkeypatch.setattr(image_files, "MAX_DECODED_BYTES", 2 * IMAGES[0].nbytes)
    monkeypatch.setattr(image_files, "_SMALL_FILE", 0)
    np.testing.assert_array_equal(pixels_of(load(tmp_path).train), kept)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("side", [4, 8, 16, 35])
def test_a_photo_is_decoded_as_pillow_decodes_it(side, options, tmp_path, rng):
    Image.fromarray(rng.integers(0, 256, (70, 93, 3), np.uint8)).save(tmp_path / "a.jpg", **options)
    with Image.open(tmp_path / "a.jpg") as image:
        image.draft(None, (2 * side, 2 * side))
        expected = ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR)
    [found] = load(tmp_path).train.read(np.arange(1), Form((side, side), 3))
    np.testing.assert_array_equal(found, expected)


@pytest.fixture
def photos(tmp_path, rng):
    paths = [tmp_path / name / f"{number}.jpg" for name in "ab" for number in range(20)]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(path)
    return paths


DAMAGE = {
    "empty": lambda data: b"",
    "web_page": lambda data: b"<html>Not found</html>",
    "cut_in_half": lambda data: data[: len(data) * 3 // 4],
    "bad_table": lambda data: data.replace(b"\xff\xc4\0\x1f\0\0", b"\xff\xc4\0\x1f\0\xff"),
    "bad_marker": lambda data: data[:-300] + b"\xff\xc9\0\1" + data[-300:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_image_is_skipped_and_listed(damage, photos, tmp_path):
    photos[3].write_bytes(DAMAGE[damage](photos[3].read_bytes()))
    dataset, said = load(tmp_path), []
    assert dataset.train.counts() == {"a": 19, "b": 20}
    assert len(pixels_of(dataset.train)) == 39
    assert str(photos[3]) in dataset.notes[1]
    [(names, _)] = read_inputs([tmp_path], say=said.append)
    assert len(names) == 39 and str(photos[3]) in said[1]
    with pytest.raises(ValueError, match=r"3\.jpg: this image cannot be read"):
        list(read_inputs(photos))


@pytest.mark.parametrize("lost", [slice(20, None), slice(60, None), slice(60, 70), slice(19, 20)])
def test_a_damaged_png_is_skipped(lost, tmp_path):
    path = write_folders(tmp_path, IMAGES, LABELS) / "b/4.png"
    data = bytearray(path.read_bytes())
    del data[lost]
    path.write_bytes(data)
    assert [each.file for each in load(tmp_path).skipped] == [str(path)]


def test_too_many_damaged_images_stop_the_command(photos, tmp_path):
    for path in photos[:2]:
        path.write_bytes(b"")
    assert len(load(tmp_path).skipped) == 2
    photos[2].write_bytes(b"")
    with pytest.raises(ValueError, match=r"(?s)3 of 40 images .* at most 5% .*2\.jpg: it is empty"):
        load(tmp_path)


def test_a_class_is_not_lost_to_damage(photos, tmp_path):
    (tmp_path / "c").mkdir()
    (tmp_path / "c/0.png").write_bytes(b"")
    with pytest.raises(ValueError, match="No train image of the class c can be read"):
        load(tmp_path)


def test_a_jpeg_without_its_end_marker_is_whole(photos, tmp_path):
    whole = pixels_of(load(tmp_path).train)
    for path in photos:
        path.write_bytes(path.read_bytes()[:-2])
    np.testing.assert_array_equal(pixels_of(load(tmp_path).train), whole)


def test_a_picture_has_one_digest_however_it_is_stored(tmp_path):
    expected = split_of(IMAGES).digests
    assert len(set(expected)) == len(IMAGES)
    (tmp_path / "a.csv").write_text(csv_text(csv_rows(IMAGES)))
    colour = IMAGES[..., None].repeat(3, 3)
    arrays = [AS["int64"], SHARES, SHARES.astype("f4"), AS["16 bits"], colour.transpose(0, 3, 1, 2)]
    for split in (*map(split_of, arrays), load(tmp_path / "a.csv").train):
        np.testing.assert_array_equal(split.digests, expected)
    assert set(load(write_folders(tmp_path / "f", colour, LABELS)).train.digests) == set(expected)


def test_a_jpeg_keeps_its_digest_when_its_metadata_changes(photos, tmp_path):
    data = photos[0].read_bytes()
    photos[20].write_bytes(data[:2] + b"\xff\xfe\0\6note" + data[2:] + b"trailer")
    digests = load(tmp_path).train.digests
    assert digests[0] == digests[20] and len(set(digests)) == 39


def test_the_fingerprint_changes_with_any_pixel_or_label():
    def fingerprint(*arrays):
        return Dataset.from_arrays(*arrays).fingerprint()

    arrays = [SHARES, LABELS, IMAGES[:2], LABELS[:2]]
    prints = [fingerprint(*arrays), fingerprint(IMAGES, *arrays[1:])]
    for which, array in enumerate(arrays):
        for at in range(0, array.size, 37):
            changed = array.copy()
            changed.flat[at] += 1e-6 if array is SHARES else 1
            prints.append(fingerprint(*arrays[:which], changed, *arrays[which + 1 :]))
    assert len(set(prints)) == len(prints)
    assert fingerprint(*(array.copy() for array in arrays)) == prints[0]


def test_a_fold_keeps_copies_together_and_leaves_every_class_an_image():
    images, labels = bars(30)
    labels[:2] = 7, 8
    dataset = Dataset.from_arrays(np.concatenate([images] * 2), np.tile(labels, 2))
    for held in range(3):
        parts = dataset.holding_out(Fold(held, 3))
        assert not set(parts.train.digests) & set(parts.test.digests)
        assert all(parts.train.counts().values()) and len(parts.test) >= 16


@pytest.mark.parametrize(
    ("shape", "count"),
    [((12, 12), 1), ((64, 64), 1), ((30, 50), 1), ((20, 30, 3), 1), ((5, 144), 5), ((5, 9, 9), 5)],
)
def test_an_array_may_be_one_image(shape, count):
    preprocessing = trained_on(split_of(IMAGES), channels=3)
    assert len(read_array(np.zeros(shape), preprocessing)) == count


@pytest.mark.parametrize("shape", [(3, 12, 12), (48, 64)])
def test_an_array_that_could_be_one_image_or_many_is_refused(shape):
    with pytest.raises(ValueError, match=f"could be one image or {shape[0]}"):
        read_array(np.zeros(shape), trained_on(split_of(IMAGES), channels=3))


@pytest.mark.parametrize("own", ["0 to 1", "12 bits", "whole floats"])
@pytest.mark.parametrize("as_files", [False, True])
def test_a_hot_pixel_in_the_training_images_leaves_the_scale_alone(own, as_files, tmp_path):
    images = np.tile(AS[own], (2, 1, 1))
    expected = model_input(trained_on(split_of(images)), split_of(IMAGES))
    images[0, 0, 0] = 60000
    for i, image in enumerate(images):
        Image.fromarray(image if own == "12 bits" else image.astype("f4")).save(
            tmp_path / f"{i}.tif"
        )
    preprocessing = trained_on(load(tmp_path).train if as_files else split_of(images))
    np.testing.assert_allclose(model_input(preprocessing, split_of(IMAGES)), expected, atol=1e-6)


def test_one_bright_training_image_is_within_the_scale():
    images = np.tile(AS["12 bits"], (2, 1, 1))
    images[0] = 60000
    assert model_input(trained_on(split_of(images)), split_of(images)).max() == pytest.approx(1)


def test_small_whole_floats_are_taken_as_they_are():
    digits = split_of((SHARES * 16).round())
    assert model_input(trained_on(digits), digits).max() == 16


@pytest.mark.parametrize("images", [(SHARES * 16).round(), SHARES * 99.5])
def test_floats_that_stop_far_below_255_are_not_taken_for_bytes(images):
    with pytest.raises(ValueError, match="No rule converts"):
        model_input(trained_on(split_of(images)), split_of(IMAGES))


def test_bytes_that_overshoot_are_still_bytes():
    preprocessing = trained_on(split_of(SHARES * 262 - 3.5))
    np.testing.assert_allclose(
        model_input(preprocessing, split_of(IMAGES))[..., 0], SHARES, atol=0.02
    )
