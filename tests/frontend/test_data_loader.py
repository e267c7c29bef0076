"""DataLoader, its samplers and its worker processes."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from collections import OrderedDict, deque, namedtuple

import numpy as np
import pytest
from frontend_helpers import as_in_torch, assert_alike
from peers import optional

import pycnn
from pycnn.utils import data

torch = optional("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
Pair = namedtuple("Pair", "x y")


class Computed:
    def __init__(self, function, size=6):
        self.function, self.size = function, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


@pytest.fixture(autouse=True)
def no_worker_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


@as_in_torch
def test_each_worker_has_its_own_copy_and_its_turn(m):
    loading = m.utils.data

    def read(index):
        seen.append(index)
        info = loading.get_worker_info()
        return index, list(seen[:1] + seen[-1:]), len(seen), info.id, info.dataset.size

    def start(worker):
        loading.get_worker_info().dataset.size = 100 + worker

    for persistent in (False, True):
        seen, options = [], {"worker_init_fn": start, "persistent_workers": persistent}
        loader = loading.DataLoader(Computed(read, 9), 2, num_workers=2, **options)
        yield list(loader), list(loader), len(iter(loader)), seen, loading.get_worker_info()


@as_in_torch
def test_streams(m):
    class Uneven(m.utils.data.IterableDataset):
        def __iter__(self):
            info = m.utils.data.get_worker_info()
            return iter(range(10 * info.id, 13 * info.id + 2) if info else range(5))

    for workers, size, drop in ((0, 2, True), (0, None, False), (3, 2, False), (2, 2, True)):
        yield list(m.utils.data.DataLoader(Uneven(), size, num_workers=workers, drop_last=drop))


@as_in_torch
def test_samplers_and_joined_data_sets(m):
    class InBulk(m.utils.data.TensorDataset):
        def __getitems__(self, rows):
            return [-row for row in rows]

    loading, numbers = m.utils.data, m.utils.data.TensorDataset(m.arange(5))
    joined = numbers + loading.Subset(numbers, [4, 0])
    yield joined[-1], loading.Subset(numbers, [3, 1, 0])[:2]
    yield list(loading.DataLoader(joined, 2, False, [6, 5, 1]))
    yield list(loading.DataLoader(joined, batch_sampler=[[5], [0, 6]], collate_fn=len))
    yield list(loading.DataLoader(loading.Subset(InBulk(m.arange(5)), [4, 2, 1]), 2))
    yield list(loading.DataLoader(loading.Subset({"a": 1, "b": 2}, ["b", "a"]), 2))
    rows = loading.BatchSampler(loading.SequentialSampler(numbers), 2, True)
    yield list(loader := loading.DataLoader(numbers, None, sampler=rows)), len(loader)
    with pytest.raises(ValueError, match="batch_size"):
        loader.batch_size = 3


def test_random_samplers():
    pycnn.manual_seed(0)
    rounds = list(data.RandomSampler(range(5), num_samples=12))
    assert len(rounds) == 12 and sorted(rounds[:5]) == sorted(rounds[5:10]) == list(range(5))
    assert 50 < len(set(data.RandomSampler(range(100), True))) < 80
    assert (drawn := list(data.SubsetRandomSampler(range(20, 40)))) != sorted(drawn)
    assert sorted(drawn) == list(range(20, 40))
    counts = np.bincount(list(data.WeightedRandomSampler(pycnn.tensor([1.0, 0, 3]), 4000)))
    assert counts / 4000 == pytest.approx([0.25, 0, 0.75], abs=0.03)
    assert sorted(data.WeightedRandomSampler([1, 0, 3], 2, False)) == [0, 2]


@as_in_torch
def test_collation_keeps_kinds_and_types(m):
    def forms(value):
        if hasattr(value, "dtype"):
            return str(value.dtype).removeprefix("torch."), value.tolist()
        parts = value.values() if isinstance(value, dict) else value
        return value if np.isscalar(value) else [type(value).__name__, *map(forms, parts)]

    def example(n):
        image = np.arange(24, dtype=np.uint8).reshape(2, 3, 4) + n
        numbers = n, n / 2, n > 0, np.float32(n), [0, 0.5][n], np.ones(2, ["f4", "i8"][n])
        return OrderedDict(pair=Pair(image, str(n)), numbers=numbers, queue=deque([n, 2, 3]))

    for workers, size in ((0, 2), (1, 2), (1, None)):
        yield forms(list(m.utils.data.DataLoader(Computed(example, 2), size, num_workers=workers)))


def draws(index):
    own = pycnn.rand(()).item(), pycnn.nn.init.uniform_(pycnn.empty(())).item()
    return random.random(), np.random.rand(), torch.rand(()).item(), *own


def test_every_generator_differs_by_worker_and_epoch_and_repeats_by_seed():
    pytest.importorskip("torch")  # a worker cannot skip the test

    def two_epochs():
        pycnn.manual_seed(0)
        loader = data.DataLoader(Computed(draws, 2), None, num_workers=2)
        return [*loader, *loader]

    assert len(np.unique(first := two_epochs())) == 20
    assert two_epochs() == first


def test_workers_have_consecutive_seeds_and_leave_the_shuffle_alone():
    def epoch(workers, read):
        generator = pycnn.Generator().manual_seed(3)
        return list(
            data.DataLoader(Computed(read, 8), None, True, num_workers=workers, generator=generator)
        )

    assert epoch(0, int) == epoch(2, int) != list(range(8))
    seeds = epoch(2, lambda _: (data.get_worker_info().seed, pycnn.initial_seed()))
    assert seeds == [[seeds[0][0] + at % 2] * 2 for at in range(8)]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_batches_outlive_their_slots_and_may_grow(method):
    examples = [np.full((1, 2, 3, 7 * n), n, np.float32) for n in (1, 900, 0, 2, 3)]
    loader = data.DataLoader(examples, None, num_workers=1, multiprocessing_context=method)
    assert_alike(list(loader), [pycnn.tensor(each) for each in examples])


@pytest.mark.parametrize("size", [None, 2])
def test_views_and_borrowed_memory_are_batched_and_sent(size):
    images, frozen = pycnn.arange(48.0).reshape(2, 2, 3, 4), np.arange(64.0)
    frozen.flags.writeable = False

    def read(n):
        views = images[n], images[n:][:1], images[n, 0].t(), images[0, 0, 0, n], images[n, :0]
        return *views, images[n].bfloat16(), images[n] > 5, pycnn.from_numpy(frozen)

    examples = [read(0), read(1)]
    expected = [list(map(pycnn.stack, zip(*examples, strict=True)))] if size else examples
    got = list(data.DataLoader(Computed(read, 2), size, num_workers=1))
    assert_alike(got, expected)
    assert [x.dtype for x in got[0]] == [x.dtype for x in expected[0]]
    assert got[0][-1].add_(1).min() == 1


def test_an_error_comes_in_its_turn_with_its_type_and_traceback():
    class Local(KeyError):
        pass

    def read(index):
        if index == 1:
            raise Local("no such image")
        return (lambda: 0) if index == 2 else b"\xff".decode() if index == 3 else index

    batches = iter(data.DataLoader(Computed(read, 5), None, num_workers=2))
    assert next(batches) == 0
    with pytest.raises(KeyError, match=r"(?s)Local in DataLoader worker process 1\.\n.*in read"):
        next(batches)
    with pytest.raises(Exception, match="local object"):
        next(batches)
    with pytest.raises(RuntimeError, match="UnicodeDecodeError"):
        next(batches)
    assert list(batches) == [4]


def test_a_dead_worker_is_reported_and_replaced_at_the_next_epoch():
    fatal = [3]
    dataset = Computed(lambda at: os.kill(os.getpid(), signal.SIGKILL) if at in fatal else at)
    loader = data.DataLoader(dataset, None, num_workers=2, persistent_workers=True)
    with pytest.raises(RuntimeError, match="exited unexpectedly, with code -9"):
        list(loader)
    fatal.clear()
    assert next(iter(loader)) == 0 and list(loader) == list(range(6))
    del loader


def test_a_stuck_worker_times_out_and_is_stopped(monkeypatch):
    monkeypatch.setattr(data.pool, "_GRACE", 0)
    with pytest.raises(RuntimeError, match="timed out"):
        list(data.DataLoader(Computed(lambda _: time.sleep(600)), num_workers=1, timeout=0.05))


def test_leaving_an_epoch_early_stops_its_workers():
    others = set(multiprocessing.active_children())
    for _ in data.DataLoader(range(100), num_workers=2):
        workers = set(multiprocessing.active_children()) - others
        break
    assert [each.exitcode for each in workers] == [0, 0]


SCRIPT = """
import os, sys, pycnn
pycnn.set_num_threads(2)
layer, x = pycnn.nn.Conv2d(16, 16, 3).requires_grad_(False), pycnn.ones(8, 16, 32, 32)
expected = layer(x)
loader = pycnn.utils.data.DataLoader([x] * 9, None, num_workers=2, collate_fn=layer)
batches = iter(loader)
print(pycnn.allclose(next(batches), expected, atol=1e-5), flush=True)
"""


@pytest.mark.parametrize("end", ["", "os.kill(os.getpid(), 9)"], ids=["exit", "killed"])
def test_workers_compute_after_threads_have_run_and_end_with_their_parent(end):
    # The pipes close only once every worker has gone.
    run = subprocess.run([sys.executable, "-c", SCRIPT + end], capture_output=True, timeout=120)
    assert (run.stdout, run.stderr) == (b"True\n", b"")


def test_workers_leave_an_open_gpu_alone(machine, monkeypatch):
    images, parent = pycnn.arange(6.0), os.getpid()
    pycnn.get_rng_state()  # which puts a generator on the GPU
    for name in ("allocate", "write", "fetch", "run"):

        def guarded(*args, real=getattr(images.device, name)):  # noqa: B008
            assert os.getpid() == parent
            return real(*args)

        monkeypatch.setattr(images.device, name, guarded)

    def read(index):
        pycnn.manual_seed(index)
        return images[index] + pycnn.ones(()), images.is_cuda or pycnn.ones(1).is_cuda

    (values, on_gpu), *_ = data.DataLoader(Computed(read), 3, num_workers=2)
    assert images.is_cuda and values.is_cuda
    assert values.tolist() == [1, 2, 3] and not on_gpu.any()
    (kept,) = data.DataLoader([images.cpu()], num_workers=1)
    assert not kept.is_cuda


def test_a_loader_without_batches_shares_its_arrays():
    array = np.ones((2, 3), np.float32)
    for row in data.DataLoader(array, None):
        row.zero_()
    assert not array.any()
