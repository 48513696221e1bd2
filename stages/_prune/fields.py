"""What the fields of a config may become when a container loses entries.

A name only suggests what a field means, so each has several readings, the likeliest first.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from trainprep.core._configs import configs_in
from trainprep.core._settings import OVERRIDES, Settings, get_dotted
from trainprep.stages._prune.stacks import Stack

COUNT = re.compile(r"(^|_)(n|num)_(\w+_)?(layers?|blocks?)(_|$)|(^|_)(layers?|depths?)(_|$)")
PER_LAYER = re.compile(r"layer|block")
_INDICES = re.compile(r"(indices|indexes|_ids|_idx|layers?|blocks)$")
#: These read the stream between blocks. Without their block they read it one block earlier.
_TAPS = re.compile(r"out_indices|feature|hidden_state|deepstack|intermediate|hook|extract|target")
_BOUNDS = re.compile(r"layer|block|dense|every|interval|period|offset|freq|step|pattern")
_NOT_OF_LAYERS = re.compile(
    r"token|label|architectures|mean|std|section|(image|patch|input)_size$|pinpoints"
    r"|resolution|channel_indices|_(range|limit)$"
)


class Count(NamedTuple):
    """A field that may count the container's entries, and the way to the config that has it."""

    settings: Settings
    prefix: str
    #: False for one entry of a list such as `depths`: the config's other lists are per stage.
    is_whole: bool


def fields_of(config: Any) -> dict[str, Any]:
    """What a config saves. A backbone's `out_indices` is among its private attributes."""
    own = vars(config)
    fields = {k: v for k, v in own.items() if not k.startswith("_") or k.startswith("_out_")}
    if getattr(config, "is_heterogeneous", False):
        fields[OVERRIDES] = get_dotted(config, OVERRIDES)
    return fields


def counts(config: Any, stack: Stack) -> Iterator[Count]:
    old, new = len(stack.names), len(stack.kept)
    for prefix, inner in configs_in(config):
        for name, value in fields_of(inner).items():
            if type(value) is int and value == old and COUNT.search(name):
                yield Count({prefix + name: new}, prefix, True)
            elif isinstance(value, (list, tuple)) and re.search("depth|layer|block", name):
                for at in (
                    at for at, each in enumerate(value) if type(each) is int and each == old
                ):
                    shorter = [*value[:at], new, *value[at + 1 :]]
                    yield Count({prefix + name: shorter}, prefix, False)


def other_counts(config: Any, stack: Stack) -> Iterator[Count]:
    """A list's length may be the count, and a count may have any name, or include other layers."""
    lost = len(stack.gone)
    for prefix, inner in configs_in(config):
        yield Count({}, prefix, True)
        for name, value in fields_of(inner).items():
            is_equal = type(value) is int and value == len(stack.names)
            if type(value) is int and value > lost and is_equal != bool(COUNT.search(name)):
                yield Count({prefix + name: value - lost}, prefix, is_equal)


def readings(config: Any, count: Count, stack: Stack) -> dict[str, list[Any]]:
    """For each field that may have to follow the entries, its possible values."""
    fields = fields_of(dict(configs_in(config))[count.prefix])
    stages = _stage_names(fields, stack)
    found = {}
    for name, value in fields.items():
        if count.prefix + name in count.settings or _NOT_OF_LAYERS.search(name):
            continue
        value = list(value) if isinstance(value, tuple) else value
        options = [*_readings(name, value, stack, stages), value]
        options = options if count.is_whole else [value, *options]
        options = [each for at, each in enumerate(options) if each not in options[:at]]
        if len(options) > 1:
            found[count.prefix + name] = options
    return found


def _readings(name: str, value: Any, stack: Stack, stages: list[str]) -> Iterator[Any]:
    old = len(stack.names)
    if isinstance(value, list) and value:
        yield from _list_readings(name, value, stack, stages)
    elif isinstance(value, dict) and value and all(str(key).isdecimal() for key in value):
        staying = {int(key): each for key, each in value.items() if int(key) in stack.kept}
        if max(map(int, value)) < old:
            yield {str(stack.kept_below(index)): each for index, each in staying.items()}
    elif isinstance(value, str) and len(value) == old and re.search("pattern|layer|block", name):
        yield "".join(value[index] for index in stack.kept)
    elif type(value) is int and 0 < value <= old and _BOUNDS.search(name):
        if not re.search("feature_layer|hidden_state", name):
            yield value
        yield stack.kept_below(value)  # the first so many
        yield len(stack.kept) - stack.kept_below(old - value)  # the last so many
        yield value - 1


def _list_readings(name: str, value: list[Any], stack: Stack, stages: list[str]) -> Iterator[Any]:
    old, new = len(stack.names), len(stack.kept)
    if stages and all(each in stages for each in value):
        moved = (stages[stack.kept_below(stages.index(each))] for each in value)
        yield stages[: new + 1] if value == stages else list(dict.fromkeys(moved))
        return
    # A config that was given fewer layers than its default may still name the others.
    most = math.inf if _INDICES.search(name) else old
    are_indices = all(type(each) is int and -old - 1 <= each <= most for each in value)
    are_indices = are_indices and len(set(value)) == len(value)
    is_likely = are_indices and (len(value) != old or (value == sorted(value) and value[-1] <= old))
    if is_likely and _INDICES.search(name):
        yield from _index_readings(name, value, stack)
    if len(value) == old:
        yield [value[index] for index in stack.kept]
    if all(isinstance(run, list) and list(map(type, run)) == [list, int] for run in value):
        spelled = [kind for kinds, times in value for kind in kinds * times]  # as GPT-Neo's
        if len(spelled) == old:
            yield [[[spelled[index] for index in stack.kept], 1]]
    if are_indices:
        yield value
        yield from _index_readings(name, value, stack)


def _index_readings(name: str, value: list[int], stack: Stack) -> Iterator[list[int]]:
    """Indices count from 0 or from 1. A negative one counts from the end, wherever that is."""
    old = len(stack.names)

    def below(index: int) -> int:
        return stack.kept_below(index) + max(index - old, 0)

    own, taps = [], []
    for base in (0, 1):
        staying = (e for e in value if not 0 <= e - base < old or e - base in stack.kept)
        own.append([each if each < 0 else below(each - base) + base for each in staying])
        taps.append([e if e < 0 else max(below(e + 1 - base) - 1 + base, 0) for e in value])
    if name.startswith("_out_"):
        yield list(dict.fromkeys(taps[1]))
    if max(value) == old or re.search("feature|hidden_state", name):
        own.reverse()
        taps.reverse()
    yield from [*taps, *own] if _TAPS.search(name) else [*own, *taps]


def _stage_names(fields: dict[str, Any], stack: Stack) -> list[str]:
    """A backbone's names for its stem and for each block, by which it picks its outputs."""
    names = fields.get("stage_names")
    return names if isinstance(names, list) and len(names) == len(stack.names) + 1 else []
