"""The recipe's `objective` key, by which a sweep ranks its jobs."""

from typing import Annotated

from trainprep._protocol import Options, listed, one_of


class Objective(Options):
    """The metric that ranks a sweep's settings, and that each job returns."""

    metric: str
    direction: Annotated[str, one_of("min", "max", minimize="min", maximize="max")] = "min"
    over: Annotated[list[str], listed(str)] = ["seed"]  # noqa: RUF012
    """The swept keys that are repeats of one setting."""
