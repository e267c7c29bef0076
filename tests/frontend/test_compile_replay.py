"""A replay never changes the answer."""

import copy
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from frontend_helpers import assert_close, assert_same_state, leaf, small_batches, small_net

import pycnn
import pycnn.nn.functional as F
from pycnn import nn, optim


def descent(w, optimiser):
    @pycnn.compile
    def step():
        optimiser.zero_grad()
        w.sum().backward()
        optimiser.step()

    return step


def test_a_new_rate_is_used(device):
    w = leaf([0], device)
    optimiser = optim.SGD([w])
    step = descent(w, optimiser)
    for rate, expected in ((0.1, -0.1), (0.1, -0.2), (0, -0.2), (0.01, -0.21)):
        optimiser.param_groups[0]["lr"] = rate
        step()
        assert_close(w, [expected])
    assert step.recordings == 1


def test_adam_counts_its_steps(device):
    w = leaf([0], device)
    step = descent(w, optim.Adam([w], lr=0.1))
    for expected in (-0.1, -0.2, -0.3):
        step()
        assert_close(w, [expected])
    assert step.recordings == 1


def test_each_replay_draws_a_new_mask(device):
    x = leaf(np.ones(1000), device)

    def drop():
        x.grad = None
        y = F.dropout(x)
        y.sum().backward()
        return y

    def three(function):
        pycnn.manual_seed(1)
        return [(function(), x.grad) for _ in range(3)]

    replayed, eager = three(pycnn.compile(drop)), three(drop)
    assert not pycnn.equal(replayed[1][0], replayed[2][0])
    for (y, dx), (expected, _) in zip(replayed, eager, strict=True):
        assert set(y.tolist()) == {0, 2}
        assert y.tolist() == dx.tolist() == expected.tolist()


def test_a_short_last_batch(device):
    total = pycnn.zeros((), device=device)

    @pycnn.compile
    def add_loss(x, y):
        total.add_(F.cross_entropy(x, y) * len(y))

    logits = pycnn.tensor([[0.0, 0.0]] * 8 + [[-10.0, 0.0]] * 2, device=device)
    for x in logits.split(4):
        add_loss(x, pycnn.zeros(len(x), dtype=pycnn.int64, device=device))
    assert_close(total / 10, 2.55453)
    assert add_loss.recordings == 2


class Trainer:
    def __init__(self, device):
        pycnn.manual_seed(0)
        self.model = small_net(nn).append(nn.Dropout(0.25)).to(device)
        self.optimiser = optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)
        self.scheduler = optim.lr_scheduler.ExponentialLR(self.optimiser, 0.8)
        self.options = SimpleNamespace(smoothing=0.0, clears=True, precision="float32")

    def step(self, x, y):
        if self.options.clears:
            self.optimiser.zero_grad()
        with pycnn.precision(self.options.precision):
            loss = F.cross_entropy(self.model(x), y, label_smoothing=self.options.smoothing)
        loss.backward()
        self.optimiser.step()
        self.scheduler.step()
        return loss


def new_head(t):
    t.model[7] = nn.Linear(128, 4, device=t.model[0].weight.device)
    t.optimiser.add_param_group({"params": t.model[7].parameters()})


def load_optimiser(t):
    state = copy.deepcopy(t.optimiser.state_dict())
    state["state"][0]["momentum_buffer"].fill_(1)
    t.optimiser.load_state_dict(state)


CHANGES = {  # what happens between steps, and whether the first recording must serve throughout
    "nothing": (lambda t: None, True),
    "loaded_weights": (lambda t: t.model.load_state_dict(small_net(nn).state_dict()), True),
    "rate": (lambda t: t.optimiser.param_groups[0].update(lr=0.01, weight_decay=0.5), True),
    "seed": (lambda t: pycnn.manual_seed(5), True),
    "eval": (lambda t: t.model.eval(), False),
    "frozen": (lambda t: t.model[0].requires_grad_(False), False),
    "dropout_rate": (lambda t: setattr(t.model[8], "p", 0.5), False),
    "replaced_data": (lambda t: setattr(t.model[0].bias, "data", t.model[0].bias * 9), False),
    "replaced_layer": (new_head, False),
    "hook": (lambda t: t.model[1].register_forward_hook(lambda m, x, y: y * 2), False),
    "no_momentum": (lambda t: t.optimiser.param_groups[0].update(momentum=0), False),
    "cleared_state": (lambda t: t.optimiser.state.clear(), False),
    "loaded_optimiser": (load_optimiser, False),
    "python_value": (lambda t: setattr(t.options, "smoothing", 0.3), False),
    "accumulation": (lambda t: setattr(t.options, "clears", False), False),
}


def train(device, change, compiled, precision="float32"):
    trainer = Trainer(device)
    trainer.options.precision = precision
    step, losses = pycnn.compile(trainer.step) if compiled else trainer.step, []
    for at, batch in enumerate(small_batches(5)):
        if at == 2:
            change(trainer)
        losses.append(step(*(pycnn.tensor(each, device=device) for each in batch)))
    return trainer.model, pycnn.stack(losses), step


@pytest.mark.parametrize(
    ("device", "case"),
    [*(("cpu", case) for case in CHANGES), ("sim", "loaded_weights"), ("sim", "accumulation")],
)
def test_a_change_between_steps(device, case):
    change, reused = CHANGES[case]
    model, losses, step = train(device, change, compiled=True)
    expected, expected_losses, _ = train(device, change, compiled=False)
    assert_close(losses, expected_losses)
    assert_same_state(model, expected, 1e-4)
    assert_close(model[3].weight.grad, expected[3].weight.grad, 1e-4)
    assert step.traces == 2 if reused else step.traces > 2
    assert step.recordings <= (1 if reused else 2)


def test_narrow_weights_follow_loaded_ones():
    change, _ = CHANGES["loaded_weights"]
    _, losses, step = train("sim", change, True, "bfloat16")
    assert_close(losses, train("sim", change, False, "bfloat16")[1], 2e-2)
    assert step.recordings == 1


@pytest.mark.parametrize(
    ("device", "precision"), [("cpu", "float32"), ("sim", "float16"), ("sim", "bfloat16")]
)
def test_a_step_with_all_the_trimmings_runs_no_python(device, precision):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    model, average = model.to(device), copy.deepcopy(model)
    optimiser, scaler = optim.AdamW(model.parameters()), optim.GradScaler(init_scale=4)
    scheduler = optim.lr_scheduler.OneCycleLR(optimiser, 0.1, total_steps=10)

    @pycnn.compile
    def step(x, y):
        optimiser.zero_grad()
        with pycnn.precision(precision):
            loss = F.cross_entropy(model.train()(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimiser)
        scaler.update()
        scheduler.step()
        with pycnn.no_grad():
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(weight, 0.1)
        return loss

    for _ in range(4):
        step(pycnn.randn(4, 8, device=device), pycnn.randint(2, (4,), device=device))
    assert (step.traces, step.recordings, scheduler.last_epoch) == (2, 1, 4)


def test_modes_choose_among_recordings():
    layer, x = nn.Linear(128, 4, device="sim"), pycnn.ones(6, 128, device="sim")
    compiled = pycnn.compile(layer)
    for _ in range(3):
        assert compiled(x).requires_grad
        with pycnn.no_grad():
            assert not compiled(x).requires_grad
        with pycnn.precision("bfloat16"):
            assert compiled(x).dtype == pycnn.bfloat16
    assert compiled.traces == 6


def test_folded_weights_follow_training(device):
    trainer = Trainer(device)
    step, infer = pycnn.compile(trainer.step), pycnn.compile(pycnn.no_grad()(trainer.model))
    for batch in small_batches(3):
        x, y = (pycnn.tensor(each, device=device) for each in batch)
        trainer.model.train()
        step(x, y)
        trainer.model.eval()
        assert_close(infer(x), trainer.model(x))
    assert step.recordings == infer.recordings == 1
    assert "BatchNorm" not in str(infer.plan())


def test_gradients_pass_between_compiled_functions():
    w = leaf([0, 0], "cpu")
    optimiser = optim.SGD([w], lr=1)
    accumulate = pycnn.compile(lambda x: (w * x).sum().backward())
    apply = pycnn.compile(lambda: (optimiser.step(), optimiser.zero_grad()))
    for _ in range(3):
        for values in ([1.0, 2.0], [10.0, 20.0], [100.0, 200.0]):
            accumulate(pycnn.tensor(values))
        apply()
    assert w.tolist() == [-333, -666] and w.grad is None
    assert (accumulate.recordings, apply.recordings) == (2, 1)


def test_gradient_of_an_argument_and_of_a_local_leaf():
    data = pycnn.tensor([1.0, 2.0])

    @pycnn.compile
    def slopes(w):
        x = data.detach().requires_grad_()
        (x * x * w).sum().backward()
        return x.grad

    w = leaf([3, 3], "cpu")
    for _ in range(3):
        w.grad = None
        assert slopes(w).tolist() == [6, 12] and w.grad.tolist() == [1, 4]
    assert slopes.recordings == 1


def test_arguments_change_in_place_and_results_keep_their_structure():
    @pycnn.compile
    def work(pair, *, scale):
        pair[0].mul_(scale)
        return {"sum": pair[0] + pair[1], "rest": [pair[1].max(0), "text"]}

    a, b = pycnn.ones(2), pycnn.tensor([1.0, 5.0])
    results = [work((a, b), scale=scale) for scale in (2, 3, 2)]
    assert a.tolist() == [12, 12] and work.recordings == 2
    assert [result["sum"].tolist() for result in results] == [[3, 7], [7, 11], [13, 17]]
    assert results[2]["rest"][0].indices.item() == 1 and results[2]["rest"][1] == "text"
    assert work((a, a), scale=2)["sum"].tolist() == [48, 48] and a.tolist() == [24, 24]


def test_a_replay_makes_an_earlier_graph_stale():
    w = leaf([1], "cpu")
    step = descent(w, optim.SGD([w]))
    step()
    y = w * w
    step()
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward()


def test_a_counter_that_the_function_does_not_read_is_ignored():
    class Loop:
        def __init__(self):
            self.count, self.gain, self.compiled = 0, 2, pycnn.compile(self.step)

        def step(self, x):
            return x * self.gain

        def __call__(self):
            self.count += 1
            return self.compiled(pycnn.ones(1)).item()

    loop = Loop()
    assert [loop() for _ in range(4)] == [2] * 4 and loop.compiled.traces == 2


def test_a_mode_set_inside_is_set_at_every_call():
    layer = nn.Dropout(1)
    compiled = pycnn.compile(lambda x: layer.train()(x))
    for _ in range(3):
        layer.eval()
        assert compiled(pycnn.ones(1)).item() == 0 and layer.training


def test_a_compiled_method_belongs_to_its_instance():
    class Scaled(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.gain = gain

        @pycnn.compile
        def forward(self, x):
            return x * self.gain

    a, x = Scaled(2), pycnn.ones(1)
    outer = pycnn.compile(lambda x: a(x) + 1)
    assert [a(x).item(), Scaled(3)(x).item(), a(x).item(), outer(x).item()] == [2, 3, 2, 3]
    assert a.forward.recordings == 1


def test_a_scheduler_stepped_first_sets_the_rate_of_that_step():
    w = leaf([0], "cpu")
    optimiser = optim.SGD([w], lr=1)
    step, scheduler = descent(w, optimiser), optim.lr_scheduler.StepLR(optimiser, 4, 0.5)
    both = pycnn.compile(lambda: (step(), scheduler.step(), step()))
    for _ in range(5):
        both()
    assert w.item() == -(7 + 3 * 0.5)


def test_backward_passes_into_the_history_of_an_argument():
    w, finish = leaf([1], "cpu"), pycnn.compile(lambda x: x.sum().backward())
    for scale in range(1, 5):
        finish(w * pycnn.tensor([float(scale)]))
    assert w.grad.item() == 10


def test_a_returned_loss_has_a_freed_history():
    w = leaf([1], "cpu")

    @pycnn.compile
    def step():
        w.grad = None
        (loss := (w * w).sum()).backward()
        return loss + 1

    for _ in range(3):
        with pytest.raises(RuntimeError, match="already been through"):
            step().backward()
    assert step.traces == 2


@pytest.mark.parametrize("shared", [False, True])
def test_slices_of_a_data_set_share_one_program(device, shared, rng):
    array = rng.standard_normal((40, 3, 3, 3)).astype(np.float32)
    data = pycnn.from_numpy(array).to(device) if shared else pycnn.tensor(array, device=device)

    def work(x):
        return x * 2 + x[:, 1:2], F.max_pool2d(x, 2)

    compiled = pycnn.compile(work)
    for start in range(0, 35, 5):
        for got, expected in zip(
            *(f(data[start : start + 4]) for f in (compiled, work)), strict=True
        ):
            assert pycnn.equal(got, expected)
    assert (compiled.traces, compiled.recordings) == (2, 1)


RANDOM = {
    "rand": lambda x: pycnn.rand(5, device=x.device),
    "randn": lambda x: pycnn.randn_like(x),
    "normal_": lambda x: x.normal_(1, 2) + 0,
    "bernoulli_": lambda x: x.clone().bernoulli_(0.5) + x,
    "randperm": lambda x: x[pycnn.randperm(len(x), device=x.device)],
    "topk": lambda x: (x * pycnn.rand_like(x)).topk(3).indices,
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_ops_replay_as_they_run_eagerly(device, name):
    def draws(function):
        pycnn.manual_seed(3)
        return [function(pycnn.arange(12.0, device=device)).tolist() for _ in range(5)]

    compiled = pycnn.compile(RANDOM[name])
    got = draws(compiled)
    assert got == draws(RANDOM[name]) and got[3] != got[4] and compiled.traces == 2


class Lion(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @pycnn.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state["m"] = pycnn.zeros_like(p)
                p.sub_(state["m"].mul_(0.9).add_(p.grad).sign(), alpha=group["lr"])


@pytest.mark.parametrize("kind", [optim.Adam, optim.RMSprop, Lion])
@pytest.mark.parametrize("good_steps", [1, 3])
def test_a_bad_label_leaves_weights_and_optimiser_alone(device, kind, good_steps):
    model, total = nn.Linear(2, 3, device=device), pycnn.zeros((), device=device)
    optimiser = kind(model.parameters())
    scheduler = optim.lr_scheduler.ExponentialLR(optimiser, 0.5)

    @pycnn.compile
    def step(x, y):
        optimiser.zero_grad()
        (loss := F.cross_entropy(model(x), y.long()[pycnn.arange(2, device=device)])).backward()
        optimiser.step()
        scheduler.step()
        total.add_(loss.detach())
        return loss

    def state():
        kept = [value for each in optimiser.state.values() for value in each.values()]
        # A GPU raises at the next read, by when the host has moved on, as it has eagerly.
        rate = scheduler.get_last_lr() if device.type == "cpu" else None
        return [each.tolist() for each in (*model.parameters(), *kept, total)], rate

    x, good = pycnn.ones(2, 2, device=device), pycnn.tensor([0, 2], device=device).int()
    for _ in range(good_steps):
        step(x, good)
    before = state()
    with pytest.raises(IndexError, match="index 3"):
        step(x, good + 1).item()
    assert state() == before
    assert step(x, good).isfinite() and state() != before


def test_a_bad_label_is_raised_by_a_replay(device):
    loss, x = pycnn.compile(F.cross_entropy), pycnn.zeros(1, 3, device=device)
    loss(x, pycnn.tensor([0], device=device))
    with pytest.raises(IndexError, match="index 3"):
        loss(x, pycnn.tensor([3], device=device)).item()


def test_timing_the_plan_changes_nothing():
    trainer = Trainer("cpu")
    step = pycnn.compile(trainer.step)
    step(*map(pycnn.tensor, small_batches(1)[0]))
    before, state = copy.deepcopy(trainer.model), pycnn.get_rng_state()
    grad, plan = trainer.model[0].weight.grad.clone(), step.plan()
    assert all(row.seconds is not None for row in plan.rows)
    assert "Conv bias+pool+relu" in str(plan)
    assert_same_state(trainer.model, before, 0)
    assert pycnn.equal(trainer.model[0].weight.grad, grad)
    assert pycnn.equal(pycnn.get_rng_state(), state)


USES_OF_A_GRADIENT = {  # each gives what it keeps
    "none": lambda w: None,
    "tensor": lambda w: w.grad,
    "view": lambda w: w.grad[1:],
    "detached": lambda w: w.grad.detach(),
    "numpy": lambda w: w.grad.numpy(),
    "scaled": lambda w: w.grad.mul_(2).tolist(),
    "tracked": lambda w: w.grad.requires_grad_().tolist(),
    "cleared": lambda w: setattr(w, "grad", None),
    "replaced": lambda w: setattr(w, "grad", w.grad * 2),
    "new_data": lambda w: setattr(w.grad, "data", w.grad * 2),
}


@pytest.mark.parametrize("use", USES_OF_A_GRADIENT)
@pytest.mark.parametrize("returned", [lambda w: None, lambda w: w.grad, lambda w: w.grad[:1]])
def test_a_gradient_that_is_kept_or_changed_is_not_used_again(use, returned):
    def scenario(wrap):
        w, kept = leaf([1, 2], "cpu"), []

        @wrap
        def step(x):
            w.grad = None
            (w * w * x).sum().backward()
            return returned(w)

        for n in range(12):
            result = step(pycnn.ones(2 if n != 9 else 1, device="cpu") * n)
            kept += [w.grad.tolist(), w.grad.requires_grad, result if n == 6 else None]
            del result
            kept.append(USES_OF_A_GRADIENT[use](w) if n in (4, 8) else None)
        return [each.tolist() if hasattr(each, "tolist") else each for each in kept]

    assert scenario(pycnn.compile) == scenario(lambda step: step)


def test_a_replay_makes_no_new_gradient_tensors():
    w = leaf([1, 2], "cpu")
    step = descent(w, optim.SGD([w], 0.1))
    step = pycnn.compile(step)
    for _ in range(3):
        step()
    first = weakref.ref(w.grad)
    step()
    assert w.grad is first()
