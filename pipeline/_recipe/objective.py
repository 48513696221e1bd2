"""The recipe's `objective` key, by which a sweep ranks its jobs."""

from typing import Annotated, Any

from pydantic import model_validator

from trainprep._protocol import Options, listed, one_of

SPELLINGS = {"minimize": "min", "minimise": "min", "maximize": "max", "maximise": "max"}


class Objective(Options):
    """The metric that ranks a sweep's settings, and that each job returns."""

    metric: str
    """A metric's name, as in the columns of summary.csv, such as `val_loss`."""
    direction: Annotated[str, one_of("min", "max", **SPELLINGS)] = "min"
    """Which end is best."""
    over: Annotated[list[str], listed(str)] = ["seed"]  # noqa: RUF012
    """The swept keys that are repeats of one setting."""

    @model_validator(mode="before")
    @classmethod
    def _bare_metric(cls, data: Any) -> Any:
        return {"metric": data} if isinstance(data, str) else data
