import json
import os
import sys
from pathlib import Path

import pytest
from sample_data import bars
from test_commands import mpiexec

from pycnn import fit
from pycnn.backends import get_device
from pycnn.train.ranks import Ranks, nccl_sum


@pytest.fixture
def two_ranks(machine, monkeypatch):
    """Runs simulated_rank.py, given each rank's host and the GPUs that it sees."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)

    def run(name, *places):
        script = Path(__file__).with_name("simulated_rank.py")
        return mpiexec("-n", "2", sys.executable, script, name, *places)

    return run


@pytest.mark.parametrize(
    ("name", "places", "devices", "nccl"),
    [
        ("", ["a:17,18", "a:17,18"], ["cuda:0", "cuda:1"], True),
        ("", ["a:17", "a:18"], ["cuda:0", "cuda:0"], True),
        ("cuda:0", ["a:17", "a:18"], ["cuda:0", "cuda:0"], True),
        ("cuda", ["a:17", "b:17"], ["cuda:0", "cuda:0"], True),
        ("cuda:0", ["a:17,18", "a:17"], ["cuda:0", "cuda:0"], False),
        ("module", ["a:17,18", "a:17,18"], ["cuda:0", "cuda:1"], True),
    ],
    ids=["all_visible", "own_visible", "own_named", "two_hosts", "one_shared", "own_module"],
)
def test_separate_gpus_sum_by_nccl_on_the_stream_of_the_kernels(
    two_ranks, name, places, devices, nccl
):
    status, out, err = two_ranks(name, *places)
    assert status == 0, err
    assert json.loads(out) == [
        {"device": device, "sum": [3, 30], "nccl": [[2, rank]] * nccl}
        for rank, device in enumerate(devices)
    ]


def test_too_few_gpus_are_refused(two_ranks):
    status, _, err = two_ranks("", "a:17", "a:17")
    assert status and "Start one rank for each GPU" in err


@pytest.mark.filterwarnings("ignore:(?s).*nccl")
def test_a_missing_nccl_says_how_to_get_it(machine, monkeypatch):
    monkeypatch.setattr("cupy.cuda.nccl.available", False)
    with pytest.raises(ImportError, match="nvidia-nccl"):
        nccl_sum(Ranks(), get_device("cuda"))


def test_no_rank_is_left_without_examples(monkeypatch):
    monkeypatch.setattr(Ranks, "size", 3)
    with pytest.raises(ValueError, match="batch of 2 cannot be shared by 3 ranks"):
        fit("lenet5", bars(), batch_size=2)
