"""Weights files and models of which one has PEFT's adapters, and the other not or not the same."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from trainprep.core._adapters import ADAPTER, adapted_layers
from trainprep.core._errors import RecipeError, counted, listing, problem
from trainprep.core._walk import Tree

#: The levels that PEFT puts around a model, an adapted layer and a layer that trains whole.
_LEVELS = re.compile(
    r"(?<![^.])(base_model\.model|base_layer|token_adapter|original_module|modules_to_save\.\w+)\."
)
#: The adapter's name, which `save_pretrained` leaves out.
_DEFAULT = re.compile(rf"\.{ADAPTER}(?=\.|$)")
_BASE, _ORIGINAL = ".base_layer.", "original_module."
#: An adapter's tensors that start as a function of the weight that it was put on.
_FROM_THE_BASE = ("lora_magnitude_vector", "trainable_tokens_delta")
#: The values of `init_lora_weights` that move a part of the weight into its adapter.
_SPLITTING = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
#: The keys of a LoraConfig that set the adapters' scale, beside their rank.
_SCALE = ("lora_alpha", "use_rslora", "alpha_pattern")


def _plain(name: str) -> str:
    name = _DEFAULT.sub("", _LEVELS.sub("", name))
    return name.removesuffix(".weight") if ".lora_magnitude_vector" in name else name


def _configs(tree: Tree) -> list[Any]:
    held = (vars(node.value).get("peft_config", {}) for node in tree.modules)
    return [*{id(config): config for each in held for config in each.values()}.values()]


def entangled(tree: Tree) -> set[str]:
    """The paths of the adapted layers whose own weights are right only with their adapters."""
    starts = (str(getattr(each, "init_lora_weights", "")).lower() for each in _configs(tree))
    is_split = any(start.startswith(_SPLITTING) for start in starts)
    return {node.path for node in adapted_layers(tree) if is_split or node.value.merged}


def other_scales(tree: Tree, file: Path, key: str) -> dict[str, str]:
    """The settings in which the model's adapter differs from the one that PEFT saved there."""
    configs, beside = _configs(tree), file.with_name("adapter_config.json")
    if len(configs) != 1 or file.stem != "adapter_model" or not beside.is_file():
        return {}
    try:
        saved = dict(json.loads(beside.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise RecipeError(problem(key, f"{beside} cannot be read.", str(error))) from None
    own = {name: getattr(configs[0], name, None) for name in _SCALE if name in saved}
    differing = (name for name in own if own[name] != saved[name])
    return {name: f"{saved[name]} in the file, {own[name]} in the model" for name in differing}


def _adapted(names: Iterable[str]) -> set[str]:
    return {name.partition(_BASE)[0] for name in names if _BASE in name}


def _layer_of(name: str, adapted: Collection[str]) -> str | None:
    """The adapted layer, if this is a tensor of its adapter."""
    starts = (name[:at] for at, letter in enumerate(name) if letter == ".")
    return None if _BASE in name else next((each for each in starts if each in adapted), None)


class Adapters:
    """The names of a model's state, as a file without PEFT's levels spells them."""

    def __init__(self, names: Collection[str]) -> None:
        self._names, adapted = names, _adapted(names)
        #: For each tensor of an adapter, its layer.
        self.layers = {name: layer for name in names if (layer := _layer_of(name, adapted))}
        #: For each plain name, the model's. A layer that trains whole has two.
        self.spellings: dict[str, list[str]] = {}
        for name in names if adapted else ():
            self.spellings.setdefault(_plain(name), []).append(name)
        parts = {name: name[len(layer) + 1 :].split(".") for name, layer in self.layers.items()}
        if len({tuple(each[1:2]) for each in parts.values()}) == 1:  # one adapter, of any name
            for name, (kind, *rest) in parts.items():
                unnamed = ".".join([self.layers[name], kind, *rest[1:]])
                self.spellings.setdefault(_plain(unnamed), [name])

    def names_for(self, name: str) -> list[str]:
        """The model's names for one of the file."""
        if name in self._names or not self.spellings:
            return [name]
        found = self.spellings.get(_plain(name), [])
        if _ORIGINAL in name or "modules_to_save." in name:
            found = [each for each in found if (_ORIGINAL in each) == (_ORIGINAL in name)]
        return found or [name]

    def not_expected(self, given: Collection[str], held: Collection[str]) -> set[str]:
        """The names that a file may lack: all adapters, or if it has no base, the loaded base."""
        if not any(name in given for name in self.layers):
            return set(self.layers)
        if any(f"{layer}{_BASE}weight" in given for layer in self.layers.values()):
            return set()
        return {name for name in held if name not in self.layers}

    def check(
        self, given: Collection[str], held: Collection[str] | None, tangled: set[str], key: str
    ) -> None:
        """Refuse what would leave an adapted layer wrong.

        Args:
            given: the file's keys, under the model's names where it has them.
            held: the model's names that hold trained values already. None if that is unknown.
            tangled: the layers that are `entangled`.
        """
        self._check_unmerged(given, key)
        adapted = {layer for name, layer in self.layers.items() if name in given}
        bases = {layer: f"{layer}{_BASE}weight" for layer in self.layers.values()}
        lacking = [layer for layer in bases if layer in adapted and bases[layer] not in given]
        if held is not None and (random := [each for each in lacking if bases[each] not in held]):
            text = f"has adapters for {listing(random, 3)}, whose own weights would stay random."
            hint = "Construct the model with its pretrained weights, as `from_pretrained` does."
            raise RecipeError(problem(key, text, hint))
        stale = [
            name
            for name, layer in self.layers.items()
            if name not in given and bases[layer] in given
            if layer in tangled or any(part in name for part in _FROM_THE_BASE)
        ]
        if stale:
            text = f"replaces the weights that PEFT has fitted to {listing(stale, 2)}."
            hint = "Load it into the plain model, and add the adapters afterwards."
            raise RecipeError(problem(key, text, hint))

    def _check_unmerged(self, given: Collection[str], key: str) -> None:
        """A state dict does not hold the scale of its adapters, so they cannot be merged here."""
        alone = (name.partition(".lora_A.")[0] for name in given if ".lora_A." in name)
        adapted = _adapted(given) | {each for each in alone if f"{each}.weight" not in given}
        adapted |= set(self.layers.values())
        left = (_layer_of(name, adapted) for name in given if name not in self._names)
        if layers := list(dict.fromkeys(filter(None, left))):
            raise RecipeError(
                problem(
                    key,
                    f"has PEFT adapters that the model lacks, in {counted(len(layers), 'layer')}: "
                    f"{listing(layers, 3)}.",
                    "Load merged weights: a run's `pretrained/`, or the state dict after PEFT's "
                    "`merge_and_unload()`. A `lora` stage adds its adapters only after build.",
                    "To go on with a run's adapters, resume it, or write "
                    "`model: {_target_: trainprep.load, _args_: [RUN], trust: true}` "
                    "and no `lora` stage.",
                    "To load the base without its adapters, add "
                    "`rename: {'\\.(base_layer|token_adapter|original_module)': ''}`.",
                )
            )
