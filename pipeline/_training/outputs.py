"""Training's checkpoints and log. Each is written whole, under the run's claim on its folder."""

import csv
import io
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.core.saving import save_hparams_to_yaml

from trainprep._compat import lightning
from trainprep._lightning import shard_folders
from trainprep._run.runner import Run
from trainprep._storage import earlier
from trainprep._storage.atomic import replacing, reporting, require_writable, write_text
from trainprep._storage.claim import Claim
from trainprep._storage.run_directory import rehearse_saving
from trainprep._training.packages import Callback
from trainprep._training.scores import metrics_of
from trainprep.core._errors import RecipeError, listing, problem

#: A checkpoint's key for the metrics at the time, which a resume with no step left reports.
METRICS = "trainprep_metrics"


class Outputs(Callback):
    """Finds out before training whether all can be saved, and then saves the checkpoints."""

    def __init__(self, run: Run, claim: Claim, resumed: Path | None) -> None:
        self.run, self.claim, self.resumed = run, claim, resumed
        #: The names of the checkpoints that this run has saved in its folder.
        self.saved: set[str] = set()
        #: Earlier checkpoints that this run goes on with: for each place, the file to copy there.
        self.carried: dict[Path, Path] = {}
        self.has_stepped = False
        self.restored_metrics: dict[str, float] = {}
        self._renames = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        shard_folders.manage(trainer.strategy)
        announce = partial(self._announce, trainer)
        self._renames = lightning.route_checkpoints(trainer.strategy, announce, _save)
        # The stages' callbacks come later, so their window opens ahead of this.
        lightning.intercept(trainer.strategy, "setup", self._before_setup)
        for log in _logs(trainer) if trainer.is_global_zero else []:
            self._check_files(log.folder, [log.folder / name for name in log.NAMES])
            log.folder.mkdir(parents=True, exist_ok=True)  # the user's code may write there too
        for saver in trainer.checkpoint_callbacks if trainer.is_global_zero else []:
            self._check(saver)

    def _before_setup(self, setup: Any, trainer: Any) -> None:
        if trainer.is_global_zero:
            for saver in trainer.checkpoint_callbacks:  # a module's own has its `dirpath` only now
                self._check(saver)
            rehearse_saving(self.run, self.claim)
        setup(trainer)

    def _check(self, saver: Any) -> None:
        dirpath = getattr(saver, "dirpath", None)
        if dirpath is None or not _is_local(dirpath):
            return
        folder = Path(dirpath)
        patterns = [re.sub(r"(\{.*?\})+", "*", name) for name in lightning.overwritten_by(saver)]
        self._check_files(folder, [file for each in patterns for file in folder.glob(each)])

    def _check_files(self, folder: Path, files: list[Path]) -> None:
        with reporting(folder):
            require_writable(folder)
        self.claim.check(filter(None, map(self.claim.name_of, files)))
        outside = [file.name for file in files if self.claim.name_of(file) is None]
        if outside and not (self.resumed and self.resumed.resolve().parent == folder.resolve()):
            text = f"holds {listing(sorted(outside))}, which a ModelCheckpoint would replace."
            hint = "Give it another `dirpath`, or leave `enable_version_counter` on."
            raise RecipeError(problem(str(folder), text, hint))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # A saver forgets its last.ckpt if the folder has moved, or it resumes an older checkpoint.
        # It would go on in last-v1.ckpt, and the next resume would start from the stale file.
        for saver in trainer.checkpoint_callbacks if self.resumed else []:
            if getattr(saver, "save_last", None) and not saver.last_model_path:
                last = saver.format_checkpoint_name({}, saver.CHECKPOINT_NAME_LAST)
                if trainer.strategy.broadcast(self.claim.name_of(last) in self.claim.continued):
                    saver.last_model_path = last

    def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
        # Only a first step shows that the data fits the model. No checkpoint has been named yet.
        if not self.has_stepped and trainer.is_global_zero:
            self.carry_over(trainer)
            self.claim.take_over()
            for log in _logs(trainer):
                log.folder.mkdir(parents=True, exist_ok=True)
            for saver in trainer.checkpoint_callbacks:
                if link := lightning.link_made_by(saver):
                    self._announce(trainer, link)
        self.has_stepped = True

    def carry_over(self, trainer: Any) -> None:
        """Copy the `carried` checkpoints, ahead of the takeover, which may move or remove them."""
        carried, self.carried = self.carried, {}
        carried = {to: file for to, file in carried.items() if to.resolve() != file.resolve()}
        if not carried or not trainer.is_global_zero:
            return
        folder = self.claim.directory
        with reporting(folder), tempfile.TemporaryDirectory(prefix=".", dir=folder) as held:
            copies = {to: Path(held, str(index)) for index, to in enumerate(carried)}
            for to, file in carried.items():
                (shutil.copytree if file.is_dir() else shutil.copyfile)(file, copies[to])
            for to, copy in copies.items():
                self._announce(trainer, to)
                to.parent.mkdir(parents=True, exist_ok=True)
                with replacing(to) as scratch:
                    shutil.move(copy, scratch)

    def _announce(self, trainer: Any, path: str | Path) -> None:
        if trainer.is_global_zero and _is_local(path) and (name := self.claim.name_of(path)):
            is_folder = self.claim.path_for(name).is_dir()
            if not self._renames or (is_folder and _writes_in_place(trainer.strategy)):
                earlier.detach(self.claim.directory, name)  # other writers may not rename
            self.saved.add(name)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[METRICS] = metrics_of(trainer) if self.has_stepped else self.restored_metrics

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self.restored_metrics = checkpoint.get(METRICS, {})


def _writes_in_place(strategy: Any) -> bool:
    """Whether it shards, and its folders are left to it."""
    return strategy.restore_checkpoint_after_setup and not lightning.is_model_parallel(strategy)


def _is_local(path: str | Path) -> bool:
    return "://" not in str(path)


def _save(original: Any, checkpoint: Any, path: str | Path, storage_options: Any = None) -> None:
    """Lightning writes in the temporary folder, and from another file system copies in place."""
    if not _is_local(path) or storage_options is not None:
        original(checkpoint, path, storage_options=storage_options)
        return
    content = io.BytesIO()  # torch's own writer does not say why a write has failed
    torch.save(checkpoint, content)
    with replacing(Path(path)) as scratch:
        scratch.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_bytes(content.getbuffer())


class Log:
    """The writer behind a CSVLogger in the run's folder. Lightning's rewrites in place."""

    NAMES = ("metrics.csv", "hparams.yaml")

    def __init__(self, claim: Claim, folder: Path) -> None:
        self.claim, self.folder, self.log_dir = claim, folder, str(folder)
        self.metrics_file_path = str(folder / self.NAMES[0])
        self.metrics: list[dict[str, Any]] = []
        self.hparams: dict[str, Any] = {}
        self._columns: list[str] = []
        self._text, self._rows_saved, self._hparams_saved = io.StringIO(), 0, True

    def log_hparams(self, params: dict[str, Any]) -> None:
        self.hparams.update(params)
        self._hparams_saved = False

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        row = {k: v.item() if isinstance(v, torch.Tensor) else v for k, v in metrics.items()}
        self.metrics.append({**row, "step": len(self.metrics) if step is None else step})

    def save(self) -> None:
        if not (rows := self.metrics[self._rows_saved :]):
            return
        columns = sorted(set(self._columns).union(*rows))
        if columns != self._columns:
            self._columns, self._text, rows = columns, io.StringIO(), self.metrics
            csv.writer(self._text).writerow(columns)
        csv.DictWriter(self._text, columns).writerows(rows)
        self._rows_saved = len(self.metrics)
        write_text(self._path(self.NAMES[0]), self._text.getvalue())
        if not self._hparams_saved:
            self._hparams_saved = True
            with replacing(self._path(self.NAMES[1])) as scratch:
                save_hparams_to_yaml(scratch, self.hparams)

    def _path(self, name: str) -> Path:
        file = (self.folder / name).relative_to(self.claim.directory)
        return self.claim.path_for(file.as_posix())


def _logs(trainer: Any) -> list[Log]:
    writers = map(lightning.writer_of, trainer.loggers)
    return [writer for writer in writers if isinstance(writer, Log)]
