"""On a resume, optimizer state follows the parameters' names."""

import functools

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

import trainprep
from tests.helpers import ROOT, findings
from tests.pipeline.lightning_parts import loader, trainer
from tests.pipeline.training_parts import FIT, Result
from trainprep._lightning.optimizer_state import NAMES


class Module(pl.LightningModule):
    def __init__(self, order=1):
        super().__init__()
        self.net, self.order = (
            nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3))),
            order,
        )

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        rates = zip(self.parameters(), (0.1, 0.2, 0.4), strict=True)
        groups = [{"params": [each], "lr": lr} for each, lr in rates if each.requires_grad]
        optimizer = torch.optim.Adam(groups[:: self.order])
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: 0.5**at)]

    def on_train_start(self):
        self.start = self.moments()

    def moments(self):
        state = self.trainer.optimizers[0].state
        return {
            n: state[p]["exp_avg"].tolist() for n, p in self.net.named_parameters() if p in state
        }


def freezing(path):
    return {"setattr": {"rules": {"it": {"path": path, "set": {"requires_grad": False}}}}}


def fit(frozen, ckpt_path=None, order=1):
    module, callback = Module(order), trainprep.Callback({"stages": freezing(frozen)}, "net")
    made = trainer([callback], max_epochs=2 if ckpt_path else 1)
    made.fit(module, loader(), ckpt_path=ckpt_path)
    return module, findings(callback.manifest)


@pytest.fixture
def first(tmp_path):
    """A checkpoint of a fit with layer 0 frozen, and its moments."""
    module, _ = fit("0")
    module.trainer.save_checkpoint(tmp_path / "last.ckpt")
    return tmp_path / "last.ckpt", module.moments()


def rates(module):
    return [group["lr"] for group in module.trainer.optimizers[0].param_groups]


def test_another_layer_of_the_same_shape_gets_no_foreign_state(first):
    file, moments = first
    module, found = fit("2", file)
    assert module.start == {"1.weight": moments["1.weight"]}
    assert rates(module) == pytest.approx([0.1 / 4, 0.2 / 4])
    assert "starts anew for net.0.weight, and is dropped for net.2.weight" in str(found)


def test_state_and_rates_follow_groups_in_another_order(first):
    file, moments = first
    module, found = fit("0", file, order=-1)
    assert module.start == moments and not found
    assert rates(module) == pytest.approx([0.4 / 4, 0.2 / 4])


def test_a_checkpoint_without_names_resumes_only_with_the_same_frozen(first):
    file, moments = first
    torch.save({key: part for key, part in torch.load(file).items() if key != NAMES}, file)
    assert fit("0", file)[0].start == moments
    with pytest.raises(trainprep.RecipeError, match="ckpt_path: does not name"):
        fit("2", file)


def test_the_released_checkpoint_resumes(tmp_path):
    file = ROOT / "tests/fixtures/format-1/last.ckpt"
    saved = torch.load(file)
    steps = saved["global_step"] + 2
    result = Result(
        tmp_path, saved["trainprep"]["recipe"], f"ckpt_path={file}", f"trainer.max_steps={steps}"
    )
    assert result.metrics and result.job()["training"]["steps"] == steps


def test_a_group_that_is_new_in_a_resume_joins_the_schedule(tmp_path):
    run = functools.partial(Result, tmp_path)
    optimizer = {"lr": 0.08, "groups": {"stem": {"path": "stem", "lr": 0.008}}}
    scheduler = {"name": "StepLR", "step_size": 1, "gamma": 0.5}
    recipe = FIT | {"optimizer": optimizer, "scheduler": scheduler}
    frozen = run(recipe | {"stages": freezing("stem")})
    resumed = run(recipe, f"ckpt_path={frozen.directory}", "trainer.max_epochs=3")
    assert resumed.metrics and not resumed.job()["training"]["warnings"]
    assert "starts anew for net.stem.weight" in str(findings(resumed.job()))
    (saved,) = torch.load(resumed.directory / "checkpoints/last.ckpt")["optimizer_states"]
    assert [group["lr"] for group in saved["param_groups"]] == pytest.approx([0.01, 0.001])
    assert [int(saved["state"][number]["step"]) for number in range(6)] == [9] * 4 + [3] * 2
