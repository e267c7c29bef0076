"""What training code does to optimisers, schedulers and scalers, under both libraries."""

from collections import defaultdict

import pytest
from frontend_helpers import COPIERS, as_in_torch, assert_close
from peers import optional

import pycnn
from pycnn import optim

torch = optional("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def weight(m):
    return m.tensor([1.0, -2.0], requires_grad=True)


def descend(optimiser, *weights):
    optimiser.zero_grad()
    sum((w**2).sum() for w in weights).backward()
    optimiser.step()
    return [w.tolist() for w in weights]


def rates(optimiser, *schedulers, steps=9):
    for _ in range(steps):
        optimiser.step()
        for each in schedulers:
            each.step()
        yield (
            float(optimiser.param_groups[0]["lr"]),
            [float(s.get_last_lr()[0]) for s in schedulers],
        )


@as_in_torch
def test_a_group_is_the_callers_dict_and_may_name_its_parameters(m):
    group = {"params": [("w", w := weight(m))]}
    optimiser = m.optim.SGD([group], 0.1)
    group["lr"] = 0.3
    yield descend(optimiser, w), optimiser.state_dict()["param_groups"][0]["param_names"]


@as_in_torch
def test_state_may_be_edited(m):
    sgd = m.optim.SGD([w := weight(m)], 0.1, 0.9, 0.5)
    sgd.state[w]["momentum_buffer"] = m.ones(2)
    yield descend(sgd, w)
    sgd.state = defaultdict(dict)
    yield descend(sgd, w), descend(sgd, w)
    adam = m.optim.Adam([w], 0.1)
    yield descend(adam, w)
    adam.state[w]["step"] = m.tensor(7.0)
    yield descend(adam, w), float(adam.state[w]["step"])


@as_in_torch
def test_momentum_may_start_late(m):
    sgd = m.optim.SGD([w := weight(m)], 0.1, dampening=0.5)
    for momentum in (0, 0.9, 0.9, 0, 0.9):
        sgd.param_groups[0]["momentum"] = momentum
        yield descend(sgd, w), len(sgd.state)


@as_in_torch
def test_parameters_on_the_same_memory_both_move_it(m):
    a, b = (m.ones(100_000, requires_grad=True) for _ in range(2))
    b.data = a.data
    descend(m.optim.SGD([a, b], 0.1, weight_decay=0.5), a, b)
    yield a


@as_in_torch
def test_a_rate_may_be_a_tensor(m):
    for name in ("SGD", "Adam", "RMSprop"):
        optimiser = getattr(m.optim, name)([w := weight(m)], rate := m.tensor(0.01))
        schedule = m.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 + step)
        for _ in range(3):
            yield descend(optimiser, w), rate.item()
            schedule.step()
            rate.mul_(2)


@pytest.mark.parametrize("name", ["SGD", "RMSprop"])
@pytest.mark.parametrize("change", ["in place", "scheduled", "outside"])
def test_a_compiled_step_follows_a_tensor_rate(name, change):
    def run(wrap):
        optimiser = getattr(optim, name)([w := weight(pycnn)], rate := pycnn.tensor(0.01))
        schedule = optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 + step)

        @wrap
        def step():
            optimiser.zero_grad()
            w.sum().backward()
            if change == "in place":
                rate.mul_(2)
            optimiser.step()
            if change == "scheduled":
                schedule.step()

        for _ in range(4):
            step()
            if change == "outside":
                schedule.step()
        return w

    assert_close(run(pycnn.compile), run(lambda step: step))


@pytest.mark.parametrize("name", ["SGD", "Adam", "Adadelta"])
def test_an_option_that_is_not_offered_is_refused_whenever_it_is_set(name):
    optimiser = getattr(optim, name)([w := weight(pycnn)])
    descend(optimiser, w)
    optimiser.param_groups[0]["maximize"] = True
    with pytest.raises(ValueError, match="maximize is not supported"):
        optimiser.step()


@as_in_torch
def test_a_custom_optimiser_keeps_all_its_state(m):
    class Signs(m.optim.Optimizer):
        def __init__(self, params):
            self._parameters = self._validate = self._members = None  # names that are free to use
            super().__init__(params, {"lr": 0.1})

        def __setstate__(self, state):
            super().__setstate__(state)
            self.param_groups[0].setdefault("added_later", 5)

        @m.no_grad()
        def step(self):
            self.state["calls"] = self.state.get("calls", 0) + 1
            for p in self.param_groups[0]["params"]:
                self.state[p]["pair"] = p.clone(), p.grad.sign()
                p.sub_(self.state[p]["pair"][1] * self.state["calls"])

    descend(first := Signs([w := weight(m)]), w)
    (second := Signs([wide := w.detach().double().requires_grad_()])).load_state_dict(
        first.state_dict()
    )
    yield second.state_dict(), second.state[wide]["pair"][0].dtype == m.float64
    yield descend(second, wide)


@as_in_torch
def test_loading_replaces_the_groups(m):
    first, second = (m.optim.AdamW([w := weight(m)], rate, weight_decay=0.5) for rate in (0.1, 2))
    m.optim.lr_scheduler.StepLR(second, 1)
    groups = second.param_groups
    second.load_state_dict(first.state_dict())
    yield groups[0]["lr"], second.param_groups[0]["lr"], "initial_lr" in second.param_groups[0]
    (adam := m.optim.Adam([w])).load_state_dict(first.state_dict())
    yield descend(adam, w)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop"])
@pytest.mark.parametrize("clone", COPIERS)
def test_a_copy_carries_on_by_itself(name, clone, device):
    w = pycnn.tensor([1.0, -2.0], device=device, requires_grad=True)
    optimiser = getattr(optim, name)([w])

    def step(w, optimiser, schedule, scaler):
        optimiser.zero_grad()
        scaler.scale((w**2).sum()).backward()
        scaler.step(optimiser), scaler.update(), schedule.step()
        return w.tolist(), scaler.get_scale()

    schedule = optim.lr_scheduler.OneCycleLR(optimiser, 0.1, 9)
    original = w, optimiser, schedule, optim.GradScaler(growth_interval=2)
    step(*original)
    twin = clone(original)
    assert [step(*twin) for _ in range(2)] == [step(*original) for _ in range(2)]


@as_in_torch
def test_schedules_combine(m):
    s, optimiser = m.optim.lr_scheduler, m.optim.SGD([weight(m)], 0.1)
    chain = s.LinearLR(optimiser), s.CosineAnnealingLR(optimiser, 3, 0.01), s.StepLR(optimiser, 2)
    yield from rates(optimiser, *chain)
    yield isinstance(s.ExponentialLR(optimiser, 0.5), s.StepLR)


def test_combined_schedules_resume_though_built_after_loading():
    def chain(optimiser):
        s = optim.lr_scheduler
        return s.LinearLR(optimiser, 0.1, total_iters=9), s.MultiStepLR(optimiser, [0, 5])

    first, second = (optim.SGD([weight(pycnn)], 0.1) for _ in range(2))
    list(rates(first, *(unbroken := chain(first)), steps=3))
    second.load_state_dict(first.state_dict())
    for each, saved in zip(resumed := chain(second), unbroken, strict=True):
        each.load_state_dict(saved.state_dict())
    assert list(rates(second, *resumed)) == list(rates(first, *unbroken))


@as_in_torch
def test_schedules_start_at_or_jump_to_an_epoch(m):
    cases = {"StepLR": 2, "MultiStepLR": [3, 3, 6], "ExponentialLR": 0.9, "LinearLR": 0.2}
    for name, argument in (cases | {"CosineAnnealingLR": 7}).items():
        optimiser = m.optim.SGD([{"params": weight(m), "initial_lr": 0.5}], 0.1)
        schedule = getattr(m.optim.lr_scheduler, name)(optimiser, argument, last_epoch=2)
        yield from rates(optimiser, schedule, steps=2)
        schedule.step(6)
        yield from rates(optimiser, schedule, steps=2)


@as_in_torch
def test_a_custom_schedule_keeps_all_its_state(m):
    class Restarts(m.optim.lr_scheduler._LRScheduler):
        _since = 0

        def get_lr(self):
            self._since = (self._since + 1) % 4
            return [base / (self._since + self._step_count) for base in self.base_lrs]

    class Decay:
        factor = 1.0

        def __call__(self, epoch):
            self.factor *= 0.9
            return self.factor

    for build in (Restarts, lambda optimiser: m.optim.lr_scheduler.LambdaLR(optimiser, Decay())):
        a, b = (m.optim.SGD([weight(m)], 0.1) for _ in range(2))
        yield from rates(a, first := build(a), steps=2)
        (second := build(b)).load_state_dict(first.state_dict())
        yield from rates(b, second)


@as_in_torch
def test_one_cycle_reads_its_bounds_from_the_groups(m):
    optimiser = m.optim.SGD([weight(m)], 0.1, 0.9)
    schedule = m.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, 9, anneal_strategy="linear")
    optimiser.param_groups[0]["max_lr"] = 3.0
    yield from rates(optimiser, schedule)


@as_in_torch
def test_plateau_covers_a_group_added_later(m):
    optimiser = m.optim.SGD([weight(m)], 0.1)
    schedule = m.optim.lr_scheduler.ReduceLROnPlateau(optimiser, patience=0)
    optimiser.add_param_group({"params": weight(m)})
    for _ in range(2):
        schedule.step(1.0)
        yield schedule.get_last_lr()


@as_in_torch
def test_the_scaler_skips_a_subclasss_step_and_refuses_misuse(m):
    class Counting(m.optim.SGD):
        def step(self, note):
            notes.append(note)
            super().step()

    notes, optimiser = [], Counting([w := weight(m)], 0.1)
    scaler = (m.optim if m is pycnn else m.amp).GradScaler("cpu", 8.0)
    for slope in (1.0, float("inf"), 2.0):
        optimiser.zero_grad()
        sum(scaler.scale([(w * slope).sum(), w.sum()])).backward()
        scaler.step(optimiser, slope)
        with pytest.raises(RuntimeError, match="update"):
            scaler.step(optimiser, slope)
        scaler.update(32.0 if slope == 1 else None)
        yield w.tolist(), scaler.get_scale(), notes
    with pytest.raises((RuntimeError, AssertionError)):
        scaler.update()


def test_pytorchs_objects_are_refused():
    with pytest.raises(TypeError, match="of pycnn"):
        optim.SGD([weight(torch)])
    with pytest.raises(TypeError, match="of pycnn"):
        optim.lr_scheduler.StepLR(torch.optim.SGD([weight(torch)]), 1)


@as_in_torch
def test_parameters_may_be_views(m):
    for name in ("SGD", "Adam", "RMSprop"):
        flat = m.arange(30.0) / 9
        views = flat[:24].view(2, 3, 2, 2), flat[24:].view(2, 3), flat[24:].view(2, 3).t()
        params = [m.nn.Parameter(view) for view in views]
        optimiser = getattr(m.optim, name)(params, 0.1, weight_decay=0.5)
        yield [descend(optimiser, *params) for _ in range(2)], flat.tolist()
