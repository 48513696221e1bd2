"""The fields of `trainprep.Result`, under the name that pickles of release 0.1.0 have for it."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Result:
    model: nn.Module
    manifest: dict[str, Any] = field(repr=False)
