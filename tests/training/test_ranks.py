import sys
from unittest.mock import MagicMock

import pytest
from sample_data import bars

from pycnn import fit
from pycnn.train.ranks import Ranks, nccl_sum


def test_nccl_sums_in_place_on_the_stream_of_the_kernels(monkeypatch):
    cupy = MagicMock()
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupy.cuda", cupy.cuda)
    nccl = cupy.cuda.nccl
    gpu = MagicMock()
    gpu.stream().__enter__().ptr = 77
    nccl_sum(Ranks(), gpu)(MagicMock(address=512, nbytes=40))
    nccl.NcclCommunicator.assert_called_once_with(1, nccl.get_unique_id(), 0)
    reduce = nccl.NcclCommunicator().allReduce
    reduce.assert_called_once_with(512, 512, 10, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 77)
    nccl.available = False
    with pytest.raises(ImportError, match="nvidia-nccl"):
        nccl_sum(Ranks(), MagicMock())


def test_no_rank_is_left_without_examples(monkeypatch):
    monkeypatch.setattr(Ranks, "size", 3)
    with pytest.raises(ValueError, match="batch of 2 cannot be shared by 3 ranks"):
        fit("lenet5", bars(), batch_size=2)
