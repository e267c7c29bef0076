"""A finished run as one ONNX file, from pixels to probabilities."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pycnn.core.creation import zeros
from pycnn.data.preprocessing import Preprocessing
from pycnn.data.scale import BYTES
from pycnn.dtypes import Array, float32, int64
from pycnn.files import replacing
from pycnn.interop.onnx_export import export_onnx
from pycnn.problems import GatherBatch
from pycnn.train.run import Run

INPUT, OUTPUT = "pixels", "probabilities"


class _Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


def export(run: Run | str | Path, out: str | Path | None = None) -> dict[str, Any]:
    """Writes `out`, by default model.onnx in the run's folder. Gives its path and its metadata."""
    run = run if isinstance(run, Run) else Run.load(run, "cpu")
    out = Path(run.path or "", "model.onnx") if out is None else Path(out)
    run.require_safe_output(out)
    preprocessing = run.preprocessing
    example = zeros(1, preprocessing.channels, *preprocessing.size, device=run.device)
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(run.model, example, net := Path(folder, "net.onnx"))
        import onnx  # only now, as export_onnx says how to install it

        model = onnx.load(net)
    _add_ends(model.graph, preprocessing, len(run.classes))
    metadata = _metadata(run)
    texts = {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in metadata.items()
    }
    onnx.helper.set_model_props(model, texts)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial:
        partial.write_bytes(model.SerializeToString())
    return {"out": out} | metadata


def _add_ends(graph: Any, preprocessing: Preprocessing, classes: int) -> None:
    """Puts the preprocessing before a net's graph, and a softmax after it."""
    from onnx import TensorProto, helper, numpy_helper

    before: list[Any] = []

    def then(op: str, *constants: Any, **attributes: Any) -> None:
        name = f"preprocessing/{len(before)}"
        inputs = ["" if each is None else f"{name}/{i}" for i, each in enumerate(constants)]
        given = zip(constants, inputs, strict=True)
        graph.initializer.extend(numpy_helper.from_array(a, key) for a, key in given if key)
        source = before[-1].output[0] if before else INPUT
        before.append(helper.make_node(op, [source, *inputs], [name], **attributes))

    then("Cast", to=TensorProto.FLOAT)
    if preprocessing.scale.black:
        then("Sub", np.array(preprocessing.scale.black, float32))
    then("Transpose", perm=(0, 3, 1, 2))
    if _is_magnified(preprocessing):
        stored, size, box = preprocessing.stored, preprocessing.size, _test_crop(preprocessing)
        if stored != size:
            for axis, (side, kept) in enumerate(zip(size, stored, strict=True), 2):
                then("Gather", _nearest(side, kept), axis=axis)
        then("Slice", *np.array([(box.top, box.left), (box.bottom, box.right), (2, 3)], int64))
        then("Resize", None, None, np.array(size, int64), mode="linear", axes=(2, 3))
    for op, values in zip(("Mul", "Add"), preprocessing.scale_and_offset(), strict=True):
        then(op, values.reshape(-1, 1, 1))
    before[-1].output[0] = graph.input.pop().name
    for node in reversed(before):
        graph.node.insert(0, node)
    graph.node.append(helper.make_node("Softmax", [graph.output.pop().name], [OUTPUT], axis=1))

    pixel = helper.np_dtype_to_tensor_dtype(preprocessing.scale.dtype)
    shape = "batch", *preprocessing.size, preprocessing.channels
    graph.input.append(helper.make_tensor_value_info(INPUT, pixel, shape))
    graph.output.append(
        helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ("batch", classes))
    )


def _is_magnified(preprocessing: Preprocessing) -> bool:
    """Then the graph interpolates: done beforehand, that would round the pixels to their type.
    A small image comes with its pixels repeated, and the graph takes one of each."""
    return preprocessing.zoom > 1


def _nearest(side: int, kept: int) -> Array:
    """The pixels that Pillow keeps. ONNX's Resize breaks ties in another way."""
    positions = Image.fromarray(np.arange(side, dtype=np.int32)[None])
    return np.array(positions.resize((kept, 1), Image.Resampling.NEAREST), int64)[0]


def _test_crop(preprocessing: Preprocessing) -> _Box:
    """What `predict` cuts from a stored image."""
    stored, size, [centre] = preprocessing.stored, preprocessing.size, preprocessing.crops()
    height = GatherBatch(1, 1, 1, stored, size, float32, augment=centre).rule.shortest
    width = -(-height * size[1] // size[0])
    top, left = (stored[0] - height) // 2, (stored[1] - width) // 2
    return _Box(left, top, left + width, top + height)


def _metadata(run: Run) -> dict[str, Any]:
    preprocessing, scale = run.preprocessing, run.preprocessing.scale
    (height, width), channels = preprocessing.size, preprocessing.channels
    colours = {1: "grey", 3: "RGB"}.get(channels, f"{channels}-channel")
    low, high = scale.full or scale.seen or (scale.black, scale.white)
    pixels = (
        f"(N, {height}, {width}, {channels}) {colours} pixels as {scale.dtype}, on the scale of "
        f"the training images: {low:g} to {high:g}."
    )
    if scale.type is None and scale.full == BYTES:
        pixels += " Reduce a 16-bit image file to 8 bits first: round(pixel / 257)."
    steps = list(_resizing(preprocessing))
    return {
        "classes": list(run.classes),
        "input": pixels,
        "resize": " ".join(words for words, _ in steps),
        "resize_steps": [step for _, step in steps],
    }


def _resizing(preprocessing: Preprocessing) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each step from any image to the input: in words, and as the arguments of a call to Pillow."""
    (height, width), resample = preprocessing.stored, preprocessing.resample
    side = preprocessing.form.draft_side
    yield (
        f"Decode a JPEG at the least of 1/8, 1/4, 1/2 and full scale that leaves {side} "
        f"pixels a side, and turn it upright by its EXIF orientation.",
        {"op": "draft", "size": [side, side]},
    )
    yield (
        f"Cut the largest centred part that has the proportions of {width} wide by {height} high, "
        f"and scale it to that size with an antialiased {resample} filter.",
        {"op": "fit", "size": [width, height], "filter": resample},
    )
    if preprocessing.stored == preprocessing.size:
        return
    height, width = preprocessing.size
    if _is_magnified(preprocessing):
        words = f"Enlarge it to {width} by {height} by repeating pixels (nearest neighbour)."
        yield words, {"op": "resize", "size": [width, height], "filter": "nearest"}
    else:
        box = _test_crop(preprocessing)
        words = f"Keep the {width} by {height} pixels from column {box.left} and row {box.top}."
        yield words, {"op": "crop", "box": list(box)}
