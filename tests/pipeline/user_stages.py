"""Stages as users write them, for `_target_`."""

import dataclasses

import torch
from torch import nn

import trainprep


class Scale(trainprep.Stage):
    """Takes its keys in a constructor, and plans a bare list."""

    def __init__(self, factor=2.0):
        self.factor = factor

    def plan(self, model, context):
        return [node.path for node in trainprep.select(model, param="weight")]

    def apply(self, model, plan):
        with torch.no_grad():
            for path in plan:
                model.get_parameter(path).mul_(self.factor)


class Tag(trainprep.Stage):
    effect = "attributes"

    class Options(trainprep.Options):
        value: float | str = "seen"

    def plan(self, model, context):
        return {"changes": [{"path": "", "rule": "tag"}], "value": self.options.value}

    def apply(self, model, plan):
        model.tags = [*getattr(model, "tags", []), (self.name, plan["value"])]


@dataclasses.dataclass
class Judge(trainprep.Stage):
    effect = "check"
    severity: str = "error"

    def plan(self, model, context):
        return {
            "findings": [trainprep.finding("taste", self.severity, "", "[red]ugly[/]", size=1e999)]
        }


class Broken(trainprep.Stage):
    def __init__(self, how):
        self.how = how

    def plan(self, model, context):
        return {"layer": model} if self.how == "plan" else {}

    def apply(self, model, plan):
        if self.how == "return":
            return nn.ReLU()
        raise ZeroDivisionError("oops")
