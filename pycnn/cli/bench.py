"""`pycnn bench`"""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pycnn.cli.frame import DeviceOption, JsonOption, emit
from pycnn.terminal import note

_SUITES = (
    "Layers: small, models, a model's name, resnet50, vgg16, deepbench, untuned, dense, tiny. "
    "Tensors: small, large, tiny. Steps: small, models, untuned, classics."
)


def bench(
    kind: Annotated[
        str,
        typer.Argument(
            help="conv, pool, relu, softmax, ops (the rest), gemm, block, step, probes."
        ),
    ] = "conv",
    shape: Annotated[
        str | None,
        Option(help="n=6,c=21,h=19,w=23,k=35,r=3,s=5; also stride, pad, dilation, groups."),
    ] = None,
    suite: Annotated[str | None, Option(help=_SUITES, show_default="small")] = None,
    model: Annotated[str, Option(help="For step: models, separated by commas.")] = "",
    batch_size: Annotated[int | None, Option(min=1, help="For step.")] = None,
    passes: Annotated[str, Option("--pass", help="Only these, such as forward,wgrad.")] = "",
    algorithm: Annotated[str, Option(help="direct, im2col, implicit, winograd or wgmma.")] = "auto",
    precision: Annotated[str, Option(help="float32, tf32, bfloat16, float16 or auto.")] = "float32",
    against: Annotated[
        str | None, Option(help="torch,numba,numpy, or none.", show_default="torch, if installed")
    ] = None,
    torch_modes: Annotated[
        str,
        Option(
            help="PyTorch's fastest counts; compile is slow to warm up. default, which is PyTorch "
            "with no settings, gets a row of its own."
        ),
    ] = "nchw,channels-last,compile,default",
    cache: Annotated[str, Option(help="warm, or cold: kernels rotate through buffers.")] = "warm",
    rounds: Annotated[int, Option(min=1, help="Turns for each implementation.")] = 5,
    roofline: Annotated[bool, Option(help="Measure the peak arithmetic and bandwidth.")] = True,
    memory: Annotated[bool, Option("--memory", help="For step: memory instead of time.")] = False,
    plan_only: Annotated[
        bool,
        Option("--plan-only", help="For step, on the simulator: count launches and bytes, unrun."),
    ] = False,
    steps: Annotated[int, Option(min=1, help="For --memory: steps to watch for growth.")] = 10,
    save: Annotated[Path | None, Option(help="Keep the JSON here, case by case.")] = None,
    compare: Annotated[Path | None, Option(help="A saved run, to show speed-ups over.")] = None,
    csv: Annotated[Path | None, Option(help="Write the rows here.")] = None,
    plot: Annotated[Path | None, Option(help="Write a roofline plot here.")] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time kernels or training steps beside peers. Each is checked before it is timed."""
    from pycnn.bench import catalogue, display, results
    from pycnn.bench.session import Session, checked_setup

    require_writable(save, csv, plot)
    setup = checked_setup(device, precision, algorithm, cache)
    cases = catalogue.cases(kind, setup, suite, shape, split(model), batch_size, split(passes))
    if plot and (setup.simulated or not roofline or kind not in ("conv", "gemm", "block")):
        raise ValueError("A roofline plot needs the roofline, and times of conv, gemm or block.")
    if against is None:
        against = "torch" if find_spec("torch") and not setup.simulated else "none"
    peers = [] if against == "none" else split(against)
    saved = results.read_saved(compare, kind, setup.precision) if compare else ()
    session = Session(kind, setup, peers, split(torch_modes), rounds, saved)
    if memory and plan_only:
        raise ValueError("Give only one of --memory and --plan-only.")
    if plan_only:
        finished = session.run_plans(cases)
    else:
        finished = session.run_memory(cases, steps) if memory else session.run(cases, roofline)
    for count, case in enumerate(finished, 1):
        note(f"[{count}/{len(cases) - len(session.skipped)}] {case.name} {case.pass_name}")
        if save:
            results.write_json(save, session.report())
    report = session.report()
    emit(report, as_json, *display.paragraphs(report))
    if csv:
        results.write_csv(csv, session.rows)
    if plot:
        display.plot_roofline(report, plot)
    if session.failures:
        raise typer.Exit(1)


def require_writable(*paths: Path | None) -> None:
    from pycnn.train.folder import require_no_run_file

    for path in filter(None, paths):
        require_no_run_file(path)
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"{path} must be a file in a folder that exists.")


def split(text: str) -> list[str]:
    return list(dict.fromkeys(text.replace(",", " ").split()))
