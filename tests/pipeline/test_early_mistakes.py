"""Mistakes that the command reports before it imports torch."""

import json

import pytest
import torch
from omegaconf import OmegaConf

from tests.helpers import python
from trainprep import RecipeError, stages
from trainprep._recipe import check_recipe
from trainprep._recipe.calls import OPTIMIZERS, SCHEDULERS
from trainprep._recipe.files import Document

SCRIPT = """
import json, sys
from trainprep._cli import main
for number, words in enumerate(json.loads(sys.argv[1])):
    assert main([*words, f"hydra.run.dir=out{number}"]) == 2, words
    assert not sys.modules.keys() & {"torch", "pytorch_lightning"}, words
    print("=====", file=sys.stderr)
assert main(["mode=plan"]) == 0
"""
SEVERAL = {
    **{f"+stages.my_{kind}={{kind:{kind},typo:1}}": f"my_{kind}.typo: " for kind in stages.kinds()},
    "stages.init.rules.convs.scheme=kaiming": "Did you mean",
    "+stages.build.weights=gone.pt": "there is no file gone.pt",
    "stages.verify.batches=many": "stages.verify.batches: ",
    "+stages.prune.after=nothing": "there is no stage 'nothing'",
    "model._target_=absent.Net": "There is no module 'absent'",
    "optimizer.name=adamm": "Did you mean 'Adam'",
    "+inputs.y={shape:[2],value:[1,2,3]}": "does not fill the shape",
    "+trainer.max_epoch=1": "Did you mean 'max_epochs'",
    "ckpt_path=gone.ckpt": "gone.ckpt does not exist",
}


@pytest.mark.slow
def test_mistakes_that_need_no_model_need_no_torch(tmp_path):
    (tmp_path / "broken.yaml").write_text("stages: [")
    several = [f"++{word.lstrip('+')}" for word in SEVERAL]
    calls = [several, ["broken.yaml"], ["gone.yaml"], ["sed=1"], ["-m", "seed=0,1", "+typo=1"]]
    done = python("-c", SCRIPT, json.dumps(calls), cwd=tmp_path, fresh=True)
    assert done.returncode == 0, done.stderr
    together, syntax, missing, override, sweep, _ = done.stderr.split("=====\n")
    assert [text for text in SEVERAL.values() if text not in together] == []
    assert syntax.startswith("broken.yaml, line") and missing.startswith("gone.yaml")
    assert "Did you mean 'seed'" in override and "typo: is not a known key" in sweep
    manifest = json.loads((tmp_path / "out0/manifest.json").read_text())
    assert manifest["error"]["kind"] == "recipe" and (tmp_path / "out0/report.html").is_file()
    assert torch.__version__.startswith(manifest["versions"]["torch"])


def test_a_users_module_may_put_a_later_target_on_the_path():
    def check(model):
        recipe = {"model": {"_target_": model}, "data": {"_target_": "vendored.points"}}
        return check_recipe(OmegaConf.create(recipe), Document({}), imports=False)

    assert check("tests.pipeline.training_parts.net").data["data"]
    with pytest.raises(RecipeError, match="There is no module 'vendored'"):
        check("torch.nn.Identity")


def test_the_names_read_from_torchs_source_are_its_classes():
    for names, module, base in (
        (OPTIMIZERS, torch.optim, torch.optim.Optimizer),
        (SCHEDULERS, torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler),
    ):
        exported = {name: getattr(module, name) for name in module.__all__}
        classes = {n for n, v in exported.items() if base in getattr(v, "__mro__", ())[1:]}
        assert names.keys() - {"cosine", "linear"} == classes
