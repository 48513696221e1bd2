"""Composing a sweep and its jobs. Left alone, Hydra ends a sweep when one job does not compose."""

import copy
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

from trainprep._cli.sweep.job import REFUSED
from trainprep._cli.sweep.size import job_count
from trainprep._compat.hydra import (
    SweepComposer,
    apply_overrides,
    hold_back_job_files,
)
from trainprep._protocol.plain import escaped
from trainprep._recipe.compose import explained, with_null_groups
from trainprep.core._errors import RecipeError

COMPOSITION_ERRORS = (HydraException, OmegaConfBaseException, RecipeError, ValueError)


class SweepLoader(SweepComposer):
    """Composes a sweep, and each of its jobs, whether or not the others compose."""

    #: Of the sweep that was composed last; 0 if its sweeper does not say.
    job_count = 0

    def compose_sweep(
        self, compose: Callable[[list[str]], DictConfig], overrides: list[str]
    ) -> DictConfig:
        config = _sweeps_own_config(compose, overrides)
        self.job_count = job_count(config, self)
        return config

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        config = self.job_config(master_config, sweep_overrides)
        hold_back_job_files()  # the launcher starts the job next, in this process
        return config

    def job_config(self, master_config: DictConfig, sweep_overrides: Sequence[str]) -> DictConfig:
        """The job's config; where it does not compose, one that makes the job say why."""
        overrides = with_null_groups(sweep_overrides)
        try:
            config = super().load_sweep_config(master_config, overrides)
        except COMPOSITION_ERRORS as error:
            if not isinstance(error, RecipeError):
                error = explained(error, self, master_config.hydra.job.config_name, overrides)
            config = _refusal(master_config, str(error), overrides)
        config.hydra.overrides.task = of_the_task(sweep_overrides)
        return config

    def chooses_group(self, override: str) -> bool:
        return self.repository.group_exists(re.split("[=@]", override.lstrip("+~"))[0])


def of_the_task(overrides: Sequence[str]) -> list[str]:
    return [each for each in overrides if not re.match(r"[+~]*hydra[./]", each)]


def _sweeps_own_config(
    compose: Callable[[list[str]], DictConfig], overrides: list[str]
) -> DictConfig:
    try:
        return compose(overrides)
    except (HydraException, OmegaConfBaseException):
        # It leaves swept groups out, so `data=a,b data.size=8` fails in it.
        for first in _single_choices(overrides):
            with suppress(HydraException, OmegaConfBaseException):
                config = compose(first)
                config.hydra.overrides.task = of_the_task(overrides)
                return config
        raise


def _single_choices(overrides: list[str]) -> Iterator[list[str]]:
    """The first few ways to take one value from each swept override."""
    choices = [
        [f"{each.get_key_element()}={value}" for value in _first_values(each)]
        if each.is_discrete_sweep()
        else [text]
        for text, each in zip(
            overrides, OverridesParser.create().parse_overrides(overrides), strict=True
        )
    ]
    return map(with_null_groups, itertools.islice(itertools.product(*choices), 8))


def _first_values(override: Override) -> Iterator[str]:
    if isinstance(values := override.value(), RangeSweep):
        values.shuffle = False  # which would list the whole range
    return itertools.islice(override.sweep_string_iterator(), 8)


def _refusal(master: DictConfig, reason: str, overrides: list[str]) -> DictConfig:
    config = copy.deepcopy(master)
    OmegaConf.set_readonly(config.hydra, None)  # Hydra 1.4 has locked it
    OmegaConf.copy_cache(master, config)
    with read_write(config.hydra), open_dict(config):
        config[REFUSED] = escaped(reason)
        config.hydra.job.override_dirname = ",".join(sorted(of_the_task(overrides)))
        written: Any = OmegaConf.to_container(config.hydra.sweep)
        if re.search(r"\$\{(?!hydra[.:]job\.)", str(written["subdir"])):  # values that it lacks
            config.hydra.sweep.subdir = "${hydra.job.num}"
        apply_overrides(config, [each for each in overrides if each.startswith("hydra.sweep.")])
    return config
