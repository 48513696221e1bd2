"""What a layer's bytecode refers to. Each Python compiles these layers in its own way."""

import torch.nn.functional as F
from torch import nn

from trainprep.core._layers.code import only_computes, reads_of


class Base(nn.Module):
    def helper(self, x):
        return F.dropout(x, self.rate, self.training)


class ThroughSuper(Base):
    def forward(self, x):
        return super().helper(x)


class LocalConfig(nn.Module):
    def forward(self, x, config):
        return F.dropout(x, config.rate)


class Branching(nn.Module):
    def forward(self, x, strong):
        return F.dropout(x, 0.5 if strong else 0.1, self.training)


class Nested(nn.Module):
    def forward(self, xs):
        try:
            return [F.dropout(x, 0.1, self.training) for x in xs]
        finally:
            self.last = F.dropout(xs[0], 0.1, self.training)


class Writing(nn.Module):
    def forward(self, x, start):
        x[start:] = x[start:] @ self.weight


def test_a_method_that_is_called_through_super():
    reads = reads_of(ThroughSuper())
    assert reads.attributes == {"helper": 1, "rate": 1, "training": 1}
    assert reads.dropouts == 1


def test_a_config_in_a_local_variable():
    assert reads_of(LocalConfig()).attributes == {"config.rate": 1}


def test_each_place_in_the_source_counts_once():
    for layer, count in ((Branching(), 1), (Nested(), 2)):
        reads = reads_of(layer)
        assert reads.attributes == {"training": count} and reads.dropouts == count


def test_a_product_and_a_write_to_a_slice():
    assert reads_of(Writing()).functions == {"matmul"} and not only_computes(Writing())
