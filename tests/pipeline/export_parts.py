"""Models with adapters, and the outputs of what their runs export."""

import torch
from torch import nn

import trainprep
from tests.helpers import findings
from tests.pipeline.data_parts import reviews, write_csv

HERE = "tests.pipeline.export_parts"
ADAPTER, PRETRAINED = "save.format=adapter", "save.format=pretrained"
CLASSIFIER = "ForSequenceClassification"
NET = {"_target_": f"{HERE}.Net"}
IDS = torch.tensor([[3, 4, 5, 6, 7], [4, 8, 9, 10, 11]])
PIXELS = torch.linspace(-1, 1, 2 * 3 * 8 * 8).view(2, 3, 8, 8)


def wrapped(model, targets, kind="LoraConfig", **options):
    """The recipe's `model`, inside a PeftModel."""
    config = {"_target_": f"peft.{kind}", "target_modules": targets, **options}
    return {"_target_": "peft.get_peft_model", "model": model, "peft_config": config}


def lora(*paths, **options):
    return {"rules": {"layers": {"path": list(paths), "r": 2, **options}}}


def fit(folder, task="classification", **keys):
    """A recipe that trains for a few steps on a table of texts."""
    data = {"_target_": "trainprep.data.table", "train": write_csv(folder / "t.csv", reviews(24))}
    recipe = {"mode": "fit", "task": task, "data": data, "optimizer": {"lr": 0.05}}
    return recipe | {"batch": {"size": 8}, "trainer": {"max_epochs": 1}} | keys


def thaw(*paths, **keys):
    rule = {"path": list(paths), "set": {"requires_grad": True}}
    return {"kind": "setattr", "rules": {"some": rule}, **keys}


def warned(run):
    assert run.status == 0, run.job().get("error")
    return {each["check"]: each["message"] for each in findings(run.job(), "warning")}


def trained(run):
    assert run.status == 0, run.job().get("error")
    return trainprep.load(run.directory, trust=True).eval()


def assert_same(opened, model, inputs=IDS, **tolerances):
    got, expected = (each.eval()(inputs) for each in (opened, model))
    got, expected = (getattr(each, "logits", each) for each in (got, expected))
    torch.testing.assert_close(got, expected, **tolerances or {"atol": 1e-4, "rtol": 1e-4})


class Net(nn.Module):
    """As if pretrained, but for its `fc`, which has a namesake in `block`."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 3)
        with torch.random.fork_rng():
            torch.manual_seed(1)
            self.conv, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
            self.block = nn.ModuleDict({"fc": nn.Linear(8, 8), "out": nn.Linear(8, 8)})
            self.scale = nn.Parameter(torch.rand(8))

    def forward(self, x):
        x = self.norm(self.conv(x)).relu().mean((2, 3)) * self.scale
        return self.fc(self.block["out"](self.block["fc"](x).relu()))
