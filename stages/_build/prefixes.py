"""Finding the part of a file that is the model."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise
from os.path import commonprefix
from typing import Any

from torch import Tensor, nn

from trainprep._compat.torch import child_table
from trainprep.core._errors import RecipeError, did_you_mean, listing, problem
from trainprep.stages._build.checkpoints import Checkpoint


def uncompiled(key: str) -> str:
    """A key without the level that torch.compile adds, which no path has."""
    return f".{key}".replace("._orig_mod.", ".")[1:]


def dotted(prefix: str) -> str:
    return prefix and prefix.removesuffix(".") + "."


def _starts(key: str) -> list[str]:
    return ["", *(key[: index + 1] for index, letter in enumerate(key) if letter == ".")]


def stated_start(checkpoint: Checkpoint, prefix: str, key: str) -> str:
    """The start, in the file, of the keys that the recipe's `prefix` takes."""
    for start in (checkpoint.root + dotted(prefix), dotted(prefix)):
        if checkpoint.below(start):
            return start
    keys = checkpoint.below(checkpoint.root)
    known = [start[:-1] for name in keys for start in _starts(name)[1:3]]
    text = f"no key of {checkpoint.path} starts with {prefix!r}."
    raise RecipeError(problem(key, text, did_you_mean(prefix.removesuffix("."), known)))


def fitting_prefixes(keys: Iterable[str], wanted: Collection[str]) -> tuple[int, list[str]]:
    """The most keys that stripping one prefix makes `wanted`, and each prefix that does so."""
    counts = Counter(
        start for key in keys for start in _starts(key) if uncompiled(key[len(start) :]) in wanted
    )
    most = max(counts.values(), default=0)
    best = [start for start, count in counts.items() if count == most]
    if "" in best:
        return most, [""]
    # `net.` and `net._orig_mod.` are one choice.
    return most, list({uncompiled(start): start for start in reversed(best)}.values())[::-1]


def ambiguous(checkpoint: Checkpoint, prefixes: list[str], key: str) -> RecipeError:
    names = [prefix.removesuffix(".") for prefix in prefixes]
    text = f"{checkpoint.path} fits the model under several prefixes: {listing(names)}."
    return RecipeError(problem(key, text, f"Choose one, as in `prefix: {names[0]}`."))


def common_starts(keys: list[str]) -> list[str]:
    """The prefixes that all keys share, from the empty one on."""
    return _starts(commonprefix(keys))  # noqa: RUF071 - these are keys, not files


def numbered_children(
    layer: nn.Module, state: Mapping[str, Any], checkpoint: Checkpoint, by_name: int
) -> list[str]:
    """The cause and the fix, if more than `by_name` keys fit by the position of their layer."""
    children = {str(at): name for at, name in enumerate(child_table(layer))}
    fits: dict[str, list[str]] = {}
    for key, value in checkpoint.entries.items():
        for start in _starts(key):
            position, _, rest = key[len(start) :].partition(".")
            own = state.get(f"{children.get(position)}.{rest}")
            if not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
                continue
            if own.shape == getattr(value, "shape", None):
                fits.setdefault(start, []).append(position)
    start = max(fits, key=lambda each: len(fits[each]), default="")
    positions = sorted(set(fits.get(start, ())), key=int)
    pairs = [f"{start}{at} is {children[at]}" for at in positions if children[at] != at]
    if not pairs or len(fits[start]) <= by_name:
        return []
    first = f"`prefix: '{start}{positions[-1]}'` with `into: {children[positions[-1]]}`"
    return [
        "The file numbers the model's layers, as `nn.Sequential(*model.children())` does: "
        f"{listing(pairs, 8)}.",
        "Rename its keys so, or load it in the function that builds the model, with "
        "`nn.Sequential(*model.children()).load_state_dict(state, strict=False)`. "
        f"For one layer, write {first}.",
    ]


def longer_lists(keys: Iterable[str], state: Collection[str]) -> list[str]:
    """A caution if the file has more blocks: nothing in it tells which ones the model lacks."""
    held = {each for name in state for each in _starts(name)}
    for key in keys:
        for above, entry in pairwise(_starts(key)):
            if entry not in held and entry[len(above) : -1].isdecimal() and f"{above}0." in held:
                return [
                    f"The file has more entries in {above[:-1] or 'the model'!r}, and the first "
                    "are loaded. If the model has lost others than its last, these are the wrong "
                    "ones: load the file into the whole model, and shorten that with a prune stage."
                ]
    return []
