"""A compiled module in an ordinary loop, and whole steps of other shapes than the usual one."""

import copy
import pickle

import numpy as np
import pytest
from frontend_helpers import assert_close, assert_same_state, leaf, small_batches, small_net
from peers import optional

import pycnn
import pycnn.nn.functional as F
from pycnn import nn, optim
from pycnn.compile.report import title

torch = optional("torch")


def once(model, x, y):
    F.cross_entropy(model(x), y).backward()


def thrice(model, x, y):
    outputs = [model(x * 2), model(x[:3]), model(x)]
    (F.cross_entropy(outputs[0] + outputs[2], y) + outputs[1].square().mean()).backward()


def backward_twice(model, x, y):
    loss = F.cross_entropy(model(x), y)
    loss.backward(retain_graph=True)
    with pycnn.no_grad():
        model(x + 1)
    loss.backward()


def behind_eager_layers(model, x, y):
    once(model, x * model[0].bias.mean(), y)


def result_changed_in_place(model, x, y):
    F.cross_entropy(model(x).mul_(2), y).backward()


def train(device, wrap, loop):
    pycnn.manual_seed(0)
    plain = small_net(nn).append(nn.Dropout(0.25)).to(device)
    model = wrap(plain)
    optimiser = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for batch in small_batches(4):
        optimiser.zero_grad()
        loop(model, *(pycnn.tensor(each, device=device) for each in batch))
        optimiser.step()
    return model


LOOPS = [once, thrice, backward_twice, behind_eager_layers, result_changed_in_place]


@pytest.mark.parametrize(("device", "loop"), [*(("cpu", x) for x in LOOPS), ("sim", thrice)])
def test_an_ordinary_loop(device, loop):
    model, expected = (train(device, wrap, loop) for wrap in (pycnn.compile, lambda m: m))
    assert_same_state(model, expected, 1e-4)
    assert_close(model[0].weight.grad, expected[0].weight.grad, 1e-4)
    assert model.traces == (4 if loop in (thrice, backward_twice) else 2)


def test_both_passes_are_fused():
    rows = [title(row.problem) for row in train("cpu", pycnn.compile, once).plan().rows]
    assert "Conv bias+pool+relu" in rows and "ConvWgrad pooled+bias" in rows
    assert "MaxPoolGrad" not in rows


def test_it_is_the_module_in_every_other_way():
    class Net(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].eval()
            return self

    plain = Net(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model, parent = pycnn.compile(plain), nn.Module()
    parent.body = model
    assert isinstance(model, Net) and len(model) == 2 and pycnn.compile(model) is model
    assert list(parent.state_dict()) == [f"body.{name}" for name in plain.state_dict()]
    assert model.train() is model and plain.training and not plain[1].training
    assert not parent.eval().body.training and not plain.training
    assert parent.double().body(pycnn.ones(1, 2).double()).dtype == pycnn.float64
    assert repr(model) == repr(plain) and model[:1](pycnn.ones(1, 2).double()).shape == (1, 2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_compiled_and_apart(clone):
    model, x = pycnn.compile(nn.Linear(2, 1)), pycnn.ones(1, 2)
    before, twin = model(x).item(), clone(model)
    nn.init.zeros_(model.weight)
    assert twin(x).item() == before != model(x).item() and twin.traces == 1


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.a, self.b = nn.Linear(2, 3), nn.Linear(3, 1), nn.Linear(3, 1)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return {"a": self.a(hidden), "b": self.b(hidden), "best": hidden.argmax(1)}


def test_an_unused_output_leaves_its_gradients_unset():
    plain = TwoHeads()
    model, x = pycnn.compile(copy.deepcopy(plain)), pycnn.randn(4, 2)
    for heads in ("a", "ab", "a", "b", "ab"):
        for each in (plain, model):
            each.zero_grad()
            outputs = each(x)
            sum(outputs[head].sum() for head in heads).backward()
        assert (model.a.bias.grad is None, model.b.bias.grad is None) == (
            heads == "b",
            heads == "a",
        )
        assert_close(model.body.weight.grad, plain.body.weight.grad)
    assert model.traces == 2


def test_hooks_see_what_they_see_eagerly():
    def seen(wrap):
        pycnn.manual_seed(0)
        model, found, x = wrap(TwoHeads()), [], pycnn.ones(1, 2)
        model.a.weight.register_hook(lambda grad: found.append(grad.tolist()))
        for at in range(7):
            if at == 4:
                model.body.register_forward_hook(
                    lambda module, args, y: (
                        y.register_hook(lambda g: found.append(g.tolist())) and y
                    )
                )
            y = model(x * at)["a"]
            found.append("between")
            y.sum().backward()
        return found

    assert seen(pycnn.compile) == seen(lambda model: model)


def test_backward_raises_where_it_does_eagerly():
    model, x = pycnn.compile(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))), pycnn.ones(1, 2)
    for _ in range(3):
        (y := model(x)).backward()
        with pytest.raises(RuntimeError, match="already been through"):
            y.backward()
        y = model(x)
        nn.init.ones_(model[1].weight)
        with pytest.raises(RuntimeError, match="changed in place"):
            y.backward()


def test_backward_raises_if_a_weight_that_it_needs_has_been_replaced():
    model, x = pycnn.compile(nn.Conv2d(1, 1, 1)), pycnn.ones(1, 1, 1, 1, requires_grad=True)
    *_, first, second = (model(x) for _ in range(4))
    model.bias.data = model.bias.data + 1
    first.backward()
    model.weight.data = model.weight.data * 2
    with pytest.raises(RuntimeError, match="changed in place"):
        second.backward()


def test_a_second_derivative_that_cannot_be_had_is_refused():
    model = pycnn.compile(nn.Sequential(nn.Linear(2, 2), nn.Dropout()))
    y = [model(pycnn.ones(1, 2)) for _ in range(3)][-1]
    with pytest.raises(RuntimeError, match="Compile the whole step"):
        pycnn.autograd.grad(y.square().sum(), model[0].weight, create_graph=True)


def test_programs_share_one_block_of_memory():
    model = small_net(nn)
    step = pycnn.compile(lambda x: (model.zero_grad(), model(x).mean().backward()))
    for size in (2, 2, 30, 30, 90, 90, 2, 30):
        step(pycnn.ones(size, 3, 8, 8))
    (arena,) = step._programs._arenas.values()
    block = arena.reserve(0)
    assert len(arena.bindings) == 3 and step.traces == 6
    for binding in arena.bindings:
        temporaries = binding.memory.keys() - binding.storages.keys()
        assert all(np.shares_memory(binding.memory[each], block) for each in temporaries)


def weights_from(library, model, seed):
    rng = np.random.default_rng(seed)
    state = {k: rng.normal(0, 0.3, tuple(v.shape)) for k, v in model.state_dict().items()}
    model.double().load_state_dict({name: library.tensor(x) for name, x in state.items()})
    return model


def gradient_penalty(library, wrap_step, wrap_critic, dropout=0.0):
    nn, rng = library.nn, np.random.default_rng(0)
    layers = nn.Conv2d(2, 4, 3, 2), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(16, 5), nn.Tanh()
    critic = weights_from(library, nn.Sequential(*layers, nn.Dropout(dropout), nn.Linear(5, 1)), 1)
    critic, optimiser = (
        wrap_critic(critic),
        library.optim.Adam(critic.parameters(), 0.01, (0.0, 0.9)),
    )

    @wrap_step
    def step(real, fake, share):
        optimiser.zero_grad()
        mixed = (share * real + (1 - share) * fake).requires_grad_()
        (slope,) = library.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.flatten(1).norm(2, dim=1) - 1).square().mean()
        loss = critic(fake).mean() - critic(real).mean() + 10 * penalty
        loss.backward()
        optimiser.step()
        return loss

    shapes = (3, 2, 5, 5), (3, 2, 5, 5), (3, 1, 1, 1)
    library.manual_seed(0)
    losses = [step(*(library.tensor(rng.random(x)) for x in shapes)).item() for _ in range(5)]
    return losses, step, critic


def as_it_is(function):
    return function


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_gradient_penalty_compiles(dropout):
    expected = gradient_penalty(pycnn, as_it_is, as_it_is, dropout)[0]
    losses, step, _ = gradient_penalty(pycnn, pycnn.compile, as_it_is, dropout)
    assert losses == pytest.approx(expected, 1e-9) and (step.traces, step.recordings) == (2, 1)
    losses = gradient_penalty(pycnn, as_it_is, pycnn.compile, dropout)[0]
    assert losses == pytest.approx(expected, 1e-9)


def test_a_compiled_gradient_penalty_matches_pytorch():
    expected = gradient_penalty(torch, as_it_is, as_it_is)[0]
    assert gradient_penalty(pycnn, pycnn.compile, as_it_is)[0] == pytest.approx(expected, 1e-7)


def scheduled(library, wrap, device="cpu", after_step=lambda at: None):
    class Adamish(library.optim.Optimizer):
        @library.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    state = self.state[p]
                    state["t"] = state.get("t", 0) + 1
                    if "v" not in state:
                        state["v"] = library.zeros_like(p)
                    state["v"].mul_(0.9).add_(p.grad * p.grad, alpha=0.1)
                    size = (state["v"] / (1 - 0.9 ** state["t"])).sqrt() + 1e-3
                    p.sub_(p.grad / size, alpha=group["lr"])

    model = weights_from(library, library.nn.Linear(3, 2), 2).to(device)
    optimisers = [Adamish(model.parameters(), {"lr": 0.1})]
    scheduler = library.optim.lr_scheduler.CosineAnnealingLR(optimisers[0], 10)

    @wrap
    def step(x):
        model.zero_grad()
        (loss := model(x).square().mean()).backward()
        for optimiser in optimisers:
            optimiser.step()
        return loss

    losses, x = [], library.tensor(np.arange(6.0).reshape(2, 3)).to(device)
    for at in range(8):
        losses.append(step(x).item())
        scheduler.step()
        after_step(at)
    return losses


def test_an_optimiser_of_ones_own_with_a_schedule_matches_pytorch():
    expected = scheduled(torch, as_it_is)
    assert scheduled(pycnn, as_it_is) == pytest.approx(expected, 1e-9)
    assert scheduled(pycnn, pycnn.compile) == pytest.approx(expected, 1e-9)


def test_a_schedule_is_not_planned_again_at_each_step(device, monkeypatch):
    expected, planned, counts, plan = scheduled(pycnn, as_it_is, device), [], [], device.plan
    device.forget_plans()
    monkeypatch.setattr(device, "plan", lambda problem: planned.append(problem) or plan(problem))
    losses = scheduled(pycnn, pycnn.compile, device, lambda at: counts.append(len(planned)))
    assert losses == pytest.approx(expected, 1e-9) and 0 < counts[2] == counts[-1]


def test_a_function_passes_gradients_to_its_arguments():
    product = pycnn.compile(lambda a, b: (a * b).tanh())
    for value in range(4):
        a, b = leaf([0.0], "cpu"), leaf([value], "cpu")
        product(a, b * 2).backward()
        assert (a.grad.item(), b.grad.item()) == (2 * value, 0)
    assert product.traces == 2


def test_a_write_through_data_between_the_passes_acts_as_it_does_eagerly():
    found, model = [], small_net(nn)
    model.insert(6, nn.Conv2d(8, 8, 1))
    for each in (copy.deepcopy(model), pycnn.compile(model)):
        for x, y in small_batches(4):
            each.zero_grad()
            loss = F.cross_entropy(each(pycnn.tensor(x)), pycnn.tensor(y))
            for parameter in each.parameters():
                parameter.data.neg_().add_(0.1)
            loss.backward()
        found.append([parameter.grad for parameter in each.parameters()])
    assert each.traces == 2
    for got, expected in zip(*found, strict=True):
        assert_close(got, expected, 1e-4)


@pytest.mark.parametrize("autocast", [lambda: pycnn.autocast("cpu"), pycnn.cuda.amp.autocast])
def test_a_step_that_uses_autocast_is_replayed(autocast):
    model, x = nn.Linear(4, 3), pycnn.randn(2, 4)

    def forward():
        with autocast(), pycnn.no_grad():
            return model(x)

    compiled = pycnn.compile(forward)
    for _ in range(4):
        assert compiled().dtype == forward().dtype
        assert_close(compiled(), forward(), 1e-2)
    assert compiled.traces == 2
