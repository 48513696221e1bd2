"""Hydra's logging settings: the files that they name, and the mistakes in them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from trainprep._compat.hydra import in_logging_setup
from trainprep.core._errors import RecipeError, problem


def log_files() -> list[Path]:
    """The files of the job's handlers. A malformed one is reported when logging is set up."""
    handlers = (HydraConfig.get().job_logging or {}).get("handlers")
    listed = handlers.values() if isinstance(handlers, DictConfig) else ()
    names = (each.get("filename") for each in listed if isinstance(each, DictConfig))
    return [Path(name) for name in names if isinstance(name, (str, Path))]


@contextmanager
def logging_mistakes(key: str) -> Iterator[None]:
    """In the block, logging settings that cannot be applied are a mistake in the recipe."""
    try:
        yield
    except Exception as error:
        if not in_logging_setup(error):
            raise
        if isinstance(error, AssertionError):
            mistake = problem("hydra.verbose", "must be true, false, a logger's name or a list.")
        else:
            causes = (f"{type(each).__name__}: {each}" for each in (error, error.__cause__) if each)
            hint = "It is a config for Python's logging.config. `--cfg hydra` prints it."
            mistake = problem(key, "cannot be set up.", *causes, hint)
        raise RecipeError(mistake) from error
