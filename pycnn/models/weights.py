"""Published weights, from a safetensors file or the Hugging Face hub, with their preprocessing."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pycnn import nn
from pycnn.core.tensor import Tensor
from pycnn.models.catalogue import ARCHITECTURES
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
# A layer that only this model has, which tells whose weights a file holds.
_SIGNATURES = {"layer4.1.conv2.weight": "resnet18", "conv_head.weight": "mobilenetv2"}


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
        return cls(str(source), path, load(path, "cpu"))

    @property
    def model_name(self) -> str:
        for key, name in _SIGNATURES.items():
            if key in self.state:
                return name
        raise ValueError(f"Say which model {self.source} is for: {', '.join(ARCHITECTURES)}.")

    def preprocessing(self) -> dict[str, Any]:
        """The fields of a `Preprocessing` that the weights were trained with, where known."""
        config = self.path.with_name(_CONFIG_FILE)
        if not config.exists() and _SIGNATURES.keys().isdisjoint(self.state):
            return {}
        try:
            published = json.loads(config.read_bytes()) if config.exists() else {}
            values: dict[str, Any] = _IMAGENET | published.get("pretrained_cfg", {})
            mean, std = (tuple(map(float, values[key])) for key in ("mean", "std"))
            crop, resample = float(values["crop_pct"]), values["interpolation"]
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{config} is not a model's configuration: {error}") from error
        return {"mean": mean, "std": std, "crop": crop, "resample": resample}

    def sizes(self, name: str) -> tuple[int, int]:
        """The input channels and the classes of the model that these weights were saved from."""
        weights = [key for key in self.state if re.fullmatch(r"[^.]+\.weight", key)]
        order = sorted(weights, key=lambda key: (len(key), key))  # as "9" comes before "10"
        stems = [key for key in order if self.state[key].ndim == 4 and key != "conv_head.weight"]
        heads = [key for key in order if self.state[key].ndim == 2]
        if not stems or not heads:
            raise ValueError(f"{self.source} does not hold the weights of {name}.")
        return self.state[stems[0]].shape[1], self.state[heads[-1]].shape[0]

    def load_into(self, model: nn.Module, keep_head: bool) -> None:
        """Unless `keep_head`, the model's last layer stays as it is."""
        own, state = model.state_dict(), dict(self.state)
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
            raise ValueError(f"{self.source} does not fit this model. {error!s:.400}") from error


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
