"""Bringing a run back from `ddp_spawn`'s workers.

The stages run on the workers' copies of the module. Lightning then loads rank 0's weights into the
caller's, which must have the same structure by then, and calls no hook in that process. What does
reach it first is the Trainer's state, so the run travels in that and acts when it is unpickled.
"""

import inspect
import pickle
import tempfile
from pathlib import Path
from typing import Any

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
    spawned = type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"
    name = f"_trainprep_{session.token}"
    if not spawned or trainer.local_rank or session.saved is None or vars(trainer.state).get(name):
        return
    with tempfile.NamedTemporaryFile(suffix=".pickle", delete=False) as file:
        pickle.dump([session.token, session.saved, session.manifest, session.fitted], file)
    setattr(trainer.state, name, _Parcel(file.name))


def _arrive(file: str) -> None:
    token, *outcome = pickle.loads(Path(file).read_bytes())
    Path(file).unlink()
    frame = inspect.currentframe()
    while frame is not None:
        trainer: Any = frame.f_locals.get("trainer") if frame.f_code.co_name == "launch" else None
        for callback in getattr(trainer, "callbacks", ()):
            session = getattr(callback, "session", None)
            if isinstance(session, Session) and session.token == token:
                session.adopt(trainer.lightning_module, *outcome)
                return
        frame = frame.f_back
