"""Claiming a job's folder, ahead of the files that Hydra writes there."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainprep._cli.logs import log_files
from trainprep._cli.secrets import hydras_environment
from trainprep._cli.topology import node_rank, own_rank
from trainprep._compat.hydra import held_back_configs
from trainprep._recipe.secrets import hidden, secrets_of
from trainprep._storage.atomic import write_text
from trainprep._storage.claim import Claim
from trainprep._storage.contents import MANIFEST, RECIPE, REPORT


def is_writer(config: DictConfig) -> bool:
    """Whether this process writes. Under torchrun, or on several nodes, each runs the command."""
    trainer: dict[str, Any] = {}
    for key in ("accelerator", "devices", "strategy", "num_nodes"):
        with suppress(OmegaConfBaseException):  # the job will say what is wrong
            value = OmegaConf.select(config, f"trainer.{key}")
            trainer[key] = OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
    rank = own_rank(trainer)
    return not (node_rank(trainer) if rank is None else rank)


@contextmanager
def holding(claim: Claim, config: DictConfig) -> Iterator[None]:
    """Hold the folder of the job that Hydra has begun, or refuse it."""
    configs = held_back_configs()
    if not is_writer(config):
        yield
        return
    claim.logs = [name for file in log_files() if (name := claim.name_of(file))]
    with claim.locked():
        claim.hides = secrets_of(hydras_environment(config))
        for file, written in configs.items():
            text = hidden(written, claim.hides) if file.name == "hydra.yaml" else written
            if name := claim.name_of(file):
                claim.configs[name] = text
            else:  # `hydra.output_subdir` leads out of the folder
                file.parent.mkdir(parents=True, exist_ok=True)
                write_text(file, text)
        claim.check([MANIFEST, RECIPE, REPORT, *claim.configs, *claim.logs])
        yield
