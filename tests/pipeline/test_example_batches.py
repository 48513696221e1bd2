import random
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

from trainprep import RecipeError
from trainprep._recipe.training import BatchLayout
from trainprep._run.batches import loader_batches, split_batch, train_loader
from trainprep._run.peek import rewindable
from trainprep.core._random import isolated_rng

LAYOUT = BatchLayout()


class Augmented(Dataset):
    def __init__(self):
        self.sources = {"numpy": np.random.default_rng(0), "python": random.Random(0)}

    def __len__(self):
        return 12

    def __getitem__(self, index):
        own = self.sources["numpy"].random() + self.sources["python"].random()
        return torch.rand(()) + index + own


class Counting(IterableDataset):
    def __init__(self):
        self.position = 0

    def __iter__(self):
        for _ in range(12):
            self.position += 1
            yield self.position


class Streaming(IterableDataset):
    def __init__(self):
        self.stream = (number for number in range(24))

    def __iter__(self):
        return islice(self.stream, 12)


class Shuffling:
    def __init__(self):
        self.order = list(range(100))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class ShufflingArray(Shuffling):
    def __init__(self):
        self.order = np.arange(100)


def seeded():
    return torch.Generator().manual_seed(3)


def combined():
    from pytorch_lightning.utilities import CombinedLoader

    return CombinedLoader([DataLoader(range(12), 2, True, generator=seeded())] * 2)


LOADERS = {
    "own generator": lambda: DataLoader(range(12), 2, shuffle=True, generator=seeded()),
    "sampler's generator": lambda: DataLoader(
        range(12), 2, sampler=WeightedRandomSampler([1] * 12, 12, generator=seeded())
    ),
    "sampler that shuffles in place": lambda: DataLoader(range(100), 10, sampler=Shuffling()),
    "array that is shuffled": lambda: DataLoader(range(100), 10, sampler=ShufflingArray()),
    "dataset's generators": lambda: DataLoader(Augmented(), 2),
    "persistent workers": lambda: DataLoader(
        Augmented(), 2, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "dataset's position": lambda: DataLoader(Counting(), 2),
    "dataset's stream": lambda: DataLoader(Streaming(), 2),
    "generator": lambda: (torch.tensor([number]) for number in range(12)),
    "iterator of a loader": lambda: iter(DataLoader(range(12), 2)),
    "combined": combined,
}


@pytest.mark.parametrize("name", LOADERS)
def test_example_batches_leave_a_loader_as_it_was(name):
    def two_epochs(looks):
        with isolated_rng(0):
            loader = rewindable(LOADERS[name]())
            for _ in range(looks):
                with isolated_rng(1):
                    unfinished = loader_batches(loader, LAYOUT)
                    seen = {str(batch.args) for batch in islice(unfinished, 3)}
                assert len(seen) == 3
            return [str(batch) for _ in range(2) for batch in loader]

    assert two_epochs(looks=2) == two_epochs(looks=0)


def test_a_dict_of_loaders_gives_a_dict_of_batches():
    loaders = {"a": DataLoader(range(4), 2), "b": DataLoader(range(9), 3)}
    batch = next(loader_batches(loaders, LAYOUT))
    assert {k: v.tolist() for k, v in batch.kwargs.items()} == {"a": [0, 1], "b": [0, 1, 2]}


def test_a_dataset_sorted_by_class_gives_mixed_batches():
    dataset = torch.utils.data.TensorDataset(torch.zeros(200), torch.arange(200) // 100)
    assert next(loader_batches(train_loader(dataset, LAYOUT), LAYOUT)).target.unique().numel() == 2


Pair = namedtuple("Pair", ["image", "label"])


@pytest.mark.parametrize(
    ("raw", "layout", "args", "kwargs", "target"),
    [
        ("x", {}, ("x",), {}, None),
        (["x", "y", "id"], {}, ("x",), {}, "y"),
        (["y", "x"], {"inputs": {"a": 1}}, (), {"a": "x"}, "y"),
        (["x", "id", "y"], {"target": -1}, ("x",), {}, "y"),
        ({"a": "x", "labels": "y"}, {}, (), {"a": "x", "labels": "y"}, "y"),
        ({"a": "x", "b": "y"}, {"target": "b"}, (), {"a": "x"}, "y"),
        ({"image": "x", "label": "y"}, {"inputs": {"a": "image"}}, (), {"a": "x"}, "y"),
        (Pair("x", "y"), {"inputs": {"a": "image"}, "target": "label"}, (), {"a": "x"}, "y"),
        (
            ["x", "h", "y"],
            {"inputs": {"a": 0, "f": {"l": 1}}},
            (),
            {"a": "x", "f": {"l": "h"}},
            "y",
        ),
    ],
)
def test_a_batch_is_taken_apart(raw, layout, args, kwargs, target):
    batch = split_batch(raw, BatchLayout(**layout))
    assert (batch.args, batch.kwargs, batch.target) == (args, kwargs, target)


@pytest.mark.parametrize(("raw", "at"), [([1, 2], 2), ([1, 2], "y"), (torch.ones(4), 1), ({}, 0)])
def test_a_target_that_is_not_there_is_a_mistake(raw, at):
    with pytest.raises(RecipeError, match=r"batch\.target: the batch has no"):
        split_batch(raw, BatchLayout(target=at))
