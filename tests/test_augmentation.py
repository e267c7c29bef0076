"""Rotation and colour in a gathered batch are Pillow's, and leave the crops as they were."""

import colorsys

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from pycnn.backends import get_device
from pycnn.check.verify import execute
from pycnn.data import Split
from pycnn.data.images import ArrayImages
from pycnn.data.loader import BatchLoader
from pycnn.data.preprocessing import Preprocessing
from pycnn.dtypes import float32, uint8
from pycnn.problems import Augment, GatherBatch
from pycnn.reference.sampling import draw_distortions

KEY = np.array(20240229)


def gathered(image, augment, size=None, batch=6, **options):
    """Crops of one (H, W, C) image, and what was drawn for each."""
    *stored, channels = image.shape
    shapes = channels, tuple(stored), size or tuple(stored)
    problem = GatherBatch(1, batch, *shapes, image.dtype, float32, augment, **options)
    values = {"images": image, "labels": 0, "indices": [0] * batch, "key": KEY}
    values |= {"scale": [1] * channels, "offset": [0] * channels}
    values["fault"] = np.zeros(problem.operand("fault").shape)
    return execute(get_device("cpu"), problem, values)["x"], draw_distortions(problem, KEY)


@pytest.fixture
def photo(rng):
    return np.array(Image.fromarray(rng.integers(0, 256, (6, 8, 3), uint8)).resize((40, 30)))


@pytest.mark.parametrize("flip", [0.0, 1.0])
@pytest.mark.parametrize("size", [(30, 40), (14, 20)])
def test_a_rotation_is_pillows_about_the_centre(rng, flip, size):
    image = rng.uniform(1, 255, (30, 40, 1)).astype(float32)
    crops, drawn = gathered(image, Augment(flip, rotate=180), size)
    top, left = (30 - size[0]) // 2, (40 - size[1]) // 2

    def rotated(plane, angle):
        whole = Image.fromarray(plane).rotate(np.degrees(angle), Image.Resampling.BILINEAR)
        return np.array(whole)[top : top + size[0], left : left + size[1]]

    inner, plane = np.pad(np.ones((28, 38), float32), 1), image[:, :: -1 if flip else 1, 0]
    for crop, angle in zip(crops[..., 0], drawn[:, 0], strict=True):
        expected, inside = rotated(plane, angle), rotated(inner, angle) > 0
        assert inside.mean() > 0.6
        np.testing.assert_allclose(crop[inside], expected[inside], atol=0.01)
        # Pillow's edge is jagged, where this one fades.
        assert (crop[expected == 0] <= 127.5).all()
        assert (crop == 0).sum() >= (expected == 0).sum() - 70


def test_a_slight_rotation_of_an_enlarged_image_has_no_dark_border(photo):
    plain, turned = (
        gathered(photo, Augment(0.5, zoom=(4, 4), rotate=degrees), (120, 160))[0]
        for degrees in (0, 1e-6)
    )
    np.testing.assert_allclose(turned, plain, atol=0.01)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_brightness_contrast_and_saturation_are_pillows(photo, mode):
    picture = Image.fromarray(photo).convert(mode)
    augment = Augment(brightness=0.6, contrast=0.6, saturation=0.6)
    crops, drawn = gathered(np.atleast_3d(picture), augment)
    enhancers = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
    for crop, factors in zip(crops, drawn[:, 1:4], strict=True):
        expected = picture
        for enhancer, factor in zip(enhancers, factors, strict=True):
            expected = enhancer(expected).enhance(factor)
        # Pillow rounds down to a byte after each of the three.
        np.testing.assert_allclose(crop, np.atleast_3d(expected), atol=4.5)


def test_hue_turns_as_in_hsv(photo):
    photo = photo[::4, ::4].copy()
    photo[0, :3] = [(0, 0, 0), (90, 90, 90), (255, 255, 0)]
    crops, drawn = gathered(photo, Augment(hue=0.5), batch=20)
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in photo.reshape(-1, 3).tolist()]
    for crop, turn in zip(crops, drawn[:, 4], strict=True):
        expected = [colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in hsv]
        np.testing.assert_allclose(crop.reshape(-1, 3), expected, atol=1e-3)


def test_colours_change_alike_on_any_scale(photo):
    augment = Augment(brightness=0.9, contrast=0.9, saturation=0.9, hue=0.2)
    signed, _ = gathered(photo * np.float32(8) - 1024, augment, levels=(-1024, 1016))
    np.testing.assert_allclose((signed + 1024) / 8, gathered(photo, augment)[0], atol=1e-3)


def test_the_draws_fill_their_ranges_independently():
    augment = Augment(rotate=30, brightness=0.2, contrast=1.5, saturation=0.4, hue=0.1)
    _, drawn = gathered(np.zeros((1, 1, 3), uint8), augment, batch=4000)
    np.testing.assert_allclose(drawn.min(0), [-np.pi / 6, 0.8, 0, 0.6, -0.1], atol=0.005)
    np.testing.assert_allclose(drawn.max(0), [np.pi / 6, 1.2, 2.5, 1.4, 0.1], atol=0.005)
    np.testing.assert_allclose(np.corrcoef(drawn.T), np.eye(5), atol=0.06)


def test_a_key_gives_the_crops_that_stored_runs_were_trained_on():
    places = np.arange(90, dtype=uint8).reshape(9, 10, 1)
    augment = Augment(0.5, shift=1, anchor=None)
    for each in (augment, augment._replace(rotate=1e-6, brightness=1e-6)):
        corners = gathered(places, each, (4, 4), batch=8)[0][:, 1, 1, 0]
        assert corners.round().tolist() == [41, 69, 22, 43, 23, 71, 61, 56]


@pytest.mark.parametrize(
    "field", [{"rotate": -1}, {"rotate": 181}, {"hue": 0.6}, {"contrast": np.nan}, {"flip": 2}]
)
def test_a_limit_out_of_range_is_named(photo, field):
    with pytest.raises(ValueError, match=f"{next(iter(field))} must be"):
        gathered(photo, Augment(**field))


@pytest.mark.parametrize(("low", "high"), [(-1000, 3000), (-3, 3), (0, 4095), (290, 310)])
def test_a_change_of_colour_keeps_the_whole_range_of_the_data(rng, low, high):
    split = Split.of(ArrayImages(rng.uniform(low, high, (4, 5, 5, 3)), "pixels"))
    loader = BatchLoader(split, Preprocessing.plain(split, (5, 5), 3), get_device("cpu"), 4)
    [indices] = loader.load([np.arange(4)])
    plain, changed = (loader.gather(indices, Augment(brightness=b))[0].numpy() for b in (0, 1e-6))
    np.testing.assert_allclose(changed, plain, atol=1e-4)
