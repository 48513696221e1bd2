"""Example batches from a user's loader, which must not notice."""

import functools

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, random_split

import trainprep
from tests.pipeline.lightning_parts import (
    INIT,
    WITNESS,
    Lit,
    Witness,
    assert_same,
    dataset,
    fit,
    loader,
    recipe,
    trainer,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:::(pytorch_)?lightning")


def seeded():
    return torch.Generator().manual_seed(1)


class Stream(IterableDataset):
    def __init__(self):
        self.position, self.generator = 0, seeded()

    def __iter__(self):
        for _ in range(8):
            self.position += 1
            yield torch.randn(4, generator=self.generator) + torch.rand(4), self.position % 3


class Resplit(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.generator, self.calls = seeded(), 0

    def train_dataloader(self):
        self.calls += 1
        order = torch.randperm(16, generator=self.generator).roll(self.calls)[torch.randperm(16)]
        return loader(sampler=order.tolist())


class Held(pl.LightningDataModule):
    def setup(self, stage):
        self.batches = (batch for batch in list(loader()))

    def train_dataloader(self):
        return self.batches


LOADERS = {
    "shuffled": lambda: loader(shuffle=True),
    "own generator": lambda: loader(shuffle=True, generator=seeded()),
    "sampler": lambda: loader(sampler=WeightedRandomSampler([1] * 16, 16, generator=seeded())),
    "persistent workers": lambda: loader(shuffle=True, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(), batch_size=4),
    "one-shot": lambda: (batch for batch in list(loader())),
    "datamodule": Resplit,
    "held iterator": Held,
}


@pytest.mark.parametrize("name", LOADERS)
def test_training_is_bit_identical_with_verify_on_and_off(name):
    def train(**checks):
        torch.manual_seed(0)
        module, _ = fit(recipe(init=INIT, **checks), data=LOADERS[name](), max_epochs=2)
        return module, torch.get_rng_state()

    (plain, plain_state), (checked, checked_state) = train(), train(verify={"batches": 2})
    assert torch.equal(torch.cat(plain.batches), torch.cat(checked.batches))
    assert_same(weights(plain), weights(checked))
    assert torch.equal(plain_state, checked_state)


def shown(module=None, data=None, inputs=None, **keys):
    """The batch that a check gets."""
    Witness.SEEN.clear()
    callbacks = trainprep.callbacks({**recipe(look=WITNESS), **keys}, root="net", inputs=inputs)
    trainer(callbacks, limit_train_batches=0).fit(module or Lit(), data or loader())
    return Witness.SEEN[0]["batch"]


def test_inputs_come_before_the_loader():
    x, y = dataset()[:4]
    assert torch.equal(shown().args[0], x) and torch.equal(shown().target, y)
    assert torch.equal(shown(inputs=x + 1).args[0], x + 1)


def test_shapes_stand_in_for_batches_that_a_step_converts():
    Witness.SEEN.clear()
    stages = {**recipe(look=WITNESS), "inputs": {"x": {"shape": [2, 4]}}}
    images = DataLoader([(torch.zeros(2, 2), 0)] * 4, batch_size=4)
    for data in (loader(), images):
        fit(stages, data=data, limit_train_batches=0)
    assert [len(each["batch"].tensors()[0]) for each in Witness.SEEN] == [4, 2]
    with pytest.raises(trainprep.RecipeError, match=r"(?s)failed on this batch.*`inputs=`"):
        fit(recipe(verify={}), data=images)


def test_the_batch_key_picks_parts_also_of_several_loaders():
    data = {"pairs": loader(), "images": DataLoader(dataset().tensors[0] + 1, batch_size=2)}
    batch = shown(data=data, batch={"inputs": {"x": "images"}})
    assert torch.equal(batch.kwargs["x"], dataset().tensors[0][:2] + 1)


def test_the_modules_transfer_hooks_apply():
    class Normalising(Lit):
        def on_after_batch_transfer(self, batch, index):
            return batch[0].mul_(2), batch[1]

    assert torch.equal(shown(Normalising()).args[0], dataset()[:4][0] * 2)


class Caching(Lit):
    def construct(self):
        super().construct()
        self.cached, self.steps_per_epoch, self.calls, self.parts = None, 0, 0, []

    def make(self):
        self.parts.append("train")
        self.steps_per_epoch = len(made := loader(shuffle=True))
        return made

    def train_dataloader(self):
        self.calls += 1
        if self.cached is None:
            self.cached = self.make()
        return self.cached


class Splitting(Caching):
    def make(self):
        self.parts.append("train")
        self.steps_per_epoch = 3
        return DataLoader(random_split(dataset(), [12, 4])[0], batch_size=4)


class Memoised(Caching):
    train_dataloader = functools.cache(Caching.make)


class Scheduling(Caching):
    def configure_optimizers(self):
        self.train_dataloader()
        return torch.optim.SGD(self.parameters(), 1 / self.steps_per_epoch)


@pytest.mark.parametrize("root", ["net", None])
@pytest.mark.parametrize("cls", [Caching, Splitting, Memoised, Scheduling])
def test_a_hook_that_caches_its_loader_behaves_as_without_trainprep(cls, root):
    def train(callbacks):
        torch.manual_seed(0)
        module = type("Forward", (cls,), {"forward": lambda self, x: self.net(x)})()
        trainer(callbacks).fit(module)
        state = module.steps_per_epoch, module.calls, module.parts, set(vars(module))
        return *state, torch.cat(module.batches).tolist()

    early = recipe(look=WITNESS, setattr={}, verify={})  # a look before the optimizers are made
    *plain, names, batches = train([])
    *checked, more_names, same_batches = train(trainprep.callbacks(early, root=root))
    assert checked == plain and plain[0] > 0 and same_batches == batches
    assert all(name.startswith("_trainprep") for name in more_names - names)
