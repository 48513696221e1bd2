"""What `ckpt_path` names in `mode=test`, and what the test takes over from that run."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainprep._protocol import validated
from trainprep._recipe import Recipe
from trainprep._recipe.calls import checkpoint_file
from trainprep._recipe.recipe import with_key
from trainprep._recipe.training import ProcessorKeys, TrainingKeys
from trainprep._storage.claim import Claim
from trainprep._storage.contents import BEST, MANIFEST, WEIGHTS, contents_of, read_record
from trainprep._storage.loading import read_directory, runs_in
from trainprep.core._errors import RecipeError, problem
from trainprep.core._torch_file import Unreadable, read_checkpoint

_WHAT_TO_NAME = (
    "Name one run's directory (in a sweep, a job's), or a checkpoint file.",
    "To test weights alone, name them in `stages.build.weights`, and leave `ckpt_path` out.",
)


@dataclass(frozen=True)
class Tested:
    checkpoint: Path | None
    #: The run's folder, if it holds a saved model.
    directory: Path | None
    #: The `recipe` and `manifest` that go with the weights. Empty for another program's checkpoint.
    saved: dict[str, Any]


def tested_by(recipe: Recipe) -> Tested | None:
    """A folder stands for the weights that its run kept."""
    if not (written := recipe.settings.ckpt_path):
        return None
    path = Path(written).expanduser()
    folder = path.parent if path.name == WEIGHTS else path
    manifest = read_record(folder / MANIFEST) if folder.is_dir() else {}
    kept = manifest.get("weights", {}).get("checkpoint")
    kept = kept or manifest.get("training", {}).get("checkpoint")
    checkpoint = folder / kept if kept and (folder / kept).exists() else None
    if WEIGHTS in manifest.get("files", []):
        return Tested(checkpoint, folder, read_directory(folder).runs[""])
    if checkpoint is None:  # as after a kill
        checkpoint = folder / BEST if (folder / BEST).exists() else _checkpoint_at(written)
    saved: dict[str, Any] = {}
    with suppress(Unreadable):  # the Trainer's restore says why
        content = read_checkpoint(checkpoint)
        if not isinstance(content, dict) or "pytorch-lightning_version" not in content:
            text = f"{written} is no Lightning checkpoint."
            raise RecipeError(problem("ckpt_path", text, *_WHAT_TO_NAME))
        saved = next(iter(runs_in(content).values()), {})
    return Tested(checkpoint, None, saved)


def _checkpoint_at(written: str) -> Path:
    try:
        return checkpoint_file(written)
    except RecipeError:
        if not Path(written).expanduser().is_dir():
            raise
    text = f"{written} holds neither a run's saved model nor its last checkpoint."
    raise RecipeError(problem("ckpt_path", text, *_WHAT_TO_NAME))


def ready_for_test(recipe: Recipe, claim: Claim) -> Recipe:
    """The recipe with the processor of the tested run. Refuses a test that would displace that."""
    if recipe.settings.mode != "test" or (tested := tested_by(recipe)) is None:
        return recipe
    file = tested.directory / WEIGHTS if tested.directory else tested.checkpoint
    if file and claim.name_of(file) in contents_of(claim.directory, "run").names:
        text = "holds the run to test, which the test's own records would move aside."
        hint = f"Choose another folder: hydra.run.dir={claim.directory / 'test'}"
        raise RecipeError(problem(str(claim.directory), text, hint))
    if not tested.saved:
        return recipe
    written = tested.saved["recipe"].get("processor")
    then, now = (
        validated(TrainingKeys, {"processor": each}, "").processor
        for each in (written, recipe.stored.get("processor"))
    )
    if now is not None and now != (then or ProcessorKeys()):
        text = f"differs from that of the tested run, which had {written or 'none'}."
        raise RecipeError(problem("processor", text, "Write processor=null to use the run's."))
    if now is not None or then is None:
        return recipe
    return with_key(recipe, "processor", written, then)
