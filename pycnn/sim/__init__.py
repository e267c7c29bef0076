"""A simulator that runs PTX on the CPU and checks memory accesses, races and synchronisation."""

from pycnn.sim.allocation import Allocation
from pycnn.sim.counts import Counts
from pycnn.sim.fault import Fault
from pycnn.sim.launcher import launch
from pycnn.sim.tensor_map import TensorMap

__all__ = ["Allocation", "Counts", "Fault", "TensorMap", "launch"]
