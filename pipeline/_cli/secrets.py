"""Secrets in Hydra's own files, which have its folders, copied variables and logs resolved."""

import os
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from trainprep._recipe.secrets import named_in
from trainprep._storage.secrets import hide_in_files


def hydras_environment(config: DictConfig) -> dict[str, str]:
    """The variables that a job's config refers to, or Hydra's settings for it."""
    hydra = HydraConfig.get()
    copied = {name: os.environ[name] for name in hydra.job.env_copy if name in os.environ}
    return named_in(f"{config} {hydra}") | copied


def hide_in_sweeps_files(directory: Path) -> None:
    """The sweep's config and summaries, and the output that submitit keeps of each job."""
    config = directory / "multirun.yaml"
    if not config.is_file():
        return
    text = config.read_text(encoding="utf-8")
    environment = named_in(text)
    for name in OmegaConf.select(OmegaConf.create(text), "hydra.job.env_copy") or ():
        environment[name] = os.environ.get(name, "")
    outputs = directory.glob(".submitit/*/*_log.*")
    hide_in_files(
        [config, directory / "summary.csv", directory / "summary.html", *outputs], environment
    )
