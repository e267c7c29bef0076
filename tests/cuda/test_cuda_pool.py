"""What a GPU takes from the driver, and when it gives that back."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pycnn
from pycnn.backends import get_device
from pycnn.backends.cuda.arch import MIB


@pytest.fixture
def gpu(machine):
    return get_device("cuda:1")


def test_a_freed_block_serves_every_stream(gpu, cupy, machine):
    gpu.allocate(MIB)
    taken = machine.allocated
    with cupy.cuda.Device(gpu.ordinal):
        for stream in [cupy.cuda.Stream() for _ in range(3)]:
            stream.use()
            gpu.allocate(MIB)
            assert cupy.cuda.get_current_stream() is stream
    assert machine.allocated == taken


@pytest.mark.parametrize(("small", "large"), [(4, MIB), (MIB, 16 * MIB), (2 * MIB, 64 * MIB)])
def test_a_small_tensor_does_not_pin_a_large_block(gpu, machine, small, large):
    idle = machine.allocated
    gpu.allocate(large)
    held = gpu.allocate(small)
    assert machine.allocated > large
    pycnn.cuda.empty_cache()
    assert machine.allocated - idle == max(held.nbytes, 512)
    assert gpu.memory_use().peak > large


def test_emptying_the_cache_opens_no_gpu(machine):
    pycnn.cuda.empty_cache()
    assert not machine.streams


def test_blocks_of_other_sizes_make_way(gpu, machine):
    machine.memory_limit = machine.allocated + 2 * MIB
    gpu.allocate(MIB)
    assert gpu.allocate(2 * MIB).address


def test_running_out_is_a_memory_error(pool, gpu, machine):
    with pytest.raises(MemoryError, match="Out of memory"):
        gpu.allocate(machine.memory_limit + 1)


def test_temporary_memory_goes_back_once_its_work_is_done(gpu, machine):
    gpu.allocate(MIB)
    before = machine.allocated
    with gpu.temporary_memory():
        gpu.upload(np.zeros(MIB, np.uint8))
        assert machine.allocated == before + MIB
        assert machine.awaited[gpu.ordinal] < machine.issued[gpu.ordinal]
    assert machine.awaited[gpu.ordinal] == machine.issued[gpu.ordinal]
    gpu.allocate(MIB)
    assert machine.allocated == before


def test_temporary_memory_is_for_one_thread(gpu, machine):
    before = machine.allocated
    with gpu.temporary_memory(), ThreadPoolExecutor(1) as other:
        other.submit(lambda: gpu.allocate(MIB).nbytes).result()
    assert machine.allocated == before + MIB


def test_temporary_memory_that_is_still_held_stays_valid(gpu, machine):
    before = machine.allocated
    with gpu.temporary_memory():
        held = gpu.upload(np.ones(3, np.uint8))
    assert gpu.fetch(held).all()
    del held
    pycnn.cuda.empty_cache()
    assert machine.allocated == before


def test_leaving_temporary_memory_does_not_hide_a_fault(gpu, machine):
    with pytest.raises(RuntimeError, match="the first report"), gpu.temporary_memory():
        machine.busy = True  # every later call fails, as after a kernel's fault
        raise RuntimeError("the first report")
