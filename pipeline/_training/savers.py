"""What the command mends in a ModelCheckpoint: a stale `last.ckpt`, and a forgotten best."""

import filecmp
import itertools
from pathlib import Path
from typing import Any

from trainprep._compat.lightning import save_last_now
from trainprep._run.runner import Run
from trainprep._training.outputs import Outputs
from trainprep._training.packages import Checkpoint


class Savers(Checkpoint):
    """Comes after the ModelCheckpoints."""

    def __init__(self, run: Run, outputs: Outputs) -> None:
        self._run, self._outputs = run, outputs
        self.warnings: list[str] = []

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # Those from a module's `configure_callbacks` have been put last.
        at = trainer.callbacks.index(self)
        later = trainer.callbacks[at:]
        later.sort(key=lambda each: not hasattr(each, "save_last"))
        trainer.callbacks = [*trainer.callbacks[:at], *later]

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # Lightning writes it only beside a new best, and only after an epoch that was validated.
        for saver in trainer.checkpoint_callbacks:
            if hasattr(saver, "save_last"):
                save_last_now(saver, trainer)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """In a new folder, Lightning would start over and take the next epoch for the best."""
        for saver in trainer.checkpoint_callbacks if self._outputs.resumed else []:
            state = checkpoint.get("callbacks", {}).get(saver.state_key, {})
            is_local = "://" not in f"{state.get('dirpath')}{getattr(saver, 'dirpath', '')}"
            if state.get("best_k_models") and state["dirpath"] != saver.dirpath and is_local:
                self._relocate(saver, state)

    def _relocate(self, saver: Any, state: dict[str, Any]) -> None:
        def locate() -> dict[str, tuple[Path, Path] | None]:
            folders = Path(state["dirpath"]), Path(saver.dirpath)
            return {file: self._places(Path(file), *folders) for file in state["best_k_models"]}

        scores = {}
        for file, places in self._run.ranks.from_first(locate).items():
            if places is None:
                text = f"{file} is gone, so ModelCheckpoint ranks the others by {saver.monitor}."
                self.warnings.append(f"ckpt_path: {text}")
                continue
            self._outputs.carried[places[1]] = places[0]
            scores[str(places[1])] = state["best_k_models"][file]
        if ranked := sorted(scores, key=scores.__getitem__, reverse=saver.mode == "max"):
            state.update(dirpath=saver.dirpath, best_k_models=scores, last_model_path="")
            state.update(best_model_path=ranked[0], best_model_score=scores[ranked[0]])
            state.update(kth_best_model_path=ranked[-1], kth_value=scores[ranked[-1]])

    def _places(self, file: Path, old: Path, new: Path) -> tuple[Path, Path] | None:
        """Where a ranked checkpoint is now, and where its copy goes."""
        assert self._outputs.resumed is not None
        name = file.relative_to(old) if file.is_relative_to(old) else Path(file.name)
        places = (self._outputs.resumed.parent / name, file)
        if (source := next((each for each in places if each.exists()), None)) is None:
            return None
        target, versions = new / name, itertools.count(1)
        while self._outputs.claim.name_of(target) is None and target.exists():
            if target.samefile(source) or _are_equal(target, source):
                break
            target = new / name.with_stem(f"{name.stem}-v{next(versions)}")
        return source, target


def _are_equal(one: Path, other: Path) -> bool:
    if not (one.is_dir() and other.is_dir()):
        return filecmp.cmp(one, other, shallow=False)
    names = [file.name for file in other.iterdir()]
    return not any(filecmp.cmpfiles(one, other, names, shallow=False)[1:])
