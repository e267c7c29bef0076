"""The GPU device and both of its launchers, through the real CuPy on a simulated machine."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pycnn
from pycnn import nn, optim, sim
from pycnn.backends import Call
from pycnn.backends.cuda import open_device
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.launch import Launch, Plan
from pycnn.backends.cuda.tensor_map import TensorMap
from pycnn.backends.plan import Pointer
from pycnn.check import verify
from pycnn.dtypes import float32
from pycnn.problems import (
    Conv,
    ConvShape,
    CrossEntropy,
    Draw,
    Map,
    Moments,
    Scatter,
    Softmax,
    Update,
    View,
)

ADD = Map.dense("add", 1037, float32)
SPLIT = Moments((4, 24, 24, 8), float32)


@pytest.mark.parametrize(
    "problem",
    [
        Map("mul", (37,), (View(float32, 40, (1,), 3), 0.1), View(float32, 37, (1,))),
        CrossEntropy(50, 10, float32, smoothing=0.1),
        Update("adam", (1037, 1), float32),
        SPLIT,
        Scatter(2, 5, 12, 7, float32),
        Map.dense("add", 0, float32),
    ],
    ids=["offset_and_float", "structs", "large_struct", "tickets", "several_launches", "empty"],
)
def test_results_match_the_reference(pool, gpu, machine, problem):
    verify(gpu, problem)
    launched = [launch for launch in gpu.plan(problem).launches if all(launch.grid)]
    assert [each.route for each in machine.launches] == [gpu.launcher.name] * len(launched)
    assert all(each.runs == 1 and each.counts.instructions for each in machine.launches)
    assert not machine.context  # the caller's GPU is current again


def test_a_kernel_keeps_the_most_shared_memory_that_it_has_asked_for(gpu):
    long, longer = Softmax(1, 13_000, 1, float32), Softmax(1, 17_000, 1, float32)
    assert gpu.plan(long).launches[0].shared > 48 * 1024
    for problem in (longer, long, longer):
        verify(gpu, problem)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_only_the_native_launcher_overlaps_kernels_and_only_on_hopper(machine, arch):
    machine.arch = ARCHS[arch]
    gpu = open_device("cuda:0")
    assert gpu.arch == ARCHS[arch]
    for name in gpu.launchers:
        gpu.use_launcher(name)
        verify(gpu, Draw())
    overlaps = {each.route: each.overlap for each in machine.launches}
    assert overlaps == {name: name == "native" and arch == "sm_90a" for name in gpu.launchers}


def test_a_gpu_that_reports_no_memory_clock_still_convolves(machine):
    machine.arch = ARCHS["sm_80"]._replace(dram_bytes_per_cycle=0)
    gpu = open_device("cuda:0")
    gpu.tuner.candidates = 1
    verify(gpu, Conv(ConvShape.checked((2, 4, 5, 5), (8, 4, 3, 3), (1, 1), (1, 1)), float32))


def test_another_thread_can_launch(gpu):
    verify(gpu, ADD)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(verify, gpu, ADD).result()


def test_a_sequence_is_one_graph_that_keeps_its_memory(gpu, machine, rng):
    x = rng.standard_normal(SPLIT.shape, np.float32)
    double = Map.dense("add", x.size, float32)
    source, mean = gpu.upload(x), gpu.allocate(32)
    doubled = gpu.allocate(x.nbytes)
    calls = [
        Call(double, (source, source, doubled)),
        Call(SPLIT, (doubled, mean, gpu.allocate(32))),
    ]
    replay = gpu.sequence(calls)
    assert machine.nanoseconds == 0  # recording runs nothing
    del calls, doubled
    gc.collect()
    gpu.empty_cache()  # or freed memory would stay mapped
    for shift in (1, 2):
        gpu.write(source, x + shift)
        replay()
        expected = 2 * (x.mean((0, 1, 2)) + shift)
        np.testing.assert_allclose(gpu.read(mean, (8,), float32), expected, rtol=1e-5)
    assert (machine.graph_launches, len(machine.launches)) == (2, 2)


def losses_of_a_compiled_step(device):
    pycnn.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(32, 3)
    ).to(device)
    optimiser = optim.Adam(model.parameters(), lr=1e-2)

    @pycnn.compile
    def step(x, y):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimiser.step()
        return loss

    images = np.random.default_rng(0).standard_normal((3, 1, 6, 6), np.float32)
    batch = [pycnn.tensor(array, device=device) for array in (images, np.arange(3))]
    return [step(*batch).item() for _ in range(3)]


def test_a_compiled_training_step_agrees_with_the_cpu(pool, gpu, machine):
    gpu.tuner.candidates = 1
    expected = losses_of_a_compiled_step("cpu")
    assert losses_of_a_compiled_step(gpu) == pytest.approx(expected, rel=1e-4)
    assert machine.graph_launches == 3


def test_dropping_a_sequence_frees_its_memory(gpu):
    idle = gpu.memory_use().now
    replay = gpu.sequence([Call(ADD, (gpu.allocate(4 * 1037),) * 3)])
    assert gpu.memory_use().now > idle
    del replay
    assert gpu.memory_use().now == idle < gpu.memory_use().peak


def test_the_machine_catches_a_graph_that_outlives_its_memory(gpu):
    memory = gpu.upload(np.zeros(1037, float32))
    replay = gpu.sequence([Call(ADD, (memory,) * 3)])
    memory.owner = None
    gpu.empty_cache()
    with pytest.raises(sim.Fault):
        replay()


def test_a_failed_capture_is_ended(gpu, machine, monkeypatch):
    calls = [Call(ADD, (gpu.upload(np.zeros(1037, float32)),) * 3)]
    with monkeypatch.context() as patch:
        patch.setattr(machine, "launch", lambda *args: machine.outside_capture("this"))
        with pytest.raises(RuntimeError, match=r"during a capture|in launching a kernel: CUDA_ERR"):
            gpu.sequence(calls)
    gpu.sequence(calls)()


def test_ctrl_c_in_a_spoilt_capture_is_not_hidden(machine, monkeypatch):
    gpu = open_device("cuda:0")
    gpu.use_launcher("cupy")
    calls = [Call(ADD, (gpu.upload(np.zeros(1037, float32)),) * 3)]

    def interrupt(*args):
        machine.captures = dict.fromkeys(machine.captures)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(machine, "launch", interrupt)
        gpu.sequence(calls)
    gpu.sequence(calls)()


def test_seconds_are_measured_by_events(gpu, machine):
    memory = gpu.upload(np.zeros(1037, float32))
    seconds = gpu.seconds(lambda: gpu.run(ADD, memory, memory, memory))
    assert seconds == pytest.approx(machine.nanoseconds * 1e-9) and seconds > 0


@pytest.mark.parametrize("count", [0, 6, 600_000])
def test_write_takes_any_strides(machine, count):
    gpu, array = open_device("cuda:0"), np.arange(count, dtype=float32).reshape(-1, 2).T[::-1]
    np.testing.assert_array_equal(gpu.read(gpu.upload(array), array.shape, float32), array)
    with pytest.raises(ValueError, match="Cannot write"):
        gpu.write(gpu.allocate(4), array)


def test_without_the_pool_an_overrun_is_seen(machine, monkeypatch):
    monkeypatch.setenv("PYCNN_POOL", "off")
    memory = open_device("cuda:0").allocate(12)
    assert sim.Allocation.at(memory.address).nbytes == 12


COPY_MAP = """#include "prelude.cuh"
struct alignas(64) Descriptor { unsigned long long words[16]; };
__global__ void copy_map(int count, const __grid_constant__ Descriptor map, void* y) {
  for (int i = 0; i < count; ++i) static_cast<unsigned long long*>(y)[i] = map.words[i];
}
"""


def test_a_tensor_map_is_encoded_for_each_address(gpu, machine, edit_source):
    edit_source("cuda/copy_map.cu", "", COPY_MAP)
    layout = float32, (64, 1024), (256,), (32, 8), (1, 2), 128
    args = 16, TensorMap(Pointer("x0", 4), *layout), Pointer("y")
    plan = Plan("map", (Launch("copy_map", args, "copy_map.cu", (), (1,), (1,)),))
    run = gpu.prepare(Map.dense("copy", 70_000, float32), plan)
    for x, y in [(gpu.allocate(280_000), gpu.allocate(280_000)) for _ in range(2)]:
        run(x, y)
        assert (
            gpu.fetch(y[:128]).tobytes()
            == sim.TensorMap(x.address + 16, *layout).encode().tobytes()
        )
