"""What the resumed sweeps' recipes name."""

import json
import os
import signal
import time
from pathlib import Path

from pytorch_lightning import Callback


class Breaks(Callback):
    """Notes each epoch. `BREAK=lr,epoch,how` sends the sweep a signal there, or kills the `job`."""

    def on_train_epoch_start(self, trainer, pl_module):
        at = f"{trainer.optimizers[0].param_groups[0]['lr']},{trainer.current_epoch}"
        where, _, name = os.environ.get("BREAK", "").rpartition(",")
        if where == at and name == "job":
            os.kill(os.getpid(), signal.SIGKILL)
        if where == at:
            os.kill(os.getppid(), signal.Signals[name])
            for _ in range(600):
                time.sleep(0.1)
        with Path("epochs.txt").open("a") as file:
            file.write(f"{at}\n")


def note_study(config, trial):
    """A custom search space that adds nothing, and saves what the sampler has to go on."""
    trials = [(each.state.name, each.value) for each in trial.study.trials]
    Path("study.json").write_text(json.dumps(trials))
