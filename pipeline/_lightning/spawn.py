"""Bringing a run back from `ddp_spawn`'s workers.

The stages run on the workers' copies of the module. Lightning then loads rank 0's weights into the
caller's, which must have the same structure by then, and calls no hook in that process. What does
reach it first is the Trainer's state, so the run travels in that and acts when it is unpickled.
"""

import pickle
import tempfile
from pathlib import Path
from typing import Any

from trainprep._compat.lightning import spawning_trainer, spawns_workers
from trainprep._lightning.session import Session


class _Parcel:
    """Holds only a file's name: the pipe is small, and is read after the workers have ended."""

    def __init__(self, file: str) -> None:
        self.file = file

    def __deepcopy__(self, memo: object) -> "_Parcel":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.file,)


def hand_over(trainer: Any, session: Session) -> None:
    name = f"_trainprep_{session.token}"
    is_sender = spawns_workers(trainer) and not trainer.local_rank
    if not is_sender or session.saved is None or vars(trainer.state).get(name):
        return
    with tempfile.NamedTemporaryFile(suffix=".pickle", delete=False) as file:
        pickle.dump([session.token, session.saved, session.manifest, session.fitted], file)
    setattr(trainer.state, name, _Parcel(file.name))


def _arrive(file: str) -> None:
    token, *outcome = pickle.loads(Path(file).read_bytes())
    Path(file).unlink()
    trainer = spawning_trainer()
    for callback in getattr(trainer, "callbacks", ()):
        session = getattr(callback, "session", None)
        if isinstance(session, Session) and session.token == token:
            session.adopt(trainer.lightning_module, *outcome)
            return
