"""The commands `train`, `evaluate` and `predict`."""

import re
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pycnn.cli.frame import DeviceOption, JsonOption, emit
from pycnn.terminal import printable

if TYPE_CHECKING:
    from rich.table import Table

    from pycnn.train import Evaluation

_WIDEST_CONFUSION = 12  # classes; a larger matrix is in the JSON, and `pycnn show` draws it

Data = Annotated[
    str | None,
    Option(help="shapes, mnist, fashion-mnist, cifar10, or a path: images, CSV, npz, IDX, CIFAR."),
]
RowShape = Annotated[
    str | None,
    Option(metavar="SHAPE", help="A CSV row's image, if not square and grey: 20x30, 3x32x32."),
]
TenCrop = Annotated[
    bool, Option("--ten-crop", help="Average the centre and corners, and their mirror images.")
]


def _recipe(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Recipe (each model has its own defaults)")


def train(
    model: Annotated[
        str | None,
        Option(
            help="lenet5, deep-mnist, shapes, mnist-bn, cifar-vgg, speedrun, alexnet, zfnet, "
            "vgg16, resnet18, resnet34, resnet50, mobilenetv2, mobilenetv3_small, "
            "mobilenetv3_large, efficientnet_b0, convnext_atto, convnext_femto, convnext_pico, "
            "convnext_nano, convnext_tiny, convnext_small, convnext_base or convnext_large. "
            "By default, one that suits the data or the weights."
        ),
    ] = None,
    data: Data = None,
    out: Annotated[Path | None, Option(help="The run's folder.", show_default="runs/N")] = None,
    weights: Annotated[
        str | None, Option(help="Start from a run, a safetensors file or a Hugging Face model.")
    ] = None,
    freeze: Annotated[bool, Option("--freeze", help="Train only a new last layer.")] = False,
    folds: Annotated[int | None, Option(help="Cross-validate with this many folds.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out.")] = False,
    checkpoint_every: Annotated[
        int | None, Option(metavar="STEPS", help="How often to save.", show_default="30 seconds")
    ] = None,
    precision: Annotated[
        str, Option(help="float32, tf32, bfloat16, float16, or the device's fastest: auto.")
    ] = "auto",
    seed: Annotated[
        int | None, Option(help="Of weights, order and crops.", show_default="0")
    ] = None,
    image_size: Annotated[
        str | None, Option(metavar="SIZE", help="Of the model's input: 64, or 48x64.")
    ] = None,
    row_shape: RowShape = None,
    memory_mib: Annotated[int, Option(min=0, help="Larger data streams to the device.")] = 2048,
    epochs: Annotated[int | None, _recipe("Passes over the training images.")] = None,
    steps: Annotated[int | None, _recipe("Batches to train on, in place of --epochs.")] = None,
    batch_size: Annotated[int | None, _recipe("Images in a step, over all ranks.")] = None,
    lr: Annotated[float | None, _recipe("The peak learning rate.")] = None,
    optimiser: Annotated[
        str | None, _recipe("adam, adamw or sgd.", "--optimiser", "--optimizer")
    ] = None,
    schedule: Annotated[str | None, _recipe("constant, cosine, one-cycle or step.")] = None,
    weight_decay: Annotated[float | None, _recipe("As the optimiser defines it.")] = None,
    label_smoothing: Annotated[float | None, _recipe("From 0 to 1.")] = None,
    flip: Annotated[bool | None, _recipe("Mirror half of the images.", "--flip/--no-flip")] = None,
    shift: Annotated[int | None, _recipe("Move images by up to this many pixels.")] = None,
    crop: Annotated[float | None, _recipe("Cut out this share of a side, at random.")] = None,
    jitter: Annotated[float | None, _recipe("Magnify images by up to 1 + this.")] = None,
    rotate: Annotated[float | None, _recipe("Turn images by up to this many degrees.")] = None,
    colour: Annotated[
        float | None, _recipe("Vary colours by up to this share: try 0.3.", "--colour", "--color")
    ] = None,
    balance: Annotated[bool | None, _recipe("Draw each class equally often.")] = None,
    head_epochs: Annotated[int | None, _recipe("Of the head alone, before fine-tuning.")] = None,
    freeze_norm: Annotated[bool | None, _recipe("Keep batch norm's statistics fixed.")] = None,
    keep_best: Annotated[bool | None, _recipe("End with the weights that validated best.")] = None,
    patience: Annotated[
        int | None, _recipe("Stop after this many epochs that validate no better.")
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a model, test it and save it. With no options: a demonstration on built-in shapes."""
    options = {name: value for name, value in locals().items() if name not in ("folds", "as_json")}
    from pycnn.train import cross_validate, fit, summarise_folds
    from pycnn.train.folder import RunFolder
    from pycnn.train.ranks import current_ranks

    size = _shape("--image-size", image_size, (1, 2))
    options |= {
        "runs": "runs",
        "freeze": freeze or None,
        "image_size": size and (size[0], size[-1]),
        "row_shape": _shape("--row-shape", row_shape, (2, 3)),
        "memory_limit": options.pop("memory_mib") * 2**20,
    }
    if folds is None and resume and out:
        folds = len(RunFolder(out).folds) or None
    if folds is None:
        result = fit(**options).summary()
        text = "Test accuracy {test_accuracy:.2%} after {steps} steps in {train_seconds:.1f} s."
    else:
        result = summarise_folds(cross_validate(folds=folds, **options))
        text = "Accuracy over the folds {test_accuracy:.2%}, deviation {deviation:.2%}."
    if current_ranks().rank == 0:
        emit(result, as_json, printable(f"{text.format(**result)} Saved in {result['out']}"))


def evaluate(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Several runs are an ensemble.")],
    data: Data = None,
    ten_crop: TenCrop = False,
    row_shape: RowShape = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score runs on labelled data; by default, on the test part of the data they trained on."""
    from pycnn.train import evaluate

    shape = _shape("--row-shape", row_shape, (2, 3))
    evaluation = evaluate(runs, data, device=device, ten_crop=ten_crop, row_shape=shape)
    result = evaluation.summary() | {
        "per_class": evaluation.per_class(),
        "classes": evaluation.classes,
        "confusion": evaluation.confusion.tolist(),
    }
    text = "Top-1 {test_accuracy:.2%}, top-5 {top5_accuracy:.2%}, loss {test_loss:.4f}"
    emit(
        result, as_json, *_tables(evaluation), f"{text} on {{test_images}} images".format(**result)
    )


def predict(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="RUN... INPUT...",
            help="A run, or an ensemble; then images, folders, or CSV, npz or IDX files.",
        ),
    ],
    out: Annotated[Path | None, Option(help="Write a CSV file with ImageId and Label.")] = None,
    top_k: Annotated[
        int, Option(metavar="K", help="Give the K likeliest classes, with their probabilities.")
    ] = 1,
    ten_crop: TenCrop = False,
    row_shape: RowShape = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Name the likeliest class of each image."""
    from pycnn.train import predict
    from pycnn.train.folder import RunFolder

    if len(paths) < 2:
        raise ValueError("Give a run, and then the images to classify.")
    folders = map(RunFolder.named, paths[1:-1])
    count = 1 + len([*takewhile(lambda each: each.description.exists() or each.folds, folders)])
    shape = _shape("--row-shape", row_shape, (2, 3))
    options: dict[str, Any] = {"ten_crop": ten_crop, "row_shape": shape, "top_k": top_k}
    predictions = predict(paths[:count], paths[count:], device=device, out=out, **options)
    if as_json:
        rows = [each._asdict() for each in predictions]
        for row, each in zip(rows, predictions, strict=True) if top_k > 1 else ():
            row["top"] = [{"label": label, "probability": p} for label, p in each.top]
        emit({"predictions": rows}, as_json)
    elif out:
        print(printable(f"Wrote {len(predictions)} predictions to {out}"))
    else:
        tops = ((f"{label}  {p:.1%}" for label, p in each.top) for each in predictions)
        pairs = zip(predictions, tops, strict=True)
        print("\n".join(printable("  ".join([str(each.input), *top])) for each, top in pairs))


def _shape(option: str, text: str | None, lengths: tuple[int, ...]) -> tuple[int, ...] | None:
    if text is None:
        return None
    sides = re.split("[x,]", text.lower())
    if len(sides) not in lengths or not all(re.fullmatch(r"[1-9]\d{0,4}", side) for side in sides):
        raise ValueError(
            f"{option} takes {lengths[0]} or {lengths[1]} sizes joined by x, not {text}."
        )
    return tuple(map(int, sides))


def _tables(evaluation: "Evaluation") -> list["Table"]:
    figures = [
        [row["label"], row["images"], *(f"{row[key]:.1%}" for key in ("precision", "recall", "f1"))]
        for row in evaluation.per_class()
    ]
    rows = [[*row[:2], *(cell.replace("nan%", "-") for cell in row[2:])] for row in figures]
    tables = [_table(["class", "images", "precision", "recall", "F1"], rows)]
    if len(classes := evaluation.classes) <= _WIDEST_CONFUSION:
        rows = [[name, *row] for name, row in zip(classes, evaluation.confusion, strict=True)]
        tables.append(_table(["true \\ predicted", *classes], rows))
    return tables


def _table(header: list[str], rows: list[list[Any]]) -> "Table":
    from rich import box
    from rich.table import Column, Table

    first, *others = map(printable, header)
    columns = (Column(name, justify="right", overflow="fold") for name in others)
    table = Table(
        Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1)
    )
    for row in rows:
        table.add_row(*map(printable, row))
    return table
