"""muP's factors on an optimizer's options."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, optim

from trainprep.core._errors import number

Group = dict[str, Any]
#: Of a group: an optimizer takes `named_parameters()` too.
Member = Tensor | tuple[str, Tensor]


class Factors(NamedTuple):
    """On the base model's options, for one tensor. `name` is that of its group."""

    name: str = ""
    lr: float = 1.0
    eps: float = 1.0
    #: On a weight decay that Adam adds to the gradient. None for another optimizer.
    l2: float | None = None

    @classmethod
    def of(cls, change: Mapping[str, Any], optimizer: type, kind: str) -> "Factors":
        """From an entry of the stage's `changes`, for a class with the rules of this kind."""
        lr, eps = change[kind], change["eps"] if kind == "adam" else 1.0
        # It has to keep its share of the gradient, whose size SGD's factor makes up for.
        adds_decay = issubclass(optimizer, optim.Adam) and not issubclass(optimizer, optim.AdamW)
        l2 = 1 / change["sgd"] if adds_decay else None
        if lr == eps == 1 and l2 in (None, 1):
            return cls()
        return cls(f"{change['rule']}_x{number(lr)}", lr, eps, l2)

    def scaled(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options that muP sets. But for `l2`, rate times weight decay stays as it is."""
        l2 = None if options.get("decoupled_weight_decay") else self.l2
        factors = {"lr": self.lr, "eps": self.eps, "weight_decay": l2 or 1 / self.lr}
        given = (key for key in factors if options.get(key) is not None)
        scaled = {key: options[key] * factors[key] for key in given}
        return {**scaled, "mup": self.lr}


def kind_of(optimizer: Any) -> str | None:
    """`adam` or `sgd` for a class that has that one's rules."""
    kinds = {"adam": (optim.Adam, optim.AdamW), "sgd": (optim.SGD,)}
    bases = optimizer.__mro__ if isinstance(optimizer, type) else ()
    return next((kind for kind, own in kinds.items() if not set(own).isdisjoint(bases)), None)


def by_factors(
    parameters: Iterable[Member], factors: Mapping[int, Factors]
) -> dict[Factors, list[Member]]:
    """`factors` are by the parameter's id."""
    members: dict[Factors, list[Member]] = {}
    for member in parameters:
        parameter = member[1] if isinstance(member, tuple) else member
        members.setdefault(factors.get(id(parameter), Factors()), []).append(member)
    return dict(sorted(members.items()))
