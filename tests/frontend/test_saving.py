import errno
import os

import format_1_states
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


def test_order_versions_and_parameters_survive(path):
    model = nn.Sequential({"z": nn.BatchNorm1d(2), "a": nn.Linear(2, 2)})
    pycnn.save(model.state_dict(), path)
    assert list(loaded := pycnn.load(path)) == list(model.state_dict())
    assert loaded._metadata == model.state_dict()._metadata
    pycnn.save([model.a.bias, pycnn.ones(1, requires_grad=True), pycnn.ones(1)], path)
    assert [(type(x), x.requires_grad) for x in pycnn.load(path)] == [
        (nn.Parameter, True),
        (pycnn.Tensor, True),
        (pycnn.Tensor, False),
    ]


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("case", format_1_states.CASES)
def test_a_checkpoint_of_the_first_format_resumes(case, saved_again, path):
    checkpoint, expected = pycnn.load(format_1_states.PATH)[case]
    if saved_again:
        pycnn.save(checkpoint, path)
        checkpoint = pycnn.load(path)
    net = format_1_states.Net()
    assert list(net.state_dict()) != list(expected)  # the order has changed since
    parts = (net, *format_1_states.CASES[case](net))
    for part, state in zip(parts, checkpoint, strict=True):
        part.load_state_dict(state)
    format_1_states.three_steps(*parts)
    for name, value in net.state_dict().items():
        assert_close(value, expected[name], 1e-4)


def test_a_seed_gives_the_weights_that_it_always_has():
    pycnn.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(1, 2, 2), nn.ConvTranspose2d(2, 1, 2), nn.Linear(2, 2))
    for name, value in pycnn.load(format_1_states.PATH)["seed 0"].items():
        assert pycnn.equal(layers.get_parameter(name), value)
