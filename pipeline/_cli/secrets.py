"""Secrets in Hydra's own files, which have its folders, copied variables and logs resolved."""

import os
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from trainprep._recipe.secrets import hidden, named_in, secrets_of
from trainprep._storage.secrets import hide_in_files


def hydras_environment(config: DictConfig) -> dict[str, str]:
    """The variables that a job's config refers to, or Hydra's settings for it."""
    hydra = HydraConfig.get()
    copied = {name: os.environ[name] for name in hydra.job.env_copy if name in os.environ}
    return named_in(f"{config} {hydra}") | copied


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
