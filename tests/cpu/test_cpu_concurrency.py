"""The extension's threads and memory pool, beside Python's own threads and processes."""

import multiprocessing
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from peers import optional

from pycnn import problems as p
from pycnn.backends.cpu import CpuDevice
from pycnn.backends.cpu.cores import cpu_quotas, default_threads, usable_cores
from pycnn.check import execute, sample, verify
from pycnn.dtypes import float32

CONV = p.Conv(p.ConvShape.checked((8, 16, 20, 20), (32, 16, 3, 3)), float32)


def convolved(seed):
    device = CpuDevice(threads=2)
    assert device.plan(CONV).launches[-1].threads == 2
    return execute(device, CONV, sample(CONV, np.random.default_rng(seed)))["y"].tobytes()


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_threads_share_a_pixel_shuffle_by_its_outermost_dimension(threads):
    shape, size = (96, 16, 4, 2, 2), 96 * 256
    source = p.View(float32, size, (256, 8, 1, 128, 4))
    problem = p.Map("copy", shape, (source,), p.View(float32, size, (256, 16, 4, 2, 1)))
    device = CpuDevice(threads=threads)
    verify(device, problem)
    *_, sizes, strides, _ = device.plan(problem).launches[0].args
    assert (sizes[0], strides[0]) == (threads, size // threads)


def test_python_threads_get_their_own_results():
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(convolved, range(12))) == list(map(convolved, range(12)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_after_threads_have_run_gives_the_same_bits():
    expected = convolved(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(convolved, [0]).get(timeout=120) == expected


@pytest.mark.parametrize("threads", [2, 5, 16, 64])
def test_results_do_not_depend_on_who_runs_the_shares(threads):
    """With more threads than cores, most shares are taken over."""
    problem = p.ConvWgrad(CONV.shape, float32)
    plan = CpuDevice(threads=16).plan(problem)
    assert max(launch.threads for launch in plan.launches) > 8
    given = sample(problem, np.random.default_rng(0))
    expected = execute(CpuDevice(threads=1), problem, given, plan)["dw"].tobytes()
    device = CpuDevice(threads=threads)
    for _ in range(20):
        assert execute(device, problem, given, plan)["dw"].tobytes() == expected


def run_counting_threads(code):
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    start = "import os, pycnn\ndef threads(): return len(os.listdir('/proc/self/task'))\n"
    settings = os.environ | {"OMP_NUM_THREADS": "3", "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", start + code], env=settings, check=True, timeout=120)


def test_workers_sleep_when_idle_and_end_with_their_caller():
    run_counting_threads("""
import threading, time
before, seen = threads(), []
def work():
    pycnn.ones(1 << 20, device="cpu")
    seen.append(threads() - before)
    while True:
        used = time.process_time()
        time.sleep(0.1)
        if time.process_time() - used < 0.002:
            return
caller = threading.Thread(target=work)
caller.start()
caller.join()
assert seen == [3]
while threads() > before:
    time.sleep(0.01)
""")


def test_pytorchs_threads_are_used_once_it_is_loaded():
    assert optional("torch").ones  # skips without it
    run_counting_threads("""
import torch
torch.set_num_threads(3)
torch.ones(1 << 20).exp()
before = threads()
assert pycnn.ones(1 << 20, device="cpu").numpy().all()
assert threads() == before
""")


def test_tracemalloc_counts_tensors_and_workspaces():
    device = CpuDevice()
    plan = device.plan(CONV)
    run = device.prepare(CONV, plan)
    buffers = [device.upload(np.zeros(each.shape, each.dtype)) for each in CONV.operands]
    tracemalloc.start()
    run(*buffers)
    _, workspace = tracemalloc.get_traced_memory()
    device.allocate(1 << 24)
    left, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert left < plan.workspace <= workspace < 1 << 24 <= peak


V1 = {"cpu/cpu.cfs_period_us": "100000", "cpu/cpu.cfs_quota_us": "250000"}
QUOTAS = {  # the process's groups, the files under /sys/fs/cgroup, and the quotas
    "container": ("0::/", {"cpu.max": "150000 100000"}, [1.5]),
    "no_limit": ("0::/", {"cpu.max": "max 100000"}, []),
    "parent": ("0::/a/b:c", {"a/b:c/cpu.max": "max 100000", "a/cpu.max": "20000 10000"}, [2]),
    "version_1": ("5:cpuset:/\n4:cpu,cpuacct:/docker/1f\n0::/", V1, [2.5]),
    "version_1_no_limit": ("4:cpu:/", V1 | {"cpu/cpu.cfs_quota_us": "-1"}, []),
}


@pytest.mark.parametrize("case", QUOTAS)
def test_cpu_quotas(case, tmp_path):
    groups, files, expected = QUOTAS[case]
    assert list(cpu_quotas(tmp_path)) == []
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cpu_quotas(tmp_path)) == expected


@pytest.mark.parametrize("text, count", [("7", 7), (" 4,2", 4), ("", 1), ("0", 1), ("many", 1)])
def test_the_default_threads_keep_to_a_quota_unless_they_are_set(text, count, monkeypatch):
    monkeypatch.setattr("pycnn.backends.cpu.cores.cpu_quotas", lambda root: [3.0, 0.5])
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert (usable_cores(), default_threads()) == (1, count)


@pytest.mark.exhaustive
def test_more_than_two_to_the_31_elements():
    """Takes 9 GB."""
    device, window = CpuDevice(), p.Window.checked("pool", (1024, 1024), (32, 32), (32, 32))
    shape = p.PoolShape(2049, 1, window)
    pool, total = p.MaxPool(shape, float32), p.Reduce(1, 2049 << 20, 1, float32, "sum")
    x, y, mask = (device.allocate(operand.nbytes) for operand in pool.operands)
    device.run(p.Map("copy", (total.length,), (1.0,), p.View(float32, total.length, (1,))), x)
    x.view(np.float32)[-1] = 7
    indices, result = device.allocate(2 * y.nbytes), device.allocate(4)
    device.run(pool, x, y, mask)
    device.run(p.PoolIndices(shape), mask, indices)
    device.run(total, x, result)
    assert y.view(np.float32)[-2:].tolist() == [1, 7]
    assert indices.view(np.int64)[-1] == 1_048_575
    assert result.view(np.float32)[0] == 2049 << 20

    conv = p.Conv(p.ConvShape(2049, 1, 1, window), float32)
    device.run(conv, x, device.upload(np.ones(1024, np.float32)), y)
    assert y.view(np.float32)[-2:].tolist() == [1024, 1030]
