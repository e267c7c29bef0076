"""One rank of test_ranks.py: `simulated_rank.py DEVICE HOST:BUS,BUS...`, with a place a rank."""

import json
import os
import sys
from unittest.mock import patch

from mpi4py import MPI
from sample_data import bars
from simulated_cuda import simulate
from simulated_cuda.nccl import Nccl

import pycnn
from pycnn import nn
from pycnn.train.ranks import current_ranks

os.environ["PYCNN_TUNE"] = "1"
name, *places = sys.argv[1:]
ranks = current_ranks()
host, buses = places[ranks.rank].split(":")
with simulate() as machine, patch("socket.gethostname", lambda: host), ranks.failing_together():
    import cupy

    machine.pci_addresses = [f"0000:{bus}:00.0" for bus in buses.split(",")]
    nccl = Nccl(machine, MPI.COMM_WORLD)
    if name == "module":  # which lies on the default device
        model = nn.Sequential(nn.Flatten(), nn.Linear(144, 3))
        gpu = pycnn.fit(model, (*bars(4), *bars(3, seed=1)), steps=1, progress=False).device
        assert nccl.sums
        nccl.sums.clear()
    else:
        gpu = ranks.device(name or None)
    values = pycnn.tensor([1.0, 10.0], device=gpu)
    with cupy.cuda.Device(gpu.ordinal):
        stream = cupy.cuda.Stream(non_blocking=True).use()
    values = values * (ranks.rank + 1)
    ranks.all_reduce(values)
    assert machine.streams[-1] == stream.ptr
    found = ranks.gather({"device": gpu.name, "sum": values.tolist(), "nccl": nccl.sums})
    if ranks.rank == 0:
        print(json.dumps(found))
