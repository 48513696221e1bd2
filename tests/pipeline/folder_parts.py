"""Models, callbacks and checks for the tests of a run's folder."""

import csv
import json
import os
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
import yaml
from safetensors.torch import load_file
from torch import nn

from tests.pipeline.training_parts import FIT, net

PARTS = __name__
SAVER = {"_target_": "pytorch_lightning.callbacks.ModelCheckpoint"}


def with_callbacks(*callbacks, **trainer):
    return {**FIT, "trainer": {"max_epochs": 2, "callbacks": list(callbacks), **trainer}}


def files_in(folder):
    """Each file's content, by its path from the folder."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def manifest_in(folder):
    return json.loads(Path(folder, "manifest.json").read_text())


def assert_whole(folder):
    """Open every file that is not in, or itself, a scratch name."""
    for name, content in files_in(folder).items():
        file = Path(folder, name)
        if ".partial" in name or file.suffix == ".lock" or ".jobs-" in name:
            continue
        assert content, name
        if file.suffix == ".ckpt":
            assert torch.load(file)["state_dict"]
        elif file.suffix == ".safetensors":
            assert load_file(file)
        elif file.suffix == ".json":
            assert json.loads(content)
        elif file.suffix == ".html":
            assert content.rstrip().endswith(b"</html>"), name
        elif file.suffix == ".csv":
            rows = list(csv.reader(content.decode().splitlines()))
            assert content.endswith(b"\n") and len(set(map(len, rows))) == 1, name
        else:
            assert content.endswith(b"\n") and yaml.safe_load(content) is not None, name


ODD = {
    "complex128": lambda: torch.ones(2, dtype=torch.complex128),
    "coo": lambda: torch.eye(4).to_sparse(),
    "csr": lambda: torch.eye(4).to_sparse_csr(),
    "bsr": lambda: torch.eye(4).to_sparse_bsr((2, 2)),
    "vast": lambda: torch.sparse_coo_tensor([[0], [0]], [1.0], (2**30, 2**30)),
}


def holding(kind):
    """A network with a buffer that is hard to save."""
    model = net()
    model.register_buffer("odd", ODD[kind]())
    return model


class AdapterOnly(nn.Sequential):
    """Saves as a model with peft's adapters does."""

    def __init__(self):
        super().__init__(net())

    def save_pretrained(self, folder):
        Path(folder).mkdir()
        Path(folder, "adapter_config.json").write_text("{}")


class MustNotTrain(pl.Callback):
    def on_train_batch_start(self, *args):
        raise AssertionError("it trained")


class Waits(pl.Callback):
    """Stops in the second epoch, and leaves the process's id in `pids/`."""

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            Path("pids").mkdir(exist_ok=True)
            Path("pids", f"{os.getpid()} {os.getppid()}").touch()
            while True:  # a signal that another thread takes would not end one long sleep
                time.sleep(0.05)


class InPlaceIO(pl.plugins.TorchCheckpointIO):
    """Writes into the file that is there, as the writers of shards do."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        Path(path).parent.mkdir(exist_ok=True)
        torch.save(checkpoint, path)
