"""Pretrained features against training from scratch, with few images of each class.

python examples/transfer_learning.py --data cifar10

This is Zeiler and Fergus's experiment: only a new head is trained on the pretrained net.
"""

import argparse
from dataclasses import replace

import numpy as np

import pycnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="cifar10")
parser.add_argument("--model", default="resnet18")
parser.add_argument("--weights", default="timm/resnet18.a1_in1k")
parser.add_argument("--sizes", type=int, nargs="+", default=[15, 30, 45, 60], help="images a class")
parser.add_argument("--image-size", type=int, help="smaller than the model's own is faster")
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()

data = pycnn.data.load(args.data)
if data.test is None:
    data = data.holding_out(pycnn.data.Fold(0, 5))
by_class = [np.flatnonzero(data.train.labels == label) for label in range(len(data.classes))]
options = {"image_size": args.image_size, "epochs": args.epochs, "progress": False}

print("images a class  pretrained  from scratch")
for size in args.sizes:
    few = replace(data, train=data.train.take(np.concatenate([rows[:size] for rows in by_class])))
    pretrained = pycnn.fit(args.model, few, weights=args.weights, freeze=True, **options)
    scratch = pycnn.fit(args.model, few, **options)
    print(f"{size:14}  {pretrained.test_accuracy:10.1%}  {scratch.test_accuracy:12.1%}", flush=True)
