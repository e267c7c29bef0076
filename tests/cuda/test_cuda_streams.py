"""Work follows CuPy's current stream. The machine refuses any that could overtake earlier work."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pycnn
from pycnn.backends import Call
from pycnn.backends.cuda import open_device
from pycnn.dtypes import float32
from pycnn.problems import Map

ADD = Map.dense("add", 1037, float32)


@pytest.fixture
def cuda(cupy):
    return cupy.cuda


def switch(cuda, gpu, stream=None):
    """Makes a stream current on this thread, by default a new one."""
    with cuda.Device(gpu.ordinal):
        return (stream or cuda.Stream(non_blocking=True)).use()


def test_each_kind_of_work_goes_to_the_current_stream(gpu, cuda, machine):
    x = gpu.allocate(4 * 1037)
    replay = gpu.sequence([Call(ADD, (x, x, x))])
    for work in (
        lambda: gpu.write(x, np.ones(1037, float32)),
        lambda: gpu.run(ADD, x, x, x),
        replay,
        lambda: gpu.seconds(replay),
        lambda: gpu.fetch(x),
    ):
        stream = switch(cuda, gpu)
        work()
        assert machine.streams[-1] == stream.ptr
    switch(cuda, gpu)
    gpu.synchronize()
    switch(cuda, gpu, cuda.Stream.null)
    assert (gpu.read(x, (1037,), float32) == 8).all()
    assert machine.streams[-1] == 0 and not machine.context


def test_a_users_kernel_may_follow_an_allocation(cuda, machine):
    gpu = open_device("cuda:0")
    stream = switch(cuda, gpu)
    with pytest.raises(AssertionError, match="overtake"):
        machine.issue(stream.ptr)
    memory = gpu.allocate(4)
    machine.issue(stream.ptr)
    switch(cuda, gpu)
    gpu.write(memory, np.ones(1, float32))


def test_threads_on_their_own_streams_keep_one_order(gpu, cuda, machine):
    x = gpu.upload(np.ones(1037, float32))
    gpu.run(ADD, x, x, x)

    def work(_):
        switch(cuda, gpu)
        for _ in range(5):
            gpu.run(ADD, x, x, x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert (gpu.read(x, (1037,), float32) == 2**21).all() and len(set(machine.streams)) == 5


def test_per_thread_streams_share_the_default_one(gpu, cuda, machine):
    switch(cuda, gpu, cuda.Stream.ptds)
    gpu.upload(np.ones(1, float32))
    assert set(machine.streams) == {0}


def test_a_users_capture_is_refused(gpu, cuda):
    switch(cuda, gpu).begin_capture()
    with pytest.raises(RuntimeError, match=r"Use pycnn\.compile"):
        gpu.allocate(4)


def test_shared_memory_is_ready_on_the_stream_that_is_named(gpu, cuda, machine):
    x = pycnn.tensor(np.ones(3, float32), device=gpu)
    assert x.__cuda_array_interface__["stream"] == 1
    stream = switch(cuda, gpu)
    assert x.__cuda_array_interface__["stream"] == stream.ptr
    with cuda.Device(gpu.ordinal):
        machine.issue(stream.ptr)

    switch(cuda, gpu)
    with cuda.Device(gpu.ordinal):
        consumer = cuda.Stream(non_blocking=True)
        x.__dlpack__(stream=consumer.ptr)
        machine.issue(consumer.ptr)


def test_work_does_not_join_a_capture_on_the_stream_that_came_before(gpu, cuda):
    earlier = switch(cuda, gpu)
    gpu.allocate(4)
    earlier.begin_capture()
    switch(cuda, gpu)
    with pytest.raises(RuntimeError, match=r"Use pycnn\.compile"):
        gpu.allocate(4)
