"""How many steps a four-layer net needs to reach one training error, with ReLU and with tanh.

python examples/relu_vs_tanh.py --data cifar10

This is the first figure of the 2012 AlexNet paper. Each activation gets its best learning rate.
"""

import argparse

import pycnn
from pycnn import nn


def net(activation, classes):
    layers = []
    for channels, filters in ((3, 32), (32, 32), (32, 64)):
        layers += [nn.Conv2d(channels, filters, 5, padding=2), activation(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, classes))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="cifar10", help="32x32 colour images")
parser.add_argument("--error", type=float, default=0.25)
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--rates", type=float, nargs="+", default=[0.003, 0.01, 0.03])
args = parser.parse_args()

data = pycnn.data.load(args.data)
recipe = {"optimiser": "sgd", "schedule": "constant", "weight_decay": 0.0, "standardise": True}
for activation in (nn.ReLU, nn.Tanh):
    reached = []
    for rate in args.rates:
        pycnn.manual_seed(0)
        model = net(activation, len(data.classes)).to(pycnn.device())
        run = pycnn.fit(model, data, lr=rate, epochs=args.epochs, progress=False, **recipe)
        reached += [(at["step"], rate) for at in run.history if 1 - at["accuracy"] <= args.error]
    result = "{} steps at rate {}".format(*min(reached)) if reached else "not reached"
    print(f"{activation.__name__}: {args.error:.0%} training error: {result}")
