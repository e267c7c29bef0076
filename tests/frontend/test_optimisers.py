import numpy as np
import pytest
from frontend_helpers import assert_close, assert_same_state, leaf, small_batches, small_net
from peers import optional

import pycnn
from pycnn import nn, optim
from pycnn.core.precision import resolve_precision

torch = optional("torch")

OPTIMISERS = {
    "sgd": ("SGD", {"weight_decay": 0.1}),
    "momentum": ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "adam": ("Adam", {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    "adamw": ("AdamW", {}),
    "rmsprop": ("RMSprop", {}),
    "centred": ("RMSprop", {"centered": True, "momentum": 0.5, "weight_decay": 0.1}),
    "adadelta": ("Adadelta", {"eps": 0.1, "weight_decay": 0.1}),
}


def descend(m, optimiser, params, steps):
    """The last parameter has a gradient only at odd steps."""
    for step in steps:
        optimiser.zero_grad()
        sum(((p - 1) ** 2).sum() * (step + 1) for p in params[: 2 + step % 2]).backward()
        optimiser.step()


def start(m, case):
    rng, (name, options) = np.random.default_rng(0), OPTIMISERS[case]
    shapes = (2, 3, 2, 2), (37,), ()
    params = [m.tensor(np.float32(rng.standard_normal(s)), requires_grad=True) for s in shapes]
    groups = [{"params": params[:1], "lr": 0.03}, {"params": params[1:]}]
    return getattr(m.optim, name)(groups, lr=0.01, **options), params


@pytest.mark.parametrize("case", OPTIMISERS)
def test_optimiser_matches_torch_across_a_save(case, tmp_path):
    reference, expected = start(torch, case)
    descend(torch, reference, expected, range(6))
    first, params = start(pycnn, case)
    descend(pycnn, first, params, range(3))
    pycnn.save(first.state_dict(), tmp_path / "state")
    second = type(first)([{"params": params[:1]}, {"params": params[1:]}])
    second.load_state_dict(pycnn.load(tmp_path / "state"))
    descend(pycnn, second, params, range(3, 6))
    for got, want in zip(params, expected, strict=True):
        assert_close(got, want)
    ours, theirs = (each.state_dict()["state"] for each in (second, reference))
    assert {at: set(ours[at]) for at in ours} == {at: set(theirs[at]) for at in theirs}
    for at, state in theirs.items():
        for name, value in state.items():
            assert_close(ours[at][name], value)


def test_a_saved_state_must_fit():
    optimiser, params = start(pycnn, "adam")
    descend(pycnn, optimiser, params, range(1))
    with pytest.raises(ValueError, match=r"\[1, 2\] parameters, but these have \[3\]"):
        optim.Adam(params).load_state_dict(optimiser.state_dict())
    swapped = optim.Adam([{"params": params[1:2]}, {"params": params[::2]}])
    with pytest.raises(ValueError, match="exp_avg has shape"):
        swapped.load_state_dict(optimiser.state_dict())
    assert not swapped.state


SCHEDULES = {
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "multi_step": lambda s, o: s.MultiStepLR(o, [2, 2, 7]),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "linear": lambda s, o: s.LinearLR(o, 0.1, 0.8, 4),
    "lambda": lambda s, o: s.LambdaLR(o, lambda epoch: 1 / (1 + epoch)),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 8, 1e-3),
    "one_cycle": lambda s, o: s.OneCycleLR(o, [0.1, 0.2], 12),
    "one_cycle_linear": lambda s, o: s.OneCycleLR(o, 0.1, None, 3, 4, 0.4, "linear"),
    "three_phase": lambda s, o: s.OneCycleLR(o, 0.1, 12, three_phase=True),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("case", ["momentum", "adam"])
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("built", ["before the optimiser is loaded", "after"])
def test_schedule_matches_torch_across_a_save(name, case, built, tmp_path):
    def begin(m):
        optimiser, _ = start(m, case)
        return optimiser, SCHEDULES[name](m.optim.lr_scheduler, optimiser)

    def options(optimiser):
        return [[g["lr"], *g.get("betas", [g.get("momentum")])] for g in optimiser.param_groups]

    (ours, schedule), (theirs, reference) = begin(pycnn), begin(torch)
    for step in range(12):
        np.testing.assert_allclose(options(ours), options(theirs), rtol=1e-9)
        if step == 5:
            pycnn.save([ours.state_dict(), schedule.state_dict()], tmp_path / "state")
            states, (ours, schedule) = pycnn.load(tmp_path / "state"), begin(pycnn)
            ours.load_state_dict(states[0])
            if built == "after":
                schedule = SCHEDULES[name](optim.lr_scheduler, ours)
            schedule.load_state_dict(states[1])
            np.testing.assert_allclose(options(ours), options(theirs), rtol=1e-9)
            np.testing.assert_allclose(schedule.get_last_lr(), reference.get_last_lr())
        schedule.step(), reference.step()


@pytest.mark.parametrize("options", [("min", 0.5, 1), ("max", 0.1, 0, 0.5, "abs", 1, 2e-3)])
def test_plateau_matches_torch(options):
    def rates(m):
        optimiser, _ = start(m, "sgd")
        schedule = m.optim.lr_scheduler.ReduceLROnPlateau(optimiser, *options)
        for figure in (3, 2, 2, 2.2, 1, 4, 4, 4.1, 4, 1):
            schedule.step(figure)
            yield [group["lr"] for group in optimiser.param_groups]

    assert list(rates(pycnn)) == list(rates(torch))


def minimise_rosenbrock(m, steps, **options):
    """Every point that the optimiser tried, and then the one where it ended."""
    x, y = (m.tensor(np.array(v), requires_grad=True) for v in ([-1.2, 0.5], [1.0, 0.0]))
    optimiser, tried = m.optim.LBFGS([x, y], **options), []

    def closure():
        tried.append(m.cat([x, y]).detach())
        optimiser.zero_grad()
        loss = ((1 - x) ** 2 + 100 * (y - x**2) ** 2).sum()
        loss.backward()
        return loss

    for _ in range(steps):
        optimiser.step(closure)
    state = optimiser.state[x]
    return m.stack([*tried, m.cat([x, y])]), state["n_iter"], state["func_evals"]


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.3, "max_iter": 4, "history_size": 3},
        *({"lr": lr, "max_iter": 6, "line_search_fn": "strong_wolfe"} for lr in (1e-3, 1, 8, 300)),
        {"lr": 50, "max_eval": 3, "line_search_fn": "strong_wolfe"},
    ],
)
def test_lbfgs_tries_torchs_points(options):
    ours, theirs = (minimise_rosenbrock(m, 3, **options) for m in (pycnn, torch))
    assert_close(ours[0], theirs[0], 1e-7)
    assert ours[1:] == theirs[1:]


def test_lbfgs_with_a_line_search_converges():
    points, *_ = minimise_rosenbrock(pycnn, 5, line_search_fn="strong_wolfe")
    assert_close(points[-1], np.ones(4), 1e-4)


@pytest.mark.parametrize("p", [1, 2, np.inf])
@pytest.mark.parametrize("bound", [0.5, 1000])
def test_clipping_matches_torch(p, bound):
    def clipped(m):
        _, params = start(m, "sgd")
        sum((x**3).sum() for x in params[:2]).backward()
        norm = m.nn.utils.clip_grad_norm_(params, bound, p)
        m.nn.utils.clip_grad_value_(params[1], bound / 100)
        return norm, params[0].grad, params[1].grad

    for got, expected in zip(clipped(pycnn), clipped(torch), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_scaler_skips_an_overflow_and_adapts(device, compiled):
    w = leaf([0], device)
    optimiser = optim.Adam([w], lr=0.1)
    scaler = optim.GradScaler(init_scale=8, growth_interval=2)

    def step(slope):
        optimiser.zero_grad()
        scaler.scale((w * slope).sum()).backward()
        scaler.step(optimiser)
        scaler.update()

    step = pycnn.compile(step) if compiled else step
    trace = [(1, -0.1, 8), (np.inf, -0.1, 4), (np.nan, -0.1, 2), (1, -0.2, 2), (1, -0.3, 4)]
    for slope, position, scale in trace:
        step(pycnn.tensor([float(slope)], device=device))
        assert (w.item(), scaler.get_scale()) == (pytest.approx(position, 1e-5), scale)
    assert w.grad.item() == 1
    scaler.load_state_dict(scaler.state_dict() | {"scale": 64.0, "_growth_tracker": 1})
    step(pycnn.tensor([1.0], device=device))
    assert scaler.get_scale() == 128


def six_steps(m, model, device=None, precision="float32"):
    optimiser = m.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    losses = []
    for x, y in small_batches(6):
        optimiser.zero_grad()
        with pycnn.precision(precision):
            logits = model(m.tensor(x, device=device))
        loss = m.nn.functional.cross_entropy(logits, m.tensor(y, device=device))
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses, logits.dtype


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("float32", 1e-4), ("tf32", 4e-3), ("float16", 4e-3), ("bfloat16", 2e-2)],
)
def test_six_training_steps_match_torch(device, precision, tolerance):
    torch.manual_seed(0)
    theirs, ours = small_net(torch.nn), small_net(nn).to(device)
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    losses, dtype = six_steps(pycnn, ours, device, precision)
    expected, _ = six_steps(torch, theirs)
    exact = resolve_precision(precision, device) == "float32"
    assert str(dtype) == ("float32" if exact or precision == "tf32" else precision)
    assert {p.dtype for p in ours.parameters()} == {p.grad.dtype for p in ours.parameters()}
    assert_close(losses, expected, 1e-4 if exact else tolerance)
    if exact:
        assert_same_state(ours, theirs, 1e-4)
    else:
        assert np.abs(np.subtract(losses, expected)).max() > 1e-5  # the precision was used


def test_narrow_weights_are_cast_only_when_they_change():
    device = pycnn.device("sim")
    layer, x = nn.Linear(128, 4, device=device), pycnn.ones(6, 128, device=device).bfloat16()
    optimiser = optim.SGD(layer.parameters(), lr=0.02, momentum=0.9)

    def launches():
        with pycnn.precision("bfloat16"), device.counting() as counts:
            y = layer(x)
        assert_close(y[0], layer.weight.sum(1) + layer.bias, 2e-2)
        y.float().sum().backward()
        return counts.launches

    first, steady = launches(), launches()
    assert first == steady + 1
    optimiser.step()
    assert launches() == steady
    nn.init.ones_(layer.weight)
    assert launches() == first
