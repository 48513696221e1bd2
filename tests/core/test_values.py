import collections
import dataclasses
import pickle
import types

import pytest
import torch
from torch import nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

from trainprep.core import Batch, RecipeError, map_tensors, tensors_in
from trainprep.core._errors import problem
from trainprep.core._trace.compare import difference

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    a: object
    b: object


class Plain:
    def __init__(self, a, b):
        self.a, self.b = a, b


HOLDERS = {
    "tuple": lambda a, b: (a, [None, b]),
    "named tuple": Pair,
    "deque": lambda a, b: collections.deque([a, b]),
    "dict": lambda a, b: {"a": a, "n": 3, "b": {"c": b}},
    "user dict": lambda a, b: collections.UserDict(a=a, b=b),
    "read-only dict": lambda a, b: types.MappingProxyType({"a": a, "b": b}),
    "namespace": lambda a, b: types.SimpleNamespace(a=a, b=b),
    "frozen slots": Slotted,
    "object": lambda a, b: Plain(a, Plain(nn.Linear(1, 1), b)),
    "distribution": lambda a, b: torch.distributions.Normal(a, b),
}


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_tensors_are_found_and_mapped_in_any_holder(make):
    value = make(torch.tensor(1.0), torch.tensor(2.0))
    mapped = map_tensors(lambda tensor: tensor * 10, value)
    assert type(mapped) is type(value)
    assert list(map(float, tensors_in(mapped))) == [10, 20]
    assert list(map(float, tensors_in(value))) == [1, 2]


def test_a_value_that_holds_itself_gives_its_tensor_once():
    items = [torch.ones(1)]
    holder = Plain(items, None)
    items.append(items)
    holder.b = holder
    assert len(tensors_in(holder)) == 1
    assert tensors_in(map_tensors(torch.zeros_like, holder))[0].item() == 0


def test_a_batchs_copy_shares_nothing_that_a_forward_may_write_to():
    class KeyCache(Plain):
        pass

    cache, log = KeyCache(torch.ones(1), None), []
    assert tensors_in(cache) == []
    copy = Batch((cache, log)).to()
    copy.args[0].a.zero_()
    copy.args[1].append(1)
    assert (cache.a.item(), log) == (1, [])


def test_outputs_differ_beyond_rounding_whatever_their_size():
    tiny = torch.tensor([1e-9, torch.nan, -torch.inf])
    assert difference(Plain(tiny * (1 + 1e-6), None), [tiny]) is None
    assert difference(tiny * 1.001, tiny) == "is off by 0.001 of its largest value"
    assert difference([tiny, tiny], tiny) == "has 2 tensors, not 1"
    assert difference(tiny[:2], tiny) == "is torch.float32[2], not torch.float32[3]"
    assert difference(torch.tensor([10**6]), torch.tensor([10**6 + 1]))


def test_a_problem_is_its_message_and_keeps_its_parts_between_processes():
    error = RecipeError(problem("seed", "is odd.", "Add 1.", code="odd"), "stages.mine: is wrong.")
    ours, theirs = pickle.loads(pickle.dumps(error)).problems
    assert (ours, ours.key, ours.code) == ("seed: is odd.\n  Add 1.", "seed", "odd")
    assert (theirs, theirs.key, theirs.code) == ("stages.mine: is wrong.", "stages.mine", "invalid")


class TwoArguments(tuple):
    def __new__(cls, a, b):
        return super().__new__(cls, (a, b))


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


class OwnAttributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Forwarding:
    def __init__(self, **entries):
        self.entries = entries

    def __getattr__(self, name):
        if name not in self.entries:
            raise AttributeError(name)
        return self.entries[name]


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda x: TwoArguments(x, 1), lambda value: value[0]),
        (lambda x: Frozen(x=x), lambda value: value["x"]),
        (lambda x: immutable_dict(x=x), lambda value: value["x"]),
        (lambda x: immutable_list([x]), lambda value: value[0]),
        (lambda x: OwnAttributes(x=x), lambda value: value.x),
        (lambda x: Forwarding(x=x), lambda value: value.x),
    ],
)
def test_a_container_with_ways_of_its_own_is_mapped(make, read):
    value = make(torch.zeros(2))
    mapped = map_tensors(lambda tensor: tensor + 1, value, whole=True)
    assert type(mapped) is type(value)
    assert read(mapped).tolist() == [1, 1] and read(value).tolist() == [0, 0]
