"""Opening the checkpoint of a resume, without running the code that a pickle may name."""

import pickle
from pathlib import Path
from typing import Any

from trainprep.core._errors import RecipeError, problem
from trainprep.core._torch_file import Unreadable, read_torch_file, why_unreadable
from trainprep.core._unpickler import stand_ins

#: What Lightning saves and a resume does not restore, so that stand-ins will do.
_SETTINGS = ("hyper_parameters", "hparams_type")


def resume_without_code(trainer: Any) -> None:
    """Let the trainer open the checkpoints that `weights_only=True` refuses for their settings."""
    reader = trainer.strategy.checkpoint_io
    reader.load_checkpoint = _Opener(reader)


class _Opener:
    """A class, as some strategies pickle the Trainer."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def __call__(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return type(self._reader).load_checkpoint(self._reader, path, *args, **kwargs)
        except (pickle.UnpicklingError, EOFError):
            return _with_stand_ins(Path(path))


def _with_stand_ins(path: Path) -> Any:
    try:
        checkpoint = read_torch_file(path, mapped=False)
    except Unreadable as error:
        text, hint = why_unreadable(path, error)
        raise RecipeError(problem("ckpt_path", f"{path} {text}", hint)) from error
    restored = checkpoint
    if type(checkpoint) is dict:
        restored = {k: part for k, part in checkpoint.items() if not str(k).endswith(_SETTINGS)}
    for place, name in stand_ins(restored):
        text = f"{path} holds a pickled {name} as {place or 'its content'}, which is never run."
        hint = "Save that state as plain data. Or start from `stages.build.weights`."
        raise RecipeError(problem("ckpt_path", text, hint))
    return checkpoint
