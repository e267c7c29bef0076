"""Views alias as in PyTorch, for reads, writes and gradients."""

import copy
import pickle
import random

import numpy as np
import pytest
from frontend_helpers import assert_close, host, leaf
from peers import optional

import pycnn
import pycnn.nn.functional as F
from pycnn import nn, optim

torch = optional("torch")


def some_shape(rng, size):
    shape = []
    for _ in range(rng.choice([0, 1, 2, 3, 3, 3, 4])):
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    return tuple(rng.sample([*shape, size], len(shape) + 1))


def some_index(rng, shape):
    def item(n):
        start = rng.randrange(n)
        part = slice(start, rng.randint(start + 1, n), rng.choice([1, 1, 2]))
        return rng.choice([slice(None), slice(None), part, part, rng.randrange(-n, n)])

    index = [item(n) for n in shape[: rng.randint(0, len(shape))]]
    if len(shape) < 5 and rng.random() < 0.2:
        index.insert(rng.randint(0, len(index)), None)
    return tuple(index)


def derivation(rng, shape):
    """A line that makes a tensor from `x`."""
    rank, size = len(shape), int(np.prod(shape))
    lines = [f"x[{some_index(rng, shape)}]"] * 4 + [f"x.reshape({some_shape(rng, size)})"] * 2
    lines += [f"x.view({some_shape(rng, size)})", "x.flatten()", "x.contiguous()", "x.squeeze()"]
    lines += ["x.detach()", "x.clone()", "x * 1.5", "x.tanh()", "x * x"]
    if rank:
        dim, order = rng.randrange(rank), rng.sample(range(rank), rank)
        lines += [f"x.permute({order})"] * 3 + [f"x.sum({dim})", f"x.softmax({dim})"]
        lines += [f"x.index_select({dim}, numbers([{rng.randrange(shape[dim])}]))"]
        lines += [f"x.split(2, {dim})[-1]", f"x.chunk(2, {dim})[0]", f"x.unbind({dim})[-1]"]
    if rank < 5:
        lines += [f"x.expand({[2, *(rng.choice([1, 3]) if n == 1 else n for n in shape)]})"]
    if rank == 4:
        lines += ["F.avg_pool2d(x, 2, 1, 1).sum()"]
    return rng.choice(lines)


def write(rng, shape):
    """A line that changes `x`. `y` has its shape, and `z` is any tensor."""
    lines = ["x *= 0.5", "x += y", "x.mul_(y)", "x.copy_(y)", "x.relu_()", "x.tanh_()", "x.zero_()"]
    lines += ["x.clamp_(-0.4, 0.6)", "x.sub_(z.mean())", "x[y > 0] = 2", "x[x < 0.1] *= 3"]
    lines += [f"x[{some_index(rng, shape)}] {op}" for op in ("= z.mean()", "+= 1", "= -1.5")]
    if shape:
        lines += ["x[[-1]] = y[:1]", "x[0] = x[-1].clone()", "x[..., [0]] += 1"]
    return rng.choice(lines)


def execute(program, library, device):
    """The variables at the end, and the gradient of each leaf."""
    rng, leaves = np.random.default_rng(0), []

    def new(shape, tracked):
        x = library.tensor(rng.standard_normal(shape), device=device, requires_grad=tracked)
        leaves.extend([x] * tracked)
        return x

    names = {"new": new, "no_grad": library.no_grad, "F": library.nn.functional}
    names["numbers"] = lambda values: library.tensor(values, device=device)
    exec("\n".join(program), names)
    return [value for name, value in names.items() if name[0] == "t"], leaves, new


def outcome(program, library, device):
    tensors, leaves, new = execute(program, library, device)
    loss = sum((x * new(tuple(x.shape), False)).sum() for x in tensors)
    if loss.requires_grad:
        loss.backward()
    gradients = [x * 0 if x.grad is None else x.grad for x in leaves]
    return [host(x) for x in (*tensors, *gradients)], [x.is_contiguous() for x in tensors]


def random_program(seed, length=14):
    """Grows a program by the lines that PyTorch accepts, up to and with its backward pass."""
    rng = random.Random(seed)
    shape = some_shape(rng, rng.choice([24, 36, 48, 128]))
    program = [f"t0 = new({shape}, {rng.random() < 0.7}) * 1"]
    while len(program) < length:
        tensors = execute(program, torch, "cpu")[0]
        at = rng.choice([len(tensors) - 1, rng.randrange(len(tensors))])
        x, other = tensors[at], rng.randrange(len(tensors))
        line = f"x, z = t{at}, t{other}; "
        if rng.random() < 0.6:
            line += f"t{len(tensors)} = {derivation(rng, tuple(x.shape))}"
        elif 0 in x.stride():  # PyTorch lets some such writes through, with undefined results
            continue
        else:
            line += f"y = new({tuple(x.shape)}, {rng.random() < 0.4}); {write(rng, tuple(x.shape))}"
            line = f"with no_grad(): {line}" if rng.random() < 0.15 else line
        try:
            outcome([*program, line], torch, "cpu")
        except RuntimeError:
            continue
        program.append(line)
    return program


def check_program(seed, device):
    program = random_program(seed)
    print(*program, sep="\n")
    (got, contiguous), expected = outcome(program, pycnn, device), outcome(program, torch, "cpu")
    for ours, theirs in zip(got, expected[0], strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-9, 1e-9, strict=True)
    assert contiguous == expected[1]


@pytest.mark.parametrize("seed", range(120))
def test_random_program_matches_torch(seed):
    check_program(seed, "cpu")


@pytest.mark.parametrize("seed", range(1000, 1003))
def test_random_program_matches_torch_on_each_device(seed, device):
    check_program(seed, device)


def ramp(shape, tracked):
    return pycnn.linspace(-1, 1.1, int(np.prod(shape))).view(shape)


@pytest.mark.parametrize("seed", range(500, 530))
def test_random_program_compiles(seed):
    """The program runs on a tensor that outlives it, and its results must alias as in eager."""
    first, *lines = random_program(seed)
    code, outcomes = compile("\n".join(lines), "program", "exec"), []
    for wrap in (lambda function: function, pycnn.compile):
        state = execute([first], pycnn, "cpu")[0][0].detach()

        def step(state=state):
            names = {"new": ramp, "no_grad": pycnn.no_grad, "F": F, "numbers": pycnn.tensor}
            with pycnn.no_grad():
                exec(code, names := names | {"t0": state})
            return [value for name, value in names.items() if name[0] == "t"]

        step = wrap(step)
        for _ in range(3):
            results = step()
        state += 1
        outcomes.append([host(x).copy() for x in results])
    for got, expected in zip(*outcomes, strict=True):
        np.testing.assert_allclose(got, expected, 1e-6, 1e-6, strict=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(2000, 2100))
def test_more_random_programs(seed, device):
    check_program(seed, device)


VIEWS = {
    "index": lambda x: x[1, :, ::2],
    "view": lambda x: x.view(2, -1),
    "across_channels": lambda x: x.view(-1)[5:31],
    "permute": lambda x: x.permute(0, 2, 3, 1),
    "chunk": lambda x: x.chunk(3, 1)[1],
    "expand": lambda x: x[:, :1].expand(2, 4, 2, 4)[:, 3],
}


@pytest.mark.parametrize("name", VIEWS)
def test_view_aliases_for_reads_writes_and_gradients(name, device):
    numbers = np.arange(48.0).reshape(2, 3, 2, 4)
    w = leaf(numbers, device)
    base = w * 1
    view = VIEWS[name](base)
    chosen = np.isin(numbers, view.tolist())
    view.sum()  # makes a dense copy, which must not outlive the next write
    base += 1
    assert view.sum().item() == (numbers + 1)[chosen].sum()
    view *= 3
    assert_close(base, np.where(chosen, 3, 1) * (numbers + 1), 0)
    base.sum().backward()
    assert_close(w.grad, np.where(chosen, 3, 1), 0)
    for alias in (w.data, w.detach()):
        VIEWS[name](alias).sub_(1)
    assert_close(w, numbers - 2 * chosen, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("cut", ["a", "a[7:]", "a[1::2, 1:]", "a.swapaxes(1, 3)"])
def test_a_batch_of_a_view_reads_only_its_rows(cut, dtype, rng, monkeypatch):
    a, rows = rng.integers(0, 99, (100, 3, 4, 4)).astype(dtype), [5, -1, 0]
    device, written = pycnn.device("cpu"), []
    views = [eval(cut, {"a": a}), pycnn.from_numpy(eval(cut, {"a": a}))]
    run = device.run
    monkeypatch.setattr(device, "run", lambda p, *b: (written.append(b[-1].nbytes), run(p, *b)))
    assert_close(views[1][rows], views[0][rows], 0)
    assert max(written) <= a[rows].nbytes * 2
    with pytest.raises(IndexError):
        views[1][[len(views[0])]]


def test_overlapping_copy_reads_the_old_values():
    x = pycnn.arange(100.0)
    x[1:] = x[:-1]
    assert x.tolist() == [0, *range(99)]


@pytest.mark.parametrize("cut", [lambda x: x[:64].view(8, 8), lambda x: x.view(8, 16)[:, 8:].t()])
def test_kernels_write_through_views(cut):
    flat, statistics = pycnn.ones(128), pycnn.zeros(2, 2)
    w = nn.Parameter(cut(flat))
    optimiser = optim.SGD([w], 0.25)
    for _ in range(2):
        optimiser.zero_grad()
        w.sum().backward()
        optimiser.step()
    assert (w.sum().item(), flat.sum().item()) == (32, 96)
    F.batch_norm(pycnn.ones(3, 2), statistics[:, 0], statistics[:, 1], training=True, momentum=1)
    assert statistics.tolist() == [[1, 0], [1, 0]]


def test_views_work_in_a_compiled_function():
    state = pycnn.zeros(2, 3, 2, 2)
    flat = state.view(2, -1)

    @pycnn.compile
    def step(x):
        flat[:, 3:7] += x.t()
        return flat.sum(1), state[1]

    for count in (1, 2, 3):
        total, row = step(pycnn.ones(4, 2))
        assert total.tolist() == [4 * count] * 2
        state[0, 0, 0, 0] = 0
    row.zero_()
    assert flat.sum(1).tolist() == [12, 0]


@pytest.mark.parametrize("cut", [lambda a: a, lambda a: a[1, :, ::2], lambda a: a.swapaxes(1, 3)])
def test_from_numpy_shares(cut, rng):
    array = cut(rng.standard_normal((2, 3, 4, 5)))
    x, expected = pycnn.from_numpy(array), array * 2 + 1
    x.sum()
    array *= 2
    assert_close(x.sum(), array.sum())
    x += 1
    assert_close(array, expected, 0)


def test_numpy_shares_for_as_long_as_the_array_lives():
    x = pycnn.zeros(2, 3, 2, 2)
    flat, array = x.view(2, -1), x[1].numpy()
    flat.sum()
    array[:] = 1
    assert flat.sum().item() == 12
    x += 1
    assert array.sum() == 24
    array[:] = 0
    del array
    assert flat.sum().item() == 12 and not x.root.is_shared


def test_a_write_that_cannot_be_shared_raises(device, monkeypatch):
    x = pycnn.ones(2, 3, 2, 2, device=device)
    with pytest.raises(ValueError, match="read-only"):
        (x.view(-1) if device.type == "cpu" else x).numpy()[0] = 0
    monkeypatch.setenv("PYCNN_DEVICE", device.name)
    line = np.ones(3, np.float32)
    y = pycnn.from_numpy(line[::-1] if device.type == "cpu" else line)
    with pytest.raises(RuntimeError, match="cannot share"):
        y[0] = 0
    assert nn.Parameter(y).data.zero_().sum().item() == 0


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("as_argument", [False, True])
def test_the_array_of_a_flattened_image_follows_it(compiled, as_argument):
    start = np.arange(24.0).reshape(2, 3, 2, 2)
    x = pycnn.tensor(start)
    flat, part = x.view(2, -1).numpy(), x.view(-1)[1:6].numpy()
    add, args = ((lambda y: y.add_(1)), [x]) if as_argument else ((lambda: x.add_(1)), [])
    add = pycnn.compile(add) if compiled else add
    for count in range(1, 5):
        add(*args)
        np.testing.assert_array_equal(flat, start.reshape(2, -1) + count)
        np.testing.assert_array_equal(part, start.ravel()[1:6] + count)
    del flat, part
    assert not x.root.is_shared


def test_a_reshaped_array_is_shared_or_read_only():
    w = pycnn.ones(2, 3, 2, 2)
    w.numpy().reshape(2, 3, 4)[0] = 0
    assert w.sum().item() == 12
    for flat in (w.numpy().reshape(2, -1), np.ravel(w.numpy()[1])):
        with pytest.raises(ValueError, match="read-only"):
            flat *= 0
    assert type(w.numpy() + 1) is np.ndarray and w.numpy().astype(float).ravel().flags.writeable


def test_a_write_that_autograd_would_miss_raises():
    w = leaf([1, 2], "cpu")
    with pytest.raises(RuntimeError, match="or a view of one"):
        w[0].zero_()
    h = w * 1
    with pycnn.no_grad():
        first = h[0]
    with pytest.raises(RuntimeError, match="made under no_grad"):
        first.mul_(2)
    y = h.exp()
    y[1:].zero_()
    with pytest.raises(RuntimeError, match="changed in place after"):
        y.sum().backward()


def test_a_write_to_the_saved_data_itself_raises():
    w, data = leaf([1, 2], "cpu"), pycnn.ones(2).data
    y = (w * data).sum()
    data[1:].zero_()
    with pytest.raises(RuntimeError, match="changed in place after"):
        y.backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_reads_weights_changed_through_data(device, compiled):
    layer = nn.Linear(8, 8, device=device)

    def step(x):
        layer.weight.data.fill_(1)
        x = x.clone().requires_grad_()
        with pycnn.precision("bfloat16"):
            y = layer(x).sum()
        layer.weight.data[:4].mul_(3)
        return pycnn.autograd.grad(y, x)[0]

    step = pycnn.compile(step) if compiled else step
    for _ in range(3):
        assert step(pycnn.ones(1, 8, device=device)).tolist() == [[16] * 8]


def test_an_array_taken_after_the_forward_pass_does_not_change_the_gradient():
    x, w = leaf([[1, 2]], "cpu"), leaf([[3, 4]], "cpu")
    y = F.linear(x, w)
    w.numpy()[:] = 0
    y.backward()
    assert x.grad.tolist() == [[3, 4]]


def test_the_tensor_class_refuses_what_it_could_mistake():
    for arguments in ([(2, 3)], [np.ones(2, np.float32)]):
        with pytest.raises(TypeError, match=r"pycnn\.tensor"):
            pycnn.Tensor(*arguments)


def test_a_deep_copy_keeps_its_own_aliases():
    x = pycnn.zeros(2, 3)
    twin, row = copy.deepcopy([x, x[1]])
    row += 1
    assert (twin.sum().item(), x.sum().item()) == (3, 0)


@pytest.mark.parametrize("dtype", [pycnn.float32, pycnn.bfloat16, pycnn.bool])
def test_tensors_pickle(dtype, device):
    x = pycnn.arange(4800, device=device).view(200, 2, 3, 4).to(dtype)[1:2]
    twin = pickle.loads(data := pickle.dumps(x))
    assert twin.form == x.form and twin.tolist() == x.tolist() and len(data) < 1000


def test_parameters_pickle_with_their_ties_and_attributes():
    w = nn.Parameter(pycnn.ones(2))
    w.fast = 3
    for a, b in (pickle.loads(pickle.dumps([w, w])), copy.deepcopy([w, w])):
        assert a is b and type(a) is nn.Parameter and a.requires_grad and a.fast == 3
    twin = copy.copy(w)
    twin.data.zero_()
    assert type(twin) is nn.Parameter and twin.fast == 3 and not w.any()


def test_a_bad_index_leaves_the_tensor_as_it_was(device):
    x, rows = pycnn.ones(3, 2, device=device), pycnn.tensor([0, 3], device=device)
    for write in (lambda: x.__setitem__(rows, 5), lambda: x.index_add_(0, rows, x[:2])):
        with pytest.raises(IndexError, match="index 3"):
            write()
            x.tolist()
        assert x.tolist() == [[1, 1]] * 3
