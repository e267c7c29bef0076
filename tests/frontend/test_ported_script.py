"""An ordinary PyTorch script, run with either library's name, and its data loaders."""

import numpy as np
import pytest
from frontend_helpers import assert_close

import pycnn
from pycnn.utils import data

torch = pytest.importorskip("torch")


def script(m, optimiser_name, compiled=lambda step: step):
    nn, F, loading = m.nn, m.nn.functional, m.utils.data
    rng = np.random.default_rng(0)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4)
            self.fc = nn.Linear(36, 3)

        def forward(self, x):
            x = F.max_pool2d(F.silu(self.norm(self.conv(x))), 2)
            return F.log_softmax(self.fc(x.view(x.size(0), -1)), dim=1)

    device = m.device("cpu")
    model = Net().to(device)
    for parameter in model.parameters():
        parameter.data.copy_(m.as_tensor(rng.normal(0, 0.3, tuple(parameter.shape))))
    images = m.from_numpy(rng.integers(0, 256, (20, 1, 8, 8), np.uint8))
    loader = loading.DataLoader(loading.TensorDataset(images, m.arange(20).clamp(0, 2)), 8)
    optimiser = getattr(m.optim, optimiser_name)(model.parameters(), lr=0.01)
    schedule = m.optim.lr_scheduler.StepLR(optimiser, step_size=1, gamma=0.5)

    @compiled
    def step(x, y):
        optimiser.zero_grad()
        loss = -model(x.flip(3).float() / 255)[m.arange(len(y)), y].mean()
        loss.backward()
        optimiser.step()
        return loss

    losses, confusion = [], m.zeros(3, 3)
    for _ in range(2):
        losses += [step(x.to(device, non_blocking=True), y).item() for x, y in loader]
        schedule.step()
    model.eval()
    with m.set_grad_enabled(False):
        for x, y in loader:
            scores = model(x / 255)
            for true, predicted in zip(y, scores.topk(2).indices[:, 0], strict=True):
                confusion[true, predicted] += 1
    assert m.is_grad_enabled() and not scores.requires_grad
    return losses, confusion, *model.state_dict().values()


@pytest.mark.parametrize("optimiser", ["SGD", "Adadelta"])
@pytest.mark.parametrize("options", [(), (pycnn.compile,)], ids=["eager", "compiled"])
def test_a_script_ports_by_its_imports(optimiser, options):
    ours, theirs = script(pycnn, optimiser, *options), script(torch, optimiser)
    for got, expected in zip(ours, theirs, strict=True):
        assert_close(got, expected, 1e-4)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_epoch_has_each_example_once(workers):
    numbers = data.TensorDataset(pycnn.arange(11))

    def epochs():
        seeded = pycnn.Generator().manual_seed(1)
        train, test = data.random_split(numbers, [0.7, 0.3], seeded)
        loader = data.DataLoader(train, 3, True, num_workers=workers, generator=seeded)
        assert len(loader) == 3 and len(data.DataLoader(train, 3, drop_last=True)) == 2
        held = [int(x) for (x,) in test]
        return [[n for (x,) in loader for n in x.tolist()] + held for _ in range(2)]

    first, second = epochs()
    assert first != second and sorted(first) == sorted(second) == list(range(11))
    assert epochs() == [first, second]


def test_examples_of_any_form_are_collated():
    class Doubled(data.TensorDataset):
        def __getitem__(self, row):
            x = 2 * super().__getitem__(row)[0]
            return {"x": x, "rest": (np.float32([row]), torch.tensor([row]), row, f"{row}.png")}

    (batch,) = data.DataLoader(Doubled(pycnn.arange(2)), 2)
    *numbers, names = batch["rest"]
    assert batch["x"].tolist() == [0, 2] and names == ("0.png", "1.png")
    assert [each.tolist() for each in numbers] == [[[0], [1]], [[0], [1]], [0, 1]]
    assert [each.dtype for each in numbers] == [pycnn.float32, pycnn.int64, pycnn.int64]
