import io
import shutil
import tarfile
import tempfile
import zipfile

import numpy as np
import pytest
from sample_data import bars, csv_rows, csv_text, names_of, pixels_of, write_folders, write_idx

from pycnn.data import archives, load
from pycnn.data.sources import read_inputs

IMAGES, LABELS = bars(6)


@pytest.fixture
def photos(tmp_path):
    return write_folders(tmp_path / "photos", IMAGES, LABELS)


def pack(folder, kind="zip"):
    return shutil.make_archive(str(folder), kind, folder)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_reads_as_its_folder_and_leaves_nothing(kind, photos, tmp_path, monkeypatch):
    write_folders(photos / "__MACOSX", IMAGES, LABELS)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    dataset = load(path := pack(photos, kind))
    assert dataset.fingerprint() == load(photos).fingerprint()
    [(names, _)] = read_inputs([path])
    assert names[0] == f"{path}/a/0.png"
    assert not list(scratch.iterdir())


def test_every_format_can_be_in_an_archive(tmp_path):
    write_idx(tmp_path / "idx", "train", IMAGES, LABELS, packed=True)
    for name in ("csv", "npz"):
        (tmp_path / name).mkdir()
    (tmp_path / "csv/a.csv").write_text(csv_text(csv_rows(IMAGES, LABELS)))
    np.savez(tmp_path / "npz/a.npz", x=IMAGES, y=LABELS)
    for folder in list(tmp_path.iterdir()):
        split = load(pack(folder)).train
        np.testing.assert_array_equal(pixels_of(split)[..., 0], IMAGES)
        np.testing.assert_array_equal(split.labels, LABELS)


def test_archives_in_an_archive_are_its_parts(tmp_path):
    for part, count in (("train", 6), ("test", 2)):
        pack(folder := write_folders(tmp_path / "all" / part, IMAGES[:count], LABELS[:count]))
        shutil.rmtree(folder)
    for path in (tmp_path / "all", pack(tmp_path / "all")):
        assert (len(load(path).train), names_of(load(path).test)) == (6, ["a", "b"])


def test_a_name_never_becomes_a_path(photos, tmp_path):
    path, picture = pack(photos), (photos / "a/0.png").read_bytes()
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(f"{tmp_path}/outside.txt", picture)
    assert len(load(path).train) == 6
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("a/../../outside.png", picture)
    with pytest.raises(ValueError, match=r"outside\.png', which is no path inside it"):
        load(path)
    assert not list(tmp_path.glob("outside*"))


def test_a_hard_link_is_a_copy_and_a_symbolic_link_is_not_followed(photos):
    (photos / "a/hard.png").hardlink_to(photos / "a/0.png")
    (photos / "b/soft.png").symlink_to(photos / "b/1.png")
    dataset = load(pack(photos, "tar"))
    assert dataset.train.counts() == {"a": 3, "b": 2, "c": 2}
    assert dataset.skipped[0].file.endswith("b/soft.png")


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_the_size_limit(kind, photos, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED", 2**20)
    (photos / "a/zeros.bmp").write_bytes(bytes(2**21))
    with pytest.raises(ValueError, match="more than its size limit of 1,048,576 bytes"):
        load(pack(photos, kind))


def test_inner_archives_share_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED", 2**20)
    with zipfile.ZipFile(inner := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros.bmp", bytes(2**19))
    with zipfile.ZipFile(tmp_path / "outer.zip", "w") as archive:
        for number in range(3):
            archive.writestr(f"{number}.zip", inner.getvalue())
    with pytest.raises(ValueError, match=r"outer\.zip unpacks to more"):
        load(tmp_path / "outer.zip")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_that_is_cut_off_is_refused(kind, photos):
    with open(path := pack(photos, kind), "r+b") as file:
        if kind == "tar":  # between two members, where nothing looks amiss
            with tarfile.open(path) as archive:
                file.truncate(archive.getmembers()[-1].offset)
        else:
            file.truncate(len(file.read()) - 30)
    with pytest.raises(ValueError, match="damaged or cut off"):
        load(path)
