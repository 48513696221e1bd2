"""Secrets in Hydra's own files, which have its folders, copied variables and logs resolved."""

import logging
import os
import traceback
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log
from omegaconf import DictConfig, OmegaConf

from trainprep._cli.logs import logging_mistakes
from trainprep._compat.hydra import no_list_asked_for
from trainprep._recipe.secrets import Environment, hidden, named_in, redacted, secrets_of
from trainprep._storage.secrets import hide_in_files
from trainprep.core._errors import TrainprepError

#: The hub's clients log each request at INFO, which is the level that Hydra prints.
_HTTP_CLIENTS = ("httpx", "httpx2")


def hydras_environment(config: DictConfig) -> dict[str, str]:
    """The variables that a job's config refers to, or Hydra's settings for it."""
    hydra = HydraConfig.get()
    copied = {name: os.environ[name] for name in hydra.job.env_copy if name in os.environ}
    return named_in(f"{config} {hydra}") | copied


class _Hiding(logging.Formatter):
    def __init__(self, inner: logging.Formatter | None, secrets: Environment) -> None:
        super().__init__()
        self._inner, self._secrets = inner or logging.Formatter(), secrets

    def format(self, record: logging.LogRecord) -> str:
        return hidden(self._inner.format(record), self._secrets)


def start_logging(environment: Environment) -> None:
    """Set up Hydra's `job_logging`, whose files get each line without the secrets."""
    hydra: Any = HydraConfig.get()
    for name in () if hydra.verbose is True else _HTTP_CLIENTS:
        logging.getLogger(name).setLevel(logging.WARNING)
    with no_list_asked_for(), logging_mistakes("hydra.job_logging"):
        configure_log(hydra.job_logging, hydra.verbose)
    if not (secrets := secrets_of(environment)):
        return
    names = ["", *((hydra.job_logging or {}).get("loggers") or ())]
    for handler in {handler for name in names for handler in logging.getLogger(name).handlers}:
        if isinstance(handler, logging.FileHandler):
            handler.setFormatter(_Hiding(handler.formatter, secrets))


def sweeps_config(config: DictConfig) -> str:
    """The text of `multirun.yaml`."""
    text = OmegaConf.to_yaml(config)
    return hidden(text, secrets_of(_sweeps_environment(text)))


def _sweeps_environment(config: str) -> dict[str, str]:
    copied = OmegaConf.select(OmegaConf.create(config), "hydra.job.env_copy") or ()
    return named_in(config) | {name: os.environ.get(name, "") for name in copied}


def hide_in_sweeps_files(directory: Path) -> None:
    """The sweep's summaries, and the output that submitit keeps of each job."""
    config = directory / "multirun.yaml"
    if not config.is_file():
        return
    environment = _sweeps_environment(config.read_text(encoding="utf-8"))
    outputs = directory.glob(".submitit/*/*_log.*")
    hide_in_files([directory / "summary.csv", directory / "summary.html", *outputs], environment)


def trace_if_unexpected(error: BaseException, environment: dict[str, str]) -> str:
    if isinstance(error, (TrainprepError, KeyboardInterrupt)):
        return ""
    return str(redacted("".join(traceback.format_exception(error)), environment))
