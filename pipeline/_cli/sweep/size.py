"""Counting a sweep's jobs, and refusing one whose list of jobs alone would fill the memory."""

import math
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from omegaconf import DictConfig, OmegaConf

from trainprep.core._errors import RecipeError, problem

MAX_JOBS = 100_000


def job_count(config: DictConfig, loader: ConfigLoader) -> int:
    """The basic sweeper's jobs. For any other, a range is a space to draw from; 0 is unknown."""
    sweeper = config.hydra.sweeper
    if not str(sweeper.get("_target_")).endswith(".BasicSweeper"):
        return int(sweeper.get("n_trials", 0))
    written = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    typed: Any = OmegaConf.to_container(config.hydra.overrides.task)
    overrides = OverridesParser.create(loader).parse_overrides([*written, *typed])
    counts = {each.get_key_element(): _count(each) for each in overrides}
    if math.prod(counts.values()) > MAX_JOBS:
        axes = " x ".join(f"{count:,.0f} of {key}" for key, count in counts.items() if count > 1)
        text = f"has more than {MAX_JOBS:,} jobs, the limit: {axes}."
        hint = "Sweep fewer values, or let a sweeper such as Optuna's draw from them."
        raise RecipeError(problem("sweep", text, hint))
    return int(math.prod(counts.values()))


def _count(override: Override) -> float:
    values = override.value()
    if isinstance(values, RangeSweep) and values.step:
        assert values.start is not None and values.stop is not None
        count = (values.stop - values.start) / values.step
        return max(0, math.ceil(count)) if math.isfinite(count) else count
    return sum(1 for _ in override.sweep_iterator()) if override.is_discrete_sweep() else 1
