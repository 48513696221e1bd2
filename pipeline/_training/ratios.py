"""Whether the scheduler keeps the ratios between the groups' learning rates."""

import inspect
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch.optim import Optimizer

from trainprep.core._errors import number

#: A rate may be off by this share.
_TOLERANCE = 0.01


def rates_of(optimizer: Optimizer, key: str = "lr") -> list[float]:
    return [float(group.get(key, group.get("lr")) or 0) for group in optimizer.param_groups]


def for_each_group(
    config: dict[str, Any], parameters: Mapping[str, inspect.Parameter], shares: list[float]
) -> dict[str, list[float]]:
    """A single `max_lr` or `base_lr` would replace all rates. Each group gets its share of it."""
    if set(shares) == {1}:
        return {}
    return {
        name: [config[name] * share for share in shares]
        for name in ("max_lr", "base_lr")
        if isinstance(config.get(name), Real)
        if name in parameters and "list" in str(parameters[name].annotation).lower()
    }


class RatioWatch:
    """Compares the rates of each step with those that the recipe set, whatever the scheduler.

    Make it before the scheduler. It keeps a warning about the worst step in `warnings`.
    """

    def __init__(self, optimizer: Optimizer, warnings: list[str]) -> None:
        self._given, self._warnings = rates_of(optimizer), warnings
        self._worst, self._message = _TOLERANCE, ""
        if len(set(self._given)) > 1:
            optimizer.register_step_pre_hook(self._before_step)
            optimizer.register_load_state_dict_post_hook(self._after_restore)

    def _after_restore(self, optimizer: Optimizer) -> None:
        """A resume goes on with the checkpoint's rates, whatever the recipe says now."""
        if len(set(restored := rates_of(optimizer, "initial_lr"))) > 1:
            self._given = restored

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        given, rates = self._given, rates_of(optimizer)
        top = given.index(max(given))
        if len(rates) != len(given) or not any(rates):
            return
        for index, group in enumerate(optimizer.param_groups):
            expected = rates[top] * given[index] / given[top]
            if rates[index] == expected:
                continue
            off = abs(rates[index] - expected) / max(rates[index], expected)
            if off > self._worst:
                self._worst, highest = off, optimizer.param_groups[top]["name"]
                self._say(
                    f"scheduler: does not keep the ratios between the groups' rates. "
                    f"{group['name']!r} was set to {number(given[index] / given[top])} times the "
                    f"rate of {highest!r}, and had {number(rates[index])} when that had "
                    f"{number(rates[top])}. A bound such as `eta_min` or `min_lr` is the same for "
                    "all groups: leave it out, or use `cosine` with `floor`."
                )

    def _say(self, message: str) -> None:
        if self._message:
            self._warnings.remove(self._message)
        self._message = message
        self._warnings.append(message)
