"""muP's factors on an optimizer's options."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, optim

from trainprep.core._errors import number

Group = dict[str, Any]


class Factors(NamedTuple):
    """On the base model's rate and eps, for one tensor. `name` is that of its group."""

    name: str = ""
    lr: float = 1.0
    eps: float = 1.0

    @classmethod
    def of(cls, change: Mapping[str, Any], kind: str) -> "Factors":
        """From an entry of the stage's `changes`, for an optimizer of this kind."""
        lr, eps = change[kind], change["eps"] if kind == "adam" else 1.0
        return cls() if lr == eps == 1 else cls(f"{change['rule']}_x{number(lr)}", lr, eps)

    def scaled(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options that muP sets. Rate times weight decay stays as it is."""
        factors = {"lr": self.lr, "eps": self.eps, "weight_decay": 1 / self.lr}
        given = (key for key in factors if options.get(key) is not None)
        scaled = {key: options[key] * factors[key] for key in given}
        return {**scaled, "mup": self.lr}


def kind_of(optimizer: Any) -> str | None:
    """`adam` or `sgd` for a class that has that one's rules."""
    kinds = {"adam": (optim.Adam, optim.AdamW), "sgd": (optim.SGD,)}
    bases = optimizer.__mro__ if isinstance(optimizer, type) else ()
    return next((kind for kind, own in kinds.items() if not set(own).isdisjoint(bases)), None)


def by_factors(
    parameters: Iterable[Tensor], factors: Mapping[int, Factors]
) -> dict[Factors, list[Tensor]]:
    """`factors` are by the parameter's id."""
    members: dict[Factors, list[Tensor]] = {}
    for parameter in parameters:
        members.setdefault(factors.get(id(parameter), Factors()), []).append(parameter)
    return dict(sorted(members.items()))
