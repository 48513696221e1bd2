"""Keeping the environment's values out of what Lightning saves: checkpoints and hyperparameters."""

import logging
import os
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from omegaconf import Container, OmegaConf

from trainprep._compat.lightning import intercept
from trainprep._lightning import checkpoints
from trainprep._lightning.session import Session
from trainprep._protocol.plan import finding
from trainprep._recipe.secrets import Environment, hidden, revealed, secrets_of
from trainprep._storage.loading import KEY

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


def _with_texts(value: Any, edit: Callable[[str], str]) -> Any:
    """`value` itself if `edit` changes no text in it, or else a copy: the original is in use."""
    if isinstance(value, (str, PurePath)):
        text = edit(str(value))
        return value if text == str(value) else text
    if isinstance(value, (Container, Namespace)):
        inner = vars(value) if isinstance(value, Namespace) else OmegaConf.to_container(value)
        if (edited := _with_texts(inner, edit)) is inner:
            return value
        return Namespace(**edited) if isinstance(value, Namespace) else OmegaConf.create(edited)
    if isinstance(value, Mapping):
        pairs = list(value.items())
        return value if (edited := _with_texts(pairs, edit)) is pairs else dict(edited)
    if type(value) in (list, tuple, set):
        items = [_with_texts(item, edit) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(items)
    return value


class Secrets:
    """What the recipes of one Trainer read from the environment."""

    def __init__(self, sessions: list[Session]) -> None:
        self._sessions, self._told = sessions, set[str]()
        self._environment = {k: v for s in sessions for k, v in s.recipe.environment.items()}
        self._secrets = secrets_of(self._environment)

    def guard(self, logger: Any) -> None:
        """Hide them in the hyperparameters that `logger` is given."""
        if self._secrets:
            intercept(logger, "log_hyperparams", partial(self._log, logger))

    def _log(self, logger: Any, log: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.guard(logger)
        return log(*self._without(args), **self._without(kwargs))

    def _without(self, value: Any) -> Any:
        return _with_texts(value, partial(hidden, environment=self._secrets))

    def edit(self, checkpoint: dict[str, Any]) -> None:
        """Add the runs to a checkpoint that is about to be written, and hide the values in it."""
        checkpoints.write(self._sessions, checkpoint)
        if not self._environment:
            return
        if states := checkpoint.get("callbacks"):
            hide = partial(hidden, environment=self._environment, reversible=True)
            checkpoint["callbacks"] = {key: _with_texts(each, hide) for key, each in states.items()}
        for key in checkpoint.keys() - {KEY}:
            for name, value in self._secrets.items():
                hide = partial(hidden, environment={name: value})
                if (edited := _with_texts(checkpoint[key], hide)) is checkpoint[key]:
                    continue
                if key in _HYPERPARAMETERS:
                    checkpoint[key] = edited
                    self._warn(
                        f"A hyperparameter holds the value of {name}, so checkpoints have "
                        f"${{oc.env:{name}}} in its place. Pass it to `load_from_checkpoint`, "
                        "and leave it out with `save_hyperparameters(ignore=...)`."
                    )
                else:
                    self._warn(
                        f"Your code stores the value of {name} in each checkpoint's {key!r}. "
                        "If it is a secret, leave it out there."
                    )

    def _warn(self, message: str) -> None:
        if message in self._told:
            return
        self._told.add(message)
        if (run := self._sessions[0].given) is None:
            logging.getLogger("trainprep").warning("trainprep: %s", message)
        else:
            build = next(iter(run.records.values()))
            build["findings"].append(finding("secret_stored", "warning", "", message))


def restore(checkpoint: dict[str, Any], environment: Environment) -> None:
    """Give the callbacks' states their values back, before a resume reads them."""
    reveal = partial(revealed, value_of={**os.environ, **environment}.get)
    states = checkpoint.get("callbacks") or {}
    for key, saved in states.items():
        state = _with_texts(saved, reveal)
        # If a variable names another folder by now, the best checkpoints are not in that one.
        best = state.get("best_model_path") if isinstance(state, dict) else None
        if not best or "://" in best or Path(best).exists():
            states[key] = state
