"""muP's groups in a fit, after `load` and a resume, and in a user's own optimizer."""

import json
import pickle

import pytest
import pytorch_lightning as pl
import torch
import yaml

import trainprep
from tests.pipeline.shard_cases import tensors_of
from tests.pipeline.test_shard_prepare import assert_holds_its_rows, sharded
from tests.stages.mup_models import gpt2, mlp, recipe
from trainprep._cli import main
from trainprep.models import DeepMLP

SEEN = []
CHECK = {"key": "vars.width", "values": [32, 128], "seeds": 1}


class Rates(pl.Callback):
    def on_train_batch_start(self, trainer, module, *args):
        names = {id(p): name.removeprefix("net.") for name, p in module.named_parameters()}
        groups = trainer.optimizers[0].param_groups
        SEEN.append({names[id(p)]: dict(group) for group in groups for p in group["params"]})


def rows():
    random = torch.Generator().manual_seed(0)
    return torch.utils.data.TensorDataset(
        torch.randn(32, 32, generator=random), torch.arange(32) % 10
    )


def fit(folder, *overrides, source=None, **keys):
    trainer = {"max_steps": 4, "callbacks": [{"_target_": f"{__name__}.Rates"}]}
    training = {"mode": "fit", "task": "classification", "data": {"_target_": f"{__name__}.rows"}}
    if source is None:
        source = folder.with_suffix(".yaml")
        data = recipe(mlp()) | training | {"trainer": trainer} | keys
        source.write_text(yaml.safe_dump(data, sort_keys=False))
    SEEN.clear()
    assert main([str(source), f"hydra.run.dir={folder}", *overrides]) == 0
    return json.loads((folder / "manifest.json").read_text())


def warnings(manifest):
    return [found["message"] for record in manifest["stages"] for found in record["findings"]]


def options(groups, model, name):
    group = next(g for g in groups if any(p is model.get_parameter(name) for p in g["params"]))
    return group["lr"], group.get("weight_decay"), group.get("eps")


def test_the_factors_compose_with_groups_and_layer_decay(tmp_path):
    groups = {"biases": {"param": "bias", "lr": 0.02, "weight_decay": 0}}
    manifest = fit(tmp_path / "run", optimizer={"lr": 0.01, "layer_decay": 0.5, "groups": groups})
    found = {name: (g["lr"], g["weight_decay"], g["eps"]) for name, g in SEEN[0].items()}
    assert found["fc.weight"] == (0.01 / 4, 0.04, 4e-8)
    assert found["linear2.weight"] == (0.01 / 2 / 4, 0.04, 1e-8)
    assert found["linear2.bias"] == (0.02 / 2, 0, 1e-8)
    assert found["linear0.weight"] == (0.01 / 8, 0.01, 1e-8)
    assert SEEN[0]["fc.weight"]["name"] == "depth_3+readout_x0.25"
    assert warnings(manifest) == manifest["training"]["warnings"] == []


def test_a_single_max_lr_is_the_base_models(tmp_path):
    manifest = fit(
        tmp_path / "run", optimizer="sgd", scheduler={"name": "OneCycleLR", "max_lr": 0.1}
    )
    peaks = [SEEN[0][f"{name}.weight"]["max_lr"] for name in ("linear0", "linear1", "fc")]
    assert peaks == pytest.approx([0.4, 0.1, 0.025])
    assert warnings(manifest) == manifest["training"]["warnings"] == []


def test_an_optimizer_of_another_kind_is_said(tmp_path):
    (message,) = warnings(fit(tmp_path / "plain", optimizer="RMSprop"))
    assert "RMSprop's rates are not scaled" in message and SEEN[0]["fc.weight"]["lr"] == 0.01
    assert warnings(fit(tmp_path / "told", "+stages.mup.treat_as=adam", optimizer="RMSprop")) == []
    assert SEEN[0]["fc.weight"]["lr"] == 0.01 / 4


def test_a_resume_load_a_pickle_and_the_saved_recipe_scale_once(tmp_path):
    fit(tmp_path / "whole")
    fit(tmp_path / "half", "trainer.max_steps=2")
    (checkpoint,) = (tmp_path / "half").rglob("last.ckpt")
    assert warnings(fit(tmp_path / "resumed", f"ckpt_path={checkpoint}")) == []
    assert len(SEEN) == 2
    fit(tmp_path / "again", source=tmp_path / "whole/recipe.yaml")
    whole, *others = (
        trainprep.load(tmp_path / n, trust=True) for n in ("whole", "resumed", "again")
    )
    others.append(pickle.loads(pickle.dumps(whole)))
    others.append(trainprep.prepare(recipe(mlp()), others[-1]).model)
    for model in others:
        torch.testing.assert_close(model.state_dict(), whole.state_dict())
        groups = trainprep.mup_groups(model, torch.optim.AdamW, lr=0.1)
        assert options(groups, model, "fc.weight") == (0.025, 0.04, 4e-8)


def test_an_export_computes_what_the_model_does(tmp_path):
    from transformers import GPT2LMHeadModel

    source = recipe(gpt2(n_head=2, n_layer=1)) | {"save": {"format": "pretrained"}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(source))
    assert main([str(tmp_path / "recipe.yaml"), f"hydra.run.dir={tmp_path}/run"]) == 0
    (config,) = (tmp_path / "run").rglob("config.json")
    models = GPT2LMHeadModel.from_pretrained(config.parent), trainprep.prepare(source).model
    torch.testing.assert_close(*(model.eval()(torch.arange(16)[None]).logits for model in models))


def test_ones_own_groups_are_split():
    model = trainprep.prepare(recipe(mlp())).model
    own = [{"params": model.fc.parameters(), "lr": 1.0}, {"params": model.linear0.weight}]
    groups = trainprep.mup_groups(model, torch.optim.SGD, own, lr=0.1, weight_decay=0.2)
    found = [
        options(groups, model, name)[:2] for name in ("fc.weight", "fc.bias", "linear0.weight")
    ]
    assert found == [(0.25, 0.8), (1.0, 0.2), (0.4, 0.05)]
    with pytest.raises(trainprep.RecipeError, match="needs the base model's `lr`"):
        trainprep.mup_groups(model, torch.optim.SGD)
    with pytest.raises(trainprep.RecipeError, match="treat_as"):
        trainprep.mup_groups(model, torch.optim.RMSprop)
    with pytest.raises(trainprep.RecipeError, match="no mup stage"):
        trainprep.mup_groups(DeepMLP(), torch.optim.SGD)


def test_named_parameters_are_split_and_keep_their_names():
    model = trainprep.prepare(recipe(mlp())).model
    groups = trainprep.mup_groups(model, torch.optim.AdamW, model.named_parameters(), lr=1.0)
    groups = torch.optim.AdamW(groups).param_groups
    rates = {name: group["lr"] for group in groups for name in group["param_names"]}
    assert [rates[f"{name}.weight"] for name in ("linear0", "linear1", "fc")] == [1, 0.25, 0.25]


@pytest.mark.parametrize(("decoupled", "decays"), [(False, [0.25, 1, 4]), (True, [1, 4, 4])])
def test_a_decay_that_adam_adds_keeps_its_share_of_the_gradient(decoupled, decays):
    """The gradients go as 1 / m, 1 / m and 1, and what training adds as 1, 1 / m and 1 / m."""
    model = trainprep.prepare(recipe(mlp())).model
    given = {"lr": 0.1, "weight_decay": 1.0, "decoupled_weight_decay": decoupled}
    groups = trainprep.mup_groups(model, torch.optim.Adam, **given)
    names = "linear0.weight", "linear1.weight", "fc.weight"
    assert [options(groups, model, name)[1] for name in names] == decays


def test_a_plain_loop_is_warned_once_if_it_goes_without_the_groups(caplog):
    model = trainprep.prepare(recipe(mlp())).model
    torch.optim.Adam(trainprep.mup_groups(model, torch.optim.Adam, lr=0.1)).step()
    assert caplog.messages == []
    flattened = torch.optim.Adam(trainprep.mup_groups(model, torch.optim.Adam, lr=0.1))
    torch.optim.lr_scheduler.OneCycleLR(flattened, 0.1, 10)
    for optimizer in (torch.optim.Adam(model.parameters()), flattened) * 2:
        optimizer.step()
    assert ["does not use muP's groups" in line for line in caplog.messages] == [True, True]

    model = DeepMLP(32, 128, 3)
    result = trainprep.prepare(recipe(mlp()), model, optimizer=torch.optim.SGD(model.parameters()))
    assert "trainprep.mup_groups(model, SGD" in warnings(result.manifest)[0]


class Own(pl.LightningModule):
    def __init__(self, uses_groups, width=128):
        super().__init__()
        self.net, self.uses_groups = DeepMLP(32, width, 3), uses_groups

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        groups = trainprep.mup_groups(self, torch.optim.AdamW, lr=0.1)
        return torch.optim.AdamW(groups if self.uses_groups else self.parameters())


@pytest.mark.parametrize("uses_groups", [True, False])
def test_the_callbacks_warn_of_an_optimizer_without_the_groups(uses_groups, tmp_path):
    callbacks = trainprep.callbacks(recipe(mlp()), root="net")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(
        accelerator="cpu", max_steps=1, callbacks=callbacks, default_root_dir=tmp_path, **quiet
    )
    trainer.fit(Own(uses_groups), torch.utils.data.DataLoader(rows(), 8))
    assert len(warnings(callbacks[0].manifest)) == (not uses_groups)


@pytest.mark.parametrize("has_init", [False, True])
def test_shards_have_the_values_and_the_groups_of_one_process(has_init):
    rules = {"all": {"type": "linear", "param": "weight", "scheme": "xavier_normal"}}
    check = CHECK if has_init else None
    before = {"init": {"rules": rules}} if has_init else {}
    source = recipe(gpt2(n_head=2, n_layer=1), before=before, coordinate_check=check)
    models = sharded(source).model, trainprep.prepare(source).model
    assert_holds_its_rows(models[0], tensors_of(models[1]))
    name, kind = "transformer.ln_f.weight", torch.optim.AdamW
    for model in models:
        assert options(trainprep.mup_groups(model, kind, lr=1e-3), model, name) == (
            0.00025,
            0.04,
            4e-8,
        )


def test_the_check_runs_the_network_of_a_module_without_a_forward():
    model = {"_target_": f"{__name__}.Own", "uses_groups": True, "width": "${vars.width}"}
    source = recipe(mlp() | {"model": model}, coordinate_check=CHECK)
    record = trainprep.prepare(source).manifest["stages"][-1]
    assert "unknown" not in record and record["metrics"]["slope"] < 0.35


@pytest.mark.gpu
def test_the_check_and_the_groups_on_a_gpu(tmp_path):
    stages = recipe(mlp(), coordinate_check=CHECK)["stages"]
    manifest = fit(tmp_path / "run", "trainer.accelerator=gpu", stages=stages)
    assert SEEN[0]["fc.weight"]["lr"] == 1e-3 / 4 and SEEN[0]["fc.weight"]["params"][0].is_cuda
    assert warnings(manifest) == [] and manifest["stages"][1]["metrics"]["slope"] < 0.35
