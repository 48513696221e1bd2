"""One architecture of the census, as its columns get it."""

import copy
from functools import cached_property

import torch
from torch.utils._pytree import tree_leaves

import trainprep
from benchmarks import _architectures


class Skip(Exception):
    """The column does not apply to this model."""


class Subject:
    """One architecture. The columns work on copies of its model."""

    def __init__(self, name):
        architecture = _architectures.find(name)
        self.name, self.make, self._batch = name, architecture.make, architecture.batch
        self.original = architecture.model

    @property
    def batch(self):
        if self._batch is None:
            raise Skip
        return copy.deepcopy(self._batch)

    def prepared(self, **stages):
        """The prepared copy, and the record of the last stage."""
        recipe = {"seed": 0, "stages": stages}
        result = trainprep.prepare(recipe, copy.deepcopy(self.original), self.batch)
        return result.model, result.manifest["stages"][-1]

    def output(self, model):
        torch.manual_seed(0)
        with torch.no_grad():
            return model(**self.batch)

    def require_training(self):
        if not self._trains:
            raise Skip

    @cached_property
    def _trains(self):
        try:
            self.output(copy.deepcopy(self.original).train())
        except Exception:
            return False
        return True


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
