"""Prints how long this process takes over deep-mnist's first step, given DEVICE and PRECISION."""

import json
import sys
import time

from pycnn.bench import workloads
from pycnn.bench.implementations.with_pycnn import Library
from pycnn.bench.nets import TrainingStep
from pycnn.bench.session import checked_setup


def first_step(device: str, precision: str) -> dict[str, float]:
    """From an open device to the first loss: uploads, compilation and tuning all count."""
    setup = checked_setup(device, precision)
    case = (
        TrainingStep("lenet5", "step", setup, 2)
        if setup.simulated
        else TrainingStep("deep-mnist", "step", setup)
    )
    values, _ = case.prepare()
    library = Library(setup, "compiled")
    start = time.perf_counter()
    loss = workloads.training_step(
        library, workloads.loaded(library, case, values), values
    )().item()
    return {"loss": loss} | ({} if setup.simulated else {"seconds": time.perf_counter() - start})


if __name__ == "__main__":
    print(json.dumps(first_step(*sys.argv[1:])))
