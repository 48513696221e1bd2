"""The guard stage: watch training, and act on a bad batch before its step spoils the weights."""

from typing import Any

from torch import nn

from trainprep._protocol import Context
from trainprep._protocol.monitor import Loop, Monitor, Monitoring
from trainprep.core._walk import Tree
from trainprep.stages._verify.bounds import MatchedRules
from trainprep.stages._verify.guard.monitor import GuardMonitor
from trainprep.stages._verify.guard.options import GuardOptions
from trainprep.stages._verify.guard.samples import read_saved
from trainprep.stages._verify.options import GUARD_CHECKS

_NO_FIT = "watches nothing, as no Trainer trains here. Use `mode=fit`, or `trainprep.callbacks`."


class Guard(Monitoring):
    """Checks the loss and the gradients of every step, and the activations of some."""

    Options = GuardOptions
    options: GuardOptions

    def plan(self, model: nn.Module, context: Context) -> dict[str, Any]:
        MatchedRules(Tree(model), self.options.rules, f"{self.key}.rules")  # for its mistakes
        if self.options.replay is not None:
            read_saved(self.options.replay, f"{self.key}.replay")
        if context.trains:
            return {"summary": ["watches training", *self.options.idle(GUARD_CHECKS)]}
        return {"summary": ["watched nothing"], "findings": self.options.notice(_NO_FIT)}

    def monitor(self, loop: Loop) -> Monitor:
        return GuardMonitor(self.name, self.options, loop)
