import errno
import os

import numpy as np
import pytest
import safetensors.numpy
from frontend_helpers import assert_close, assert_same_state, small_net
from peers import optional

import pycnn
from pycnn import dtypes, nn

torch = optional("torch")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def test_files_pass_to_and_from_torch(path):
    ours, theirs = small_net(nn), small_net(torch.nn)
    from safetensors.torch import load_file, save_file

    pycnn.save(ours.state_dict(), path)
    theirs.load_state_dict(load_file(path))
    assert_same_state(ours, theirs, 0)
    theirs = small_net(torch.nn)
    save_file(theirs.state_dict(), path)
    ours.load_state_dict(pycnn.load(path))
    assert_same_state(ours, theirs, 0)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_type_survives(path, dtype, device):
    values = np.arange(24).reshape(1, 2, 3, 4).astype(dtype)
    pycnn.save({"x": pycnn.tensor(values, device=device)}, str(path))
    loaded = pycnn.load(str(path), device)["x"]
    assert (loaded.dtype, loaded.device) == (dtype, device)
    assert_close(loaded, values, 0)


def test_nested_state_and_metadata(path):
    rest = {"betas": (0.9, 0.99), 3: [None, True, "a", {"tensor": "x"}], "best": float("inf")}
    pycnn.save({"state": {0: {"m": np.ones(2)}}, **rest}, path, {"model": "lenet5"})
    loaded = pycnn.load(path)
    assert loaded.pop("state")[0]["m"].tolist() == [1, 1]
    assert loaded == rest
    assert pycnn.load_metadata(path) == {"model": "lenet5"}


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    pycnn.save({"x": pycnn.ones(1)}, path)
    with pytest.raises(TypeError, match=r"model is a Linear.*state_dict"):
        pycnn.save({"model": nn.Linear(1, 1)}, path)

    def disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match=f"No space left on device: '{path}'"):
        pycnn.save({"x": pycnn.zeros(1)}, path)
    assert pycnn.load(path)["x"].item() == 1
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("damage", ["cut", "empty", "pickle", "absurd_size", "structure"])
def test_a_bad_file_is_named(path, damage):
    pycnn.save({"x": pycnn.ones(100)}, path)
    if damage == "pickle":
        torch.save({}, path)
    elif damage == "structure":
        safetensors.numpy.save_file({}, path, {"pycnn.structure": '{"tensor": "absent"}'})
    else:
        contents = {"cut": path.read_bytes()[:-7], "empty": b"", "absurd_size": b"\x7f" * 64}
        path.write_bytes(contents[damage])
    with pytest.raises(ValueError, match=r"state\.safetensors is damaged"):
        pycnn.load(path)


def test_missing_paths_are_named(path):
    with pytest.raises(FileNotFoundError, match=r"state\.safetensors"):
        pycnn.load(path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        pycnn.save({}, path / "inner")
