"""No output replaces a run's files or its data, and links and permissions survive."""

import os
import resource
from pathlib import Path

import numpy as np
import pytest
from sample_data import bars, csv_rows, csv_text, write_folders, write_idx
from typer.testing import CliRunner

from pycnn import fit, predict
from pycnn.cli import app
from pycnn.files import replacing

IMAGES, LABELS = bars(30)


def write(path, text="new"):
    with replacing(path) as partial:
        partial.write_text(text)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_is_written_through(link, tmp_path):
    real, other = tmp_path / "real", tmp_path / "other"
    real.write_text("old and longer")
    link(real, other)
    write(other)
    assert real.read_text() == "new" and other.samefile(real)
    with pytest.raises(KeyError), replacing(other) as partial:
        partial.write_text("half")
        raise KeyError
    assert real.read_text() == "new" and sorted(os.listdir(tmp_path)) == ["other", "real"]


def test_a_link_to_nothing_gets_its_file(tmp_path):
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link")
    assert (tmp_path / "real").read_text() == "new"


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_permissions_stay(mode, tmp_path):
    (path := tmp_path / "file").touch()
    path.chmod(mode)
    with replacing(path) as partial:
        assert partial.stat().st_mode & 0o777 == mode
        partial.write_text("new")
    assert path.stat().st_mode & 0o777 == mode


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write(pipe)
    assert os.read(reader, 9) == b"new" and pipe.is_fifo()
    os.close(reader)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("data", "out"),
    [
        ("rows.csv", "run/model.safetensors"),
        ("rows.csv", "run/run.json"),
        ("rows.csv", "run/checkpoint.safetensors"),
        ("rows.csv", "other/run.json"),
        ("rows.csv", "symbolic"),
        ("rows.csv", "hard"),
        ("rows.csv", "rows.csv"),
        ("rows.csv", "new/a/0.png"),
        ("photos", "photos/b/1.png"),
        ("idx", "idx/train-labels-idx1-ubyte"),
    ],
)
def test_predictions_never_replace_a_run_its_data_or_an_input(data, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text(csv_text(csv_rows(IMAGES, LABELS)))
    write_idx(Path("idx"), "train", IMAGES, LABELS)
    for name in ("photos", "new"):
        write_folders(Path(name), IMAGES, LABELS)
    for name in ("run", "other"):
        fit("lenet5", data, steps=1, out=name)
    os.symlink("run/model.safetensors", "symbolic")
    os.link("run/run.json", "hard")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="Choose another"):
        predict("run", "new", out=out)
    assert contents(tmp_path) == before


def test_predictions_replace_earlier_ones(tmp_path):
    run = fit("lenet5", (IMAGES, LABELS), steps=1, out=tmp_path / "run")
    new = write_folders(tmp_path / "new", IMAGES, LABELS)
    for out in (new / "labels.csv", run.path / "labels.csv") * 2:
        predict(run, new, out=out)
        assert len(np.loadtxt(out, str, delimiter=",")) == 31


def test_predictions_never_replace_the_table_in_an_input_folder(tmp_path):
    (table := tmp_path / "test.csv").write_text(csv_text(csv_rows(IMAGES, LABELS)))
    with pytest.raises(ValueError, match="is an input"):
        predict(fit("lenet5", (IMAGES, LABELS), steps=1), tmp_path, out=table)


def test_a_run_never_hides_a_class(tmp_path):
    photos = write_folders(tmp_path, IMAGES, LABELS)
    with pytest.raises(ValueError, match="holds part of the data"):
        fit("lenet5", photos, steps=1, out=photos / "a")
    assert fit("lenet5", photos, steps=1, out=photos / "run").classes == ("a", "b", "c")


def test_a_hard_link_with_no_room_to_grow_stays_whole(tmp_path):
    (path := tmp_path / "real").write_text("old")
    os.link(path, tmp_path / "other")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(OSError), replacing(path) as partial:
            partial.write_text("new" * 9)
            resource.setrlimit(resource.RLIMIT_FSIZE, (8, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == "old"
    write(path, "new and longer")
    assert (tmp_path / "other").read_text() == "new and longer"


@pytest.mark.parametrize("command", ["bench conv --save", "bench conv --csv", "check --save"])
def test_no_measurement_replaces_a_runs_file(command, tmp_path):
    fit("lenet5", (IMAGES, LABELS), steps=1, out=tmp_path)
    args = [*command.split(), str(tmp_path / "run.json")]
    with pytest.raises(ValueError, match="one of a run's own files"):
        CliRunner().invoke(app, args, catch_exceptions=False)
