"""`mode=test`: the metrics of a run's, a checkpoint's or the prepared weights, on the test data."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from trainprep._compat.lightning import is_model_parallel, overrides, wrapped
from trainprep._lightning import shard_folders
from trainprep._run.runner import Run
from trainprep._storage.contents import WEIGHTS
from trainprep._storage.loading import KEY, read_directory
from trainprep._storage.tested import Tested
from trainprep._storage.weights import restore_state
from trainprep._training.best import read_scores
from trainprep._training.feeding import Delegate, Loaders
from trainprep._training.resuming import resume_without_code
from trainprep._training.scores import metrics_of
from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._walk import Tree


def evaluate(run: Run, trainer: Any, module: Any, datamodule: Any, tested: Tested | None) -> None:
    """Run the Trainer's test, and record its metrics and the weights that they describe."""
    _check_testable(module, datamodule)
    strategy, file, weights = trainer.strategy, None, {"kind": "prepared"}
    with ExitStack() as patches:
        if tested is not None:
            resume_without_code(trainer)
            file = tested.checkpoint
            shard_folders.manage(strategy)
            # Other strategies that restore late have sharded the model, and read only checkpoints.
            by_parts = is_model_parallel(strategy)
            if tested.directory and (by_parts or not strategy.restore_checkpoint_after_setup):
                restore = partial(_restore_saved_model, run, module, tested)
                patches.enter_context(wrapped(strategy, "load_model_state_dict", restore))
                if file is None:
                    file = tested.directory / WEIGHTS
                    read = partial(_as_checkpoint, run, module, tested.saved)
                    reader = strategy if by_parts else strategy.checkpoint_io
                    patches.enter_context(wrapped(reader, "load_checkpoint", read))
                    if by_parts:  # the stages look into the file before the model is sharded
                        file = Path(patches.enter_context(TemporaryDirectory()), "stages.ckpt")
                        torch.save(read(), file)
            if file is None:
                text = f"has no checkpoint, which {type(strategy).__name__} needs."
                raise RecipeError(problem("ckpt_path", text, "Test it without that strategy."))
            weights = _described(tested, file)
        trainer.test(
            module, datamodule=datamodule, ckpt_path=file, verbose=False, weights_only=True
        )
    if not sum(trainer.num_test_batches):
        text = "gave no test batches, or `trainer.limit_test_batches` is 0."
        raise RecipeError(problem("data", text))
    run.add_metrics(metrics_of(trainer))
    run.annotate("weights", weights)
    if tested is not None and tested.saved:
        _warn_of_another_model(run, tested.saved["recipe"].get("model"))


def _warn_of_another_model(run: Run, then: dict[str, Any] | None) -> None:
    """Weights also fit a model with another activation, say, and then score something else."""
    now = run.recipe.stored.get("model")
    if not (then and now):
        return
    if keys := [f"model.{key}" for key in {**then, **now} if then.get(key) != now.get(key)]:
        text = f"the tested run had another {listing(keys)}. Its recipe.yaml builds its own model."
        run.warn(run.recipe.steps[0], "another_model", text)


def _check_testable(module: Any, datamodule: Any) -> None:
    if not overrides(module, "test_step"):
        text = f"is test, but {type(module).__name__} has no `test_step`."
        raise RecipeError(problem("mode", text, "Add one that logs its metrics."))
    if isinstance(datamodule, Loaders):
        if datamodule.test is None:
            hint = "Name it in `data.test`. Datasets and loaders go in trainprep.data.Splits."
            raise RecipeError(problem("data", "has no test split, which `mode=test` needs.", hint))
        return
    source = datamodule.inner if isinstance(datamodule, Delegate) else datamodule or module
    if not overrides(source, "test_dataloader"):
        text = f"`mode=test` needs test data, and {type(source).__name__} has no `test_dataloader`."
        raise RecipeError(problem("data", text))


def _described(tested: Tested, file: Path) -> dict[str, Any]:
    if tested.directory is not None:
        known = tested.saved["manifest"].get("weights", {"kind": "saved"})
        known = {key: value for key, value in known.items() if key != "checkpoint"}
        return {**known, "file": str(tested.directory / WEIGHTS)}
    scores = read_scores(file)
    place: dict[str, Any] = {key: scores[key] for key in ("epoch", "step") if key in scores}
    return {"kind": "checkpoint", **place, "file": str(file)}


def _as_checkpoint(
    run: Run, module: Any, saved: dict[str, Any], *_: Any, **__: Any
) -> dict[str, Any]:
    """What tells the stages of a run that wrote no checkpoint. The weights follow by themselves."""
    network = None if run.model is None else Tree(module).find(run.network)
    root = "net" if network is None else network.path
    return {KEY: {**saved, "root": root}, "pytorch-lightning_version": version("pytorch-lightning")}


def _restore_saved_model(
    run: Run, module: Any, tested: Tested, load: Callable[..., None], checkpoint: Any, **kwargs: Any
) -> None:
    """The saved model has the last word: averaging, for one, changes it after the checkpoint."""
    assert tested.directory is not None
    if tested.checkpoint is not None:
        load(checkpoint, **kwargs)
    else:
        inside = {id(node.value) for node in Tree(run.network).parameters}
        if outside := [n.path for n in Tree(module).parameters if id(n.value) not in inside]:
            text = f"has no checkpoint, and its {WEIGHTS} lacks the task's {listing(outside)}."
            raise RecipeError(problem("ckpt_path", text))
    stored = read_directory(tested.directory)
    restore_state(run.network, stored.state, stored.unregistered, tested.directory / WEIGHTS)
