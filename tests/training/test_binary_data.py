import gzip
import hashlib
import io
import re
import struct
import sys
import tarfile
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_data import bars, cifar_bytes, idx_bytes, names_of, pixels_of, write_idx

from pycnn.data import Dataset, Fold, download, load
from pycnn.data.shapes import shapes

IMAGES, LABELS = bars(12)
COLOUR = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
GOOD_IDX = idx_bytes(IMAGES)


@pytest.mark.parametrize("packed", [False, True])
def test_idx_folder(packed, tmp_path):
    write_idx(tmp_path / "raw", "train", IMAGES, LABELS, packed)
    write_idx(tmp_path / "raw", "t10k", IMAGES[:5], LABELS[:5], packed)
    dataset = load(tmp_path)
    np.testing.assert_array_equal(pixels_of(dataset.train)[..., 0], IMAGES)
    np.testing.assert_array_equal(dataset.test.labels, LABELS[:5])


def test_idx_values_are_big_endian(tmp_path):
    (tmp_path / "a.idx").write_bytes(idx_bytes((IMAGES / 250).astype(">f4"), code=0x0D))
    split = load(tmp_path / "a.idx").train
    np.testing.assert_allclose(pixels_of(split)[..., 0], IMAGES / 250, rtol=1e-6)
    assert split.images.scale(split.rows).white == 1


ABSURD = struct.pack(">HBB3I", 0, 8, 3, *[2**32 - 1] * 3) + b"1234"
DAMAGED_IDX = {
    "empty": ("", b"", "cut off"),
    "cut_off": ("", GOOD_IDX[:-1], "cut off after 1,727"),
    "too_long": (".gz", gzip.compress(GOOD_IDX + b"0"), "more follow"),
    "not_idx": ("", b"<html>Not found</html>", "does not start as an IDX"),
    "cut_off_gzip": (".gz", gzip.compress(GOOD_IDX)[:-40], "damaged or cut off"),
    "absurd_size": ("", ABSURD, "promises 79,228"),
    "absurd_size_in_gzip": (".gz", gzip.compress(ABSURD), "promises 79,228"),
    "no_images": ("", idx_bytes(IMAGES[:0]), "holds nothing"),
}


@pytest.mark.parametrize("fault", DAMAGED_IDX)
def test_a_damaged_idx_file_is_named(fault, tmp_path):
    suffix, data, message = DAMAGED_IDX[fault]
    (tmp_path / f"train-images-idx3-ubyte{suffix}").write_bytes(data)
    with pytest.raises(ValueError, match=f"train-images-idx3-ubyte.*{message}"):
        load(tmp_path)


def test_idx_labels_must_match_the_images(tmp_path):
    with pytest.raises(ValueError, match=r"train-labels.*12 images need 12 labels"):
        load(write_idx(tmp_path, "train", IMAGES, LABELS[:-1]))


NPZ_FORMS = {
    "keras": {"x_train": COLOUR, "y_train": LABELS[:, None]},
    "channels_first": {"X": COLOUR.transpose(0, 3, 1, 2), "Y": LABELS.astype(float)},
    "fortran_order": {"images": np.asfortranarray(COLOUR), "labels": LABELS.astype("S")},
    "wide_types": {"train_images": COLOUR.astype(">f8"), "train_labels": np.eye(3)[LABELS]},
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("form", NPZ_FORMS)
def test_npz_forms(form, save, tmp_path):
    save(tmp_path / "a.npz", **NPZ_FORMS[form])
    dataset = load(tmp_path / "a.npz")
    assert pixels_of(dataset.train).dtype == np.uint8
    np.testing.assert_array_equal(pixels_of(dataset.train), COLOUR)
    assert (names_of(dataset.train), dataset.test) == ([str(label) for label in LABELS], None)


BAD_NPZ = {
    "unknown_names": ({"a": COLOUR}, "holds a. Name the arrays"),
    "pickle": ({"x": np.array([None])}, "pickled"),
    "nan_pixel": ({"x": np.where(LABELS[:, None, None] == 2, np.nan, IMAGES)}, "image 3 has a NaN"),
    "fractional_label": ({"x": COLOUR, "y": LABELS / 2}, "label 0.5"),
    "multi_label": ({"x": COLOUR, "y": np.tri(12, 14)}, "image 2 .* multi-label"),
    "video": ({"x": COLOUR[None]}, r"must be \(N, H, W\)"),
}


@pytest.mark.parametrize("fault", BAD_NPZ)
def test_a_bad_npz_file_is_named(fault, tmp_path):
    arrays, message = BAD_NPZ[fault]
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=rf"a\.npz.*{message}"):
        load(tmp_path / "a.npz")


def test_an_npz_header_cannot_claim_memory(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "u1", "fortran_order": False, "shape": (10**15, 28, 28)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match="promises 784,000"):
        load(tmp_path / "a.npz")


def test_a_changed_byte_in_a_mapped_npz_file_is_noticed(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=COLOUR)
    path.write_bytes(path.read_bytes().replace(COLOUR[9, 0].tobytes(), bytes(96)))
    with pytest.raises(ValueError, match="wrong checksum"):
        load(path)


def cifar_folder(root):
    root.mkdir()
    (root / "data_batch_1.bin").write_bytes(cifar_bytes(COLOUR[:5], LABELS[:5]))
    (root / "data_batch_2.bin").write_bytes(cifar_bytes(COLOUR[5:9], LABELS[5:9]))
    (root / "test_batch.bin").write_bytes(cifar_bytes(COLOUR[9:], LABELS[9:]))
    (root / "batches.meta.txt").write_text("plane\ncar\nbird\n\n")
    return root


def cifar_archive(root):
    with tarfile.open(root.with_name("cifar.tar.gz"), "w:gz") as archive:
        archive.add(cifar_folder(root), "batches")
    return root.with_name("cifar.tar.gz")


@pytest.mark.parametrize("write", [cifar_folder, cifar_archive])
def test_cifar(write, tmp_path):
    dataset = load(write(tmp_path / "cifar"))
    np.testing.assert_array_equal(pixels_of(dataset.train), COLOUR[:9])
    np.testing.assert_array_equal(pixels_of(dataset.test), COLOUR[9:])
    assert names_of(dataset.test) == ["plane", "car", "bird"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (bytes(3073 + 5), "record 2 has 5 of"),
        (bytes(3073) + b"\x0b" * 3073, "record 2 .* label 11"),
    ],
    ids=["cut_off", "label"],
)
def test_a_damaged_cifar_batch_is_named(data, message, tmp_path):
    (cifar_folder(tmp_path / "cifar") / "data_batch_2.bin").write_bytes(data)
    with pytest.raises(ValueError, match=rf"data_batch_2\.bin.*{message}"):
        load(tmp_path / "cifar")


def npz_bytes():
    np.savez_compressed(file := io.BytesIO(), x=IMAGES[:2, :4, :4], y=LABELS[:2])
    return file.getvalue()


FUZZED = {
    "a.idx": idx_bytes(IMAGES[:2, :4, :4]),
    "a.idx.gz": gzip.compress(idx_bytes(IMAGES[:2, :4, :4]), mtime=0),
    "a.npz": npz_bytes(),
    "a.csv": b"label,a,b,c,d\n1,0,9,8,0\n2,0,7,6,0\n",
    "test_batch.bin": cifar_bytes(COLOUR[:1], LABELS[:1]),
}


@pytest.mark.parametrize("name", FUZZED)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(at=st.integers(0, 500), lost=st.integers(0, 4), junk=st.binary(max_size=4))
def test_a_corrupted_file_loads_or_is_named(name, tmp_path_factory, at, lost, junk):
    data, path = FUZZED[name], tmp_path_factory.getbasetemp() / name
    at %= len(data)
    path.write_bytes(data[:at] + junk + data[at + lost :])
    try:
        assert np.isfinite(pixels_of(load(path).train)).all()
    except ValueError as error:
        assert name in str(error)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """MNIST in miniature on a loopback server; gives its folder."""
    folder = write_idx(tmp_path / "server", "train", IMAGES, LABELS, packed=True)
    files = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        source = download.Source(f"http://127.0.0.1:{server.server_port}", files, ("x", "y", "z"))
        monkeypatch.setitem(download.SOURCES, "mnist", source)
        monkeypatch.setenv("PYCNN_DATA_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_a_download_is_kept_and_mended(served, tmp_path):
    said = []
    assert names_of(load("mnist", say=said.append).train)[:3] == ["x", "y", "z"]
    load("mnist", say=said.append)
    assert len(said) == 2
    (tmp_path / "cache/mnist/train-images-idx3-ubyte.gz").write_bytes(b"damaged")
    np.testing.assert_array_equal(pixels_of(load("mnist").train)[..., 0], IMAGES)


def test_a_download_with_the_wrong_checksum_is_discarded(served, tmp_path):
    write_idx(served, "train", IMAGES[::-1], LABELS[::-1], packed=True)
    with pytest.raises(ValueError, match="checksum"):
        load("mnist")
    assert not list((tmp_path / "cache/mnist").iterdir())


def test_a_failed_download_says_where_the_file_goes(served):
    (served / "train-images-idx3-ubyte.gz").unlink()
    with pytest.raises(OSError, match=r"Could not download .*404.* Put the file in"):
        load("mnist")


def test_shapes_are_what_their_labels_say():
    dataset = shapes(train=30, test=3000)
    images = pixels_of(dataset.test)[..., 0] > 0
    boxes = images.any(axis=1).sum(axis=1) * images.any(axis=2).sum(axis=1)
    filled, names = images.sum(axis=(1, 2)) / boxes, np.array(names_of(dataset.test))
    for name, share in {"triangle": 0.5, "circle": np.pi / 4, "rectangle": 1}.items():
        np.testing.assert_allclose(filled[names == name], share, atol=0.1)
    assert boxes.min() < 13**2 < 69**2 < boxes.max()
    assert not np.array_equal(pixels_of(dataset.train), pixels_of(dataset.test)[:30])


def test_folds_share_out_every_class_evenly():
    dataset = Dataset.from_arrays(*bars(60))
    parts = [dataset.holding_out(Fold(held, 5)) for held in range(5)]
    assert sorted(np.concatenate([part.test.rows for part in parts])) == list(range(60))
    for part in parts:
        assert np.bincount(part.test.labels).tolist() == [4, 4, 4]
        assert sorted([*part.train.rows, *part.test.rows]) == list(range(60))


def test_numeric_classes_are_in_numeric_order():
    assert Dataset.from_arrays(IMAGES[:3], ["10", "9", "9"]).classes == ("9", "10")


def resident_kib(path):
    maps = Path("/proc/self/smaps").read_text()
    return sum(map(int, re.findall(rf"{re.escape(str(path))}\n(?s:.*?)Rss: +(\d+)", maps)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_pass_over_a_mapped_file_keeps_little_of_it_resident(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.ones((1000, 256, 256), np.uint8), y=[0, 1] * 500)
    dataset, half = load(path), path.stat().st_size // 2048
    assert 0 < resident_kib(path) < half
    dataset.fingerprint()
    assert 0 < resident_kib(path) < half


def test_a_user_s_own_map_keeps_its_changes(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((4, 8, 8), np.uint8))
    changed = np.load(tmp_path / "a.npy", mmap_mode="c")
    changed += 7
    assert (pixels_of(Dataset.from_arrays(changed, [0, 1] * 2).train) == 7).all()
