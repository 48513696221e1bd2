"""Opening the checkpoint of a resume, without running the code that a pickle may name."""

import pickle
from pathlib import Path
from typing import Any

from trainprep._storage.loading import open_for_restore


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
            return open_for_restore(Path(path), mapped=False)
