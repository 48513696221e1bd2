import pickle

import torch
from torch import nn

from trainprep.core import Batch, Tree
from trainprep.core._trace.lazy import lazy_layers, lazy_shapes, materialise, materialise_shapes


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.LazyConv1d(4, 3, groups=2), nn.LazyConvTranspose1d(6, 3), nn.LazyBatchNorm1d()
        )
        self.aux = nn.LazyLinear(2)

    def forward(self, x):
        return self.aux(self.body(x)) if self.training else self.body(x)


BATCH = Batch((torch.ones(2, 8, 5),))


def test_shapes_alone_give_the_layers_that_a_forward_gives():
    run, sized = Net(), Net()
    materialise(run, BATCH)
    shapes = lazy_shapes(sized, BATCH)
    assert len(lazy_layers(Tree(sized))) == 4
    materialise_shapes(sized, shapes)
    assert repr(sized) == repr(run)
    assert "Lazy" not in repr(run)
    sized.load_state_dict(run.state_dict())
    assert torch.equal(BATCH.run(pickle.loads(pickle.dumps(sized))), BATCH.run(run))


def test_the_values_follow_the_seed_alone():
    first, second, state = Net(), Net(), torch.get_rng_state()
    materialise(first, BATCH, seed=1)
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    materialise(second, BATCH, seed=1)
    assert torch.equal(first.aux.weight, second.aux.weight)
