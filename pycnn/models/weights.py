"""Published weights, from a safetensors file or the Hugging Face hub, with their preprocessing."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pycnn import nn
from pycnn.core.tensor import Tensor
from pycnn.models.catalogue import ARCHITECTURES, BACKBONES
from pycnn.saving import load

WEIGHTS_FILE = "model.safetensors"
_CONFIG_FILE = "config.json"
# What the published models were trained with; a config.json beside the weights overrides it.
_IMAGENET = {
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "crop_pct": 0.875,
    "interpolation": "bicubic",
}
# timm's name for each backbone, which for a MobileNet ends in its width.
_BY_ARCHITECTURE = {name + "_100" * name.startswith("mobile"): name for name in BACKBONES}
# A configuration's `model_args` that change nothing but what the weights' shapes show, or training.
_HARMLESS = {"num_classes", "in_chans", "drop_rate", "drop_path_rate", "drop_block_rate"}
# For a file that has no configuration: the first of these layers that it holds tells its model.
_SIGNATURES = {
    "layer4.2.conv3.weight": "resnet50",
    "layer4.2.conv2.weight": "resnet34",
    "layer4.1.conv2.weight": "resnet18",
    "blocks.6.0.conv.weight": "mobilenetv3_large",
    "blocks.5.0.conv.weight": "mobilenetv3_small",
    "blocks.6.0.se.conv_reduce.weight": "efficientnet_b0",
    "conv_head.weight": "mobilenetv2",
}
_CONVNEXT_HEAD = "head.fc.weight"
# How a zip archive and a pickle begin, which are the two formats of torch.save.
_PYTORCH_FILES = b"PK\x03\x04", b"\x80\x02\x8a\n"
_SUPPORTED = (
    f"--weights takes safetensors files of timm's {', '.join(_BY_ARCHITECTURE)}. For any other "
    'model, keep PyTorch and use torch.compile(model, backend="pycnn").'
)


@dataclass(frozen=True)
class Weights:
    source: str
    path: Path
    state: dict[str, Tensor]

    @classmethod
    def open(cls, source: str | Path) -> Self:
        """`source` is a file, a folder with a model.safetensors, or a model's name on the hub."""
        path = Path(source).expanduser()
        if not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.safetensors)", str(source)):
            path = _download(str(source))
        path = path / WEIGHTS_FILE if path.is_dir() else path
        if path.is_file() and _is_pytorch(path):
            raise ValueError(
                f"{source} is a pickle of PyTorch's, which pycnn never opens: convert it with "
                f"safetensors.torch.save_file(torch.load(FILE), {WEIGHTS_FILE!r}). {_SUPPORTED}"
            )
        return cls(str(source), path, load(path, "cpu"))

    @cached_property
    def _config(self) -> dict[str, Any]:
        config = self.path.with_name(_CONFIG_FILE)
        try:
            return {**json.loads(config.read_bytes())} if config.exists() else {}
        except (ValueError, TypeError) as error:
            raise ValueError(f"{config} is not a model's configuration: {error}") from error

    def _configured_name(self) -> str | None:
        """The model that the configuration names, if it names one."""
        config = self._config
        if (stated := config.get("architecture") or config.get("model_type")) is None:
            return None
        name, arguments = _BY_ARCHITECTURE.get(str(stated)), config.get("model_args") or {}
        changed = {key: arguments[key] for key in arguments if key not in _HARMLESS}
        changed["global_pool"] = changed.get("global_pool", config.get("global_pool", "avg"))
        changes = [f"{key}={v}" for key, v in changed.items() if (key, v) != ("global_pool", "avg")]
        if name is None or changes:
            kind = f"timm's {stated}" if "architecture" in config else f"Transformers' {stated}"
            variant = f" with {', '.join(changes)}" if name else ""
            raise ValueError(f"{self.source} is {kind}{variant}, which pycnn lacks. {_SUPPORTED}")
        return name

    @property
    def model_name(self) -> str:
        guesses = (name for key, name in _SIGNATURES.items() if key in self.state)
        if name := self._configured_name() or next(guesses, None):
            return name
        raise ValueError(
            f"Say which model {self.source} is for, or put its {_CONFIG_FILE} beside it. The "
            f"models are {', '.join(ARCHITECTURES)}."
        )

    def preprocessing(self) -> dict[str, Any]:
        """The fields of a `Preprocessing` that the weights were trained with, where known."""
        config, published = self.path.with_name(_CONFIG_FILE), self._config
        if not config.exists() and {*_SIGNATURES, _CONVNEXT_HEAD}.isdisjoint(self.state):
            return {}
        try:
            values: dict[str, Any] = _IMAGENET | published.get("pretrained_cfg", {})
            mean, std = (tuple(map(float, values[key])) for key in ("mean", "std"))
            crop, resample = float(values["crop_pct"]), values["interpolation"]
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{config} is not a model's configuration: {error}") from error
        return {"mean": mean, "std": std, "crop": crop, "resample": resample}

    def sizes(self, name: str) -> tuple[int, int]:
        """The input channels and the classes of the model that these weights were saved from."""
        if (configured := self._configured_name()) not in (None, name):
            raise ValueError(f"{self.source} holds the weights of {configured}, not of {name}.")
        weights = [
            key for key in self.state if re.fullmatch(r"(stem.0|head.fc|[^.]+)\.weight", key)
        ]
        order = sorted(weights, key=lambda key: (len(key), key))  # as "9" comes before "10"
        stems = [key for key in order if self.state[key].ndim == 4 and key != "conv_head.weight"]
        heads = [key for key in order if self.state[key].ndim == 2]
        if not stems or not heads:
            raise ValueError(f"{self.source} does not hold the weights of {name}.")
        return self.state[stems[0]].shape[1], self.state[heads[-1]].shape[0]

    def load_into(self, model: nn.Module, keep_head: bool) -> None:
        """Unless `keep_head`, the model's last layer stays as it is."""
        own, state = model.state_dict(), dict(self.state)
        if _CONVNEXT_HEAD in state and _CONVNEXT_HEAD not in own:  # here the last layer is its own
            state = {key.removeprefix("head."): value for key, value in state.items()}
        first, head = next(iter(own)), list(own)[-1].rpartition(".")[0] + "."
        if not keep_head:
            state |= {key: value for key, value in own.items() if key.startswith(head)}
        if (
            first in state
            and own[first].ndim == state[first].ndim == 4
            and own[first].shape[1] == 1
        ):
            state[first] = state[first].sum(1, keepdim=True)  # grey is equal red, green and blue
        try:
            model.load_state_dict(state)
        except (RuntimeError, ValueError) as error:
            reason = _first_misfit(own, state) or error
            raise ValueError(
                f"{self.source} does not fit this model: {reason}. {_SUPPORTED}"
            ) from error


def _first_misfit(own: dict[str, Any], given: dict[str, Tensor]) -> str | None:
    for key in own | given:
        if key not in own:
            return f"the model has no {key}"
        if key not in given and not key.endswith("num_batches_tracked"):
            return f"it has no {key}"
        if isinstance(own[key], Tensor) and given.get(key, own[key]).shape != own[key].shape:
            return f"its {key} is {given[key].shape}, not {own[key].shape}"
    return None


def _is_pytorch(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in _PYTORCH_FILES


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError as error:
        raise ImportError(
            f"{name} is not a file. To get it from the Hugging Face hub: pip install 'pycnn[hub]'"
        ) from error
    try:
        path = hf_hub_download(name, WEIGHTS_FILE)
        with suppress(EntryNotFoundError):
            hf_hub_download(name, _CONFIG_FILE)
    except Exception as error:  # the hub passes on the errors of whichever HTTP client it has
        raise OSError(f"{name} is not a file, and the hub did not give it: {error}") from error
    return Path(path)
