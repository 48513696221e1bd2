"""What a check proposes against its findings. The runner tries it before anyone is told of it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Remedy:
    """A change to the recipe, in the keys of init and setattr rules."""

    #: The checks whose findings it may mend.
    checks: frozenset[str]
    #: What it does, as a phrase such as "unfreezes fc".
    note: str
    #: New values for keys of the recipe's own rules, by the names of the stage and the rule.
    edits: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)
    #: New rules, by kind of stage and name. They run after the last stage that changes the model.
    rules: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)

    def __add__(self, other: "Remedy") -> "Remedy":
        edits = {
            rule: self.edits.get(rule, {}) | other.edits.get(rule, {})
            for rule in self.edits | other.edits
        }
        note = "; ".join(dict.fromkeys(filter(None, (self.note, other.note))))
        return Remedy(self.checks | other.checks, note, edits, self.rules | other.rules)

    def __bool__(self) -> bool:
        return bool(self.edits or self.rules)
