"""A model's own image transform, from transformers, timm or torchvision."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainprep.core._errors import RecipeError, problem
from trainprep.core._extras import optional
from trainprep.core._walk import Tree


@dataclass(frozen=True)
class Pixels:
    """An image processor of transformers, as a transform."""

    processor: Any

    def __call__(self, image: Any) -> Tensor:
        options = {"return_tensors": "pt"}
        if image.mode == "L":  # the processors of transformers 4 need an axis for the channel
            image, options["input_data_format"] = np.array(image)[..., None], "channels_last"
        pixels: Tensor = self.processor(image, **options)["pixel_values"][0]
        return pixels


def resize_processor(processor: Any, size: int) -> None:
    """The processor itself changes, so that it is exported as it was used."""
    if not any(dict(processor.size).get(key) for key in ("height", "shortest_edge")):
        text = f"cannot be set in {type(processor).__name__}."
        raise RecipeError(problem("data.size", text, "Leave it out, or give a `data.transform`."))
    for name in ("size", "crop_size"):
        if old := getattr(processor, name, None):
            sizes = {key: size for key, value in dict(old).items() if value}
            setattr(processor, name, type(old)(**sizes))


def make_grey(processor: Any) -> None:
    """For images of one channel."""
    processor.do_convert_rgb = False
    for name in ("image_mean", "image_std"):
        if isinstance(values := getattr(processor, name, None), (list, tuple)):
            setattr(processor, name, _grey(values))


def _grey(values: Sequence[float]) -> tuple[float]:
    return (sum(values) / len(values),)


def colour_mode(model: nn.Module) -> str:
    """Grey for a model whose first convolution takes one channel."""
    layers = (node.value for node in Tree(model, tensors=False).modules)
    first = next((each for each in layers if isinstance(each, nn.Conv2d)), None)
    return "L" if first is not None and first.in_channels == 1 else "RGB"


def is_timm(model: nn.Module) -> bool:
    return "pretrained_cfg" in vars(model)


def timm_transform(model: nn.Module, size: int | None, mode: str) -> Any:
    """None for a model that is not timm's."""
    layers = (node.value for node in Tree(model, tensors=False).modules)
    network = next(filter(is_timm, layers), None)
    if network is None:
        return None
    data = optional("timm.data", "timm", "processor")
    return data.create_transform(**timm_data_config(network, size, mode))


def timm_data_config(network: nn.Module, size: int | None, mode: str) -> dict[str, Any]:
    data = optional("timm.data", "timm", "processor")
    config: dict[str, Any] = data.resolve_model_data_config(network)
    # `img_size` changes the size that a transformer takes, but not its pretrained_cfg.
    fixed = getattr(getattr(network, "patch_embed", None), "img_size", None)
    if shape := (size, size) if size else fixed:
        config["input_size"] = (3, *shape)
    if mode == "L":
        config |= {key: _grey(config[key]) for key in ("mean", "std")}
    return config


def torchvision_transform(config: dict[str, Any] | None, size: int | None, mode: str) -> Any:
    """The transform of the `weights` that the recipe's `model` names; None without any."""
    target, weights = (str((config or {}).get(key) or "") for key in ("_target_", "weights"))
    if config is None or not (target.startswith("torchvision.models.") and weights):
        return None
    models = optional("torchvision.models", "torchvision", "processor")
    name = config.get("name") or target.rpartition(".")[2]
    transforms = models.get_model_weights(name)[weights.rpartition(".")[2]].transforms
    made = transforms(crop_size=size, resize_size=size) if size else transforms()
    if mode == "L":
        made.mean, made.std = _grey(made.mean), _grey(made.std)
    return made
