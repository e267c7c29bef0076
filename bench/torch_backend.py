"""One PyTorch training loop on torchvision's models: eager, with Inductor, and with pycnn.

python bench/torch_backend.py [MODEL...]

It needs torchvision. Inductor keeps what it compiles, so it starts sooner in a second run.
"""

import argparse
import time
from collections.abc import Callable
from statistics import geometric_mean

import torch
import torch.nn.functional as F
import torchvision

MODELS = (
    "alexnet",
    "vgg11",
    "resnet18",
    "resnet50",
    "squeezenet1_1",
    "mobilenet_v2",
    "efficientnet_b0",
)
BACKENDS = "eager", "inductor", "pycnn"
WARM_UP = 2

Step = Callable[[], torch.Tensor]


def training_step(name: str, backend: str, options: argparse.Namespace) -> Step:
    torch.manual_seed(0)
    arranged = torch.channels_last if options.channels_last else torch.contiguous_format
    model = torchvision.models.get_model(name).to(options.device, memory_format=arranged)
    x = torch.randn(options.batch_size, 3, options.size, options.size)
    x = x.to(options.device, memory_format=arranged)
    y = torch.randint(1000, (options.batch_size,), device=options.device)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    model.train(not options.inference)
    if backend != "eager":
        model = torch.compile(model, backend=backend)

    @torch.set_grad_enabled(not options.inference)
    def step() -> torch.Tensor:
        optimiser.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=options.autocast):
            loss = F.cross_entropy(model(x), y)
        if loss.requires_grad:
            loss.backward()
            optimiser.step()
        return loss

    return step


def timed(step: Step) -> tuple[float, float]:
    """The seconds, and the loss, reading which waits for the device."""
    start = time.perf_counter()
    loss = step().item()
    return time.perf_counter() - start, loss


def compare(name: str, options: argparse.Namespace) -> float:
    """The back ends take turns, and each is judged by its best step. Gives pycnn's lead."""
    torch.compiler.reset()
    steps, first = [], []
    for backend in BACKENDS:
        steps.append(training_step(name, backend, options))
        first.append(timed(steps[-1]))
    (_, expected), _, (_, loss) = first
    if not abs(loss - expected) <= (2e-2 if options.autocast else 1e-3) * expected:
        raise SystemExit(f"{name}: the first loss is {loss}, but PyTorch's is {expected}.")
    rounds = [[timed(step)[0] for step in steps] for _ in range(WARM_UP + options.rounds)]
    *theirs, ours = best = list(map(min, zip(*rounds[WARM_UP:], strict=True)))
    times = "".join(f"{seconds * 1e3:10.1f}" for seconds in best)
    starts = "".join(f"{seconds:10.1f}" for seconds, _ in first[1:])
    print(f"{name:20}{times}{min(theirs) / ours:9.2f}x{starts}", flush=True)
    return min(theirs) / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--autocast", action="store_true", help="in bfloat16")
    parser.add_argument("--inference", action="store_true", help="in eval mode, with no gradients")
    parser.add_argument("--channels-last", action="store_true")
    options = parser.parse_args()
    # The first compilation imports much of PyTorch, which neither back end should pay for.
    torch.compile(torch.nn.Linear(1, 1), backend="eager")(torch.ones(1))
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {options}")
    print(f"{'':20}{'a step (ms)':>30}{'':10}{'first step (s)':>20}")
    print(f"{'':20}" + "".join(f"{each:>10}" for each in (*BACKENDS, "lead", *BACKENDS[1:])))
    leads = [compare(name, options) for name in options.models]
    print(f"Leads: geometric mean {geometric_mean(leads):.2f}x, least {min(leads):.2f}x.")


if __name__ == "__main__":
    main()
