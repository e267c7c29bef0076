"""Writes format_1_states.safetensors, when run with pycnn as of commit 747a5a9.

Each case has a checkpoint after three steps, and the weights that three more steps led to.
"""

from pathlib import Path

import pycnn
from pycnn import nn, optim

PATH = Path(__file__).with_suffix(".safetensors")


class Block(nn.Module):
    """Its placeholders put `shift` and `skip` first in that format, and last in PyTorch."""

    def __init__(self):
        super().__init__()
        self.shift = self.skip = None
        self.gain, self.main = nn.Parameter(pycnn.ones(2)), nn.Linear(2, 2)
        self.shift, self.skip = nn.Parameter(pycnn.zeros(2)), nn.Linear(2, 2)

    def forward(self, x):
        return self.main(x).tanh() * self.gain + self.skip(x * x) + self.shift


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = None
        self.body = nn.Sequential(Block(), Block())
        self.head = nn.Linear(2, 1)

    def forward(self, x):
        return self.head(self.body(x))


def groups(net):
    return [{"params": [p for p in net.parameters() if p.ndim == rank]} for rank in (1, 2)]


def by_hand(net):
    return [*net.body[0].main.parameters(), *net.head.parameters()]


schedules = optim.lr_scheduler
CASES = {
    "adam": lambda net: (o := optim.Adam(net.parameters()), schedules.OneCycleLR(o, 0.1, 8)),
    "adamw": lambda net: (o := optim.AdamW(groups(net), 0.1), schedules.MultiStepLR(o, [4, 4])),
    "sgd": lambda net: (
        o := optim.SGD(groups(net), 0.05, 0.9, 0.5),
        schedules.LambdaLR(o, lambda step: 0.9**step),
    ),
    "rmsprop": lambda net: (o := optim.RMSprop(net.parameters()), schedules.ExponentialLR(o, 0.9)),
    "lbfgs": lambda net: (o := optim.LBFGS(net.parameters(), 0.1, 1), schedules.StepLR(o, 4)),
    "by_hand": lambda net: (o := optim.Adam(by_hand(net), 0.1), schedules.LinearLR(o)),
}


def three_steps(net, optimiser, scheduler):
    def closure():
        net.zero_grad()
        loss = (net(pycnn.linspace(-1, 1, 8).reshape(4, 2)) - 1).square().mean()
        loss.backward()
        return loss

    for _ in range(3):
        optimiser.step(closure)
        scheduler.step()


if __name__ == "__main__":
    from copy import deepcopy

    pycnn.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(1, 2, 2), nn.ConvTranspose2d(2, 1, 2), nn.Linear(2, 2))
    saved = {"seed 0": layers.state_dict()}
    for name, case in CASES.items():
        parts = (net := Net(), *case(net))
        three_steps(*parts)
        checkpoint = deepcopy([part.state_dict() for part in parts])
        three_steps(*parts)
        saved[name] = checkpoint, net.state_dict()
    pycnn.save(saved, PATH)
