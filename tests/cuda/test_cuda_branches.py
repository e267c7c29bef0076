"""The branches of a graph: what may run side by side, and that no legal order changes a bit."""

from itertools import combinations
from random import Random

import numpy as np
import pytest

import pycnn
from pycnn import nn, optim, sim
from pycnn.backends import Call, get_device
from pycnn.backends.cuda import branches, graphs, open_device
from pycnn.backends.cuda.branches import Use, assign_branches, predecessors
from pycnn.backends.cuda.simulated import random_order
from pycnn.compile import branching
from pycnn.compile.report import title
from pycnn.dtypes import float32
from pycnn.problems import Map, Moments

SPLIT = Moments((4, 24, 24, 8), float32)  # it uses scratch and tickets
ADD = Map.dense("add", 64, float32)


def clash(a, b):
    return any(
        max(x.start, y.start) < min(x.stop, y.stop) and (x.changes or y.changes)
        for x in a
        for y in b
    )


@pytest.mark.parametrize("seed", range(20))
def test_calls_that_clash_keep_their_order(seed):
    rng = Random(seed)
    starts = [[rng.randrange(200) for _ in range(3)] for _ in range(40)]
    uses = [[Use(at, at + rng.randrange(12), rng.random() < 0.4) for at in row] for row in starts]
    placed = assign_branches(uses, [rng.randrange(3) for _ in uses])
    before, numbers = predecessors(list(placed.values())), list(placed)
    clashes = [(a, b) for a, b in combinations(range(40), 2) if clash(uses[a], uses[b])]
    orders = {tuple(numbers[at] for at in random_order(before, rng)) for _ in range(20)}
    assert len(orders) > 10
    for order in orders:
        assert sorted(order) == list(range(40))
        assert all(order.index(a) < order.index(b) for a, b in clashes)


def test_work_that_is_ready_early_does_not_queue_behind_long_work():
    def call(reads, writes):
        return [Use(reads, reads + 1, False), Use(writes, writes + 1, True)]

    chain = [call(at, at + 1) for at in range(6)]
    long = [call(at, 10 + at) for at in range(2, 2 + branches.BRANCHES - 1)]
    placed = assign_branches([*chain, *long, call(1, 20)], [2] * 6 + [3] * len(long) + [1])
    last = list(placed).index(len(placed) - 1)
    assert predecessors(list(placed.values()))[last] == {0}


def test_calls_side_by_side_have_their_own_scratch_and_tickets(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "_record", lambda bound, *_, raced: bound)
    x = gpu.allocate(SPLIT.operand("x").nbytes)
    calls = [Call(SPLIT, (x, gpu.allocate(32), gpu.allocate(32))) for _ in range(branches.BRANCHES)]
    bound = gpu.branched_sequence(calls)
    assert len({call.place.branch for call in bound}) == len(calls)
    private = [address for call in bound for address in call.addresses[3:]]
    assert len(set(private)) == len(private) == 2 * len(calls)
    assert not any(call.place.branch for call in gpu.sequence(calls))


def test_slices_of_one_block_are_ordered_only_where_they_overlap(monkeypatch):
    device = get_device("sim")
    monkeypatch.setattr(device, "_record", lambda bound, *_, raced: [call.place for call in bound])
    block, wide = device.allocate(1024), Map.dense("add", 128, float32)
    first, second = (Call(ADD, (block[at : at + 256],) * 3) for at in (0, 256))
    places = device.branched_sequence([first, second, Call(wide, (block[:512],) * 3)])
    assert predecessors(places) == [set(), set(), {0, 1}]


@pytest.mark.parametrize("slow", ["branched", "in line"])
def test_a_gpu_keeps_the_faster_form(machine, monkeypatch, slow):
    from simulated_cuda.machine import Graph

    gpu = open_device("cuda:0")
    buffers = [gpu.upload(np.ones(64, float32)) for _ in range(2)]
    replay = gpu.branched_sequence([Call(ADD, (each,) * 3) for each in buffers])

    def form(graph):
        return "in line" if graph.before[1] else "branched"

    def delayed(graph, run=Graph.run):
        machine.nanoseconds += 10**6 * (form(graph) == slow)
        run(graph)

    monkeypatch.setattr(Graph, "run", delayed)
    count = 2 * graphs._TURNS + 3
    for _ in range(count):
        replay()
    forms = list(map(form, machine.replays))
    assert forms.count(slow) == graphs._TURNS and slow not in forms[-3:]
    for each in buffers:  # timing did no work of its own
        assert (gpu.read(each, (64,), float32) == 2**count).all()


@pytest.mark.parametrize("faster", [False, True])
def test_short_kernels_release_the_next_early_if_that_is_faster(machine, monkeypatch, faster):
    from simulated_cuda.machine import Graph

    def releases(graph):
        return all("launch_dependents" in work.launch.compiled.ptx for work in graph.work)

    def delayed(graph, run=Graph.run):
        machine.nanoseconds += 10**6 * (releases(graph) != faster)
        run(graph)

    monkeypatch.setattr(Graph, "run", delayed)
    gpu = open_device("cuda:0")
    if not gpu.launcher.overlaps:
        pytest.skip("needs the native launcher")
    x = gpu.upload(np.ones(64, float32))
    replay = gpu.branched_sequence([Call(ADD, (x, x, x))] * 6)
    count = 2 * graphs._TURNS + 2
    for _ in range(count):
        replay()
    assert list(map(releases, machine.replays)) == [False, True] * graphs._TURNS + [faster] * 2
    assert (gpu.read(x, (64,), float32) == 2.0 ** (6 * count)).all()


def trained(device, steps=4):
    """The weights after some compiled steps, and the step."""
    pycnn.manual_seed(0)
    features = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    head = nn.Linear(16, 40), nn.ReLU(), nn.Dropout(), nn.Linear(40, 3)
    model = nn.Sequential(*features, *head).to(device)
    optimiser = optim.Adam(model.parameters(), lr=1e-2)

    @pycnn.compile
    def step(x, y):
        optimiser.zero_grad()
        with pycnn.precision("bfloat16"):
            loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()  # so that the arena may reuse the gradients' memory
        return loss

    images = np.random.default_rng(0).standard_normal((3, 1, 6, 6), np.float32)
    batch = [pycnn.tensor(array, device=device) for array in (images, np.arange(3))]
    for _ in range(steps):
        step(*batch)
    return b"".join(each.detach().numpy().tobytes() for each in model.parameters()), step


def in_one_line(uses, launches):
    return dict.fromkeys(range(len(uses)), branches.Place())


def test_any_legal_order_gives_the_bits_of_one_line(monkeypatch):
    device = get_device("sim:sm_90a")
    with monkeypatch.context() as patch:
        patch.setattr("pycnn.backends.cuda.device.assign_branches", in_one_line)
        expected, _ = trained(device)
    monkeypatch.setattr(branching, "_MIN_EARLY_BYTES", 0)
    with device.counting(traffic=False) as counts:
        got, step = trained(device)
    assert got == expected
    titles = [title(row.problem).split()[0] for row in step.plan().rows]
    assert titles[-3:] == ["Update", "ConvWgrad", "Update"]
    launches = [launch for launch, _ in counts.kernels if launch.kernel.startswith("conv")]
    each = len(launches) // 4
    assert len({tuple(launches[at : at + each]) for at in range(0, len(launches), each)}) > 1


def test_the_simulator_catches_a_missing_wait(monkeypatch):
    device = get_device("sim:sm_90a")
    monkeypatch.setattr(branches, "Place", lambda branch, awaits, real=branches.Place: real(branch))
    with pytest.raises(sim.Fault):
        trained(device)
