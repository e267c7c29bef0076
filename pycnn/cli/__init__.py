"""The command line. A command parses its options, calls the library and prints the result."""

import sys
from typing import Annotated

import typer

import pycnn
from pycnn.cli import bench, check, export, frame, info, report, show, training

app = typer.Typer(
    help="Train, evaluate and benchmark convolutional nets on hand-written kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    training.train,
    training.evaluate,
    training.predict,
    export.export,
    show.show,
    bench.bench,
    check.check,
    info.info,
    report.report,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"pycnn {pycnn.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print pycnn's version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="pycnn")
    except frame.MISTAKES as error:
        frame.report_error(error)
        sys.exit(1)
