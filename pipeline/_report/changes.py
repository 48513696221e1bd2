"""Which rule touched which layer."""

from typing import Any, NamedTuple

from trainprep._report.formats import text
from trainprep._run.manifest import Record

Change = dict[str, Any]

# These keys tell tensors apart, and say nothing of what was done to them.
_WHERE = ("path", "rule", "shape")


class RuleChanges(NamedTuple):
    """What one rule did."""

    rule: str
    paths: list[str]
    #: The paths, by what was done to them.
    groups: dict[str, list[str]]
    #: What all of the groups have in common.
    common: str


def rules_by_path(records: list[Record]) -> dict[str, list[str]]:
    """The rules that touched each path. A layer also gets those that touched its own tensors."""
    touched: dict[str, dict[str, None]] = {}
    for record in records:
        for change in record.get("changes", []):
            path, rule = str(change.get("path") or ""), change.get("rule")
            name = record["name"] if rule is None else f"{record['name']}.{rule}"
            is_tensor = record.get("kind") == "init" or change.get("attribute") == "requires_grad"
            for each in (path, path.rpartition(".")[0]) if is_tensor else (path,):
                touched.setdefault(each, {})[name] = None
    return {path: list(names) for path, names in touched.items()}


def by_rule(changes: list[Change]) -> list[RuleChanges]:
    rules: dict[str, list[Change]] = {}
    for change in changes:
        rules.setdefault(str(change.get("rule") or ""), []).append(change)
    return [_grouped(rule, own) for rule, own in rules.items()]


def _grouped(rule: str, changes: list[Change]) -> RuleChanges:
    paths = [str(change.get("path") or "(the model)") for change in changes]
    groups: dict[str, list[str]] = {}
    for path, change in zip(paths, changes, strict=True):
        groups.setdefault(_described(change), []).append(path)
    common = {k: v for k, v in changes[0].items() if all(c.get(k) == v for c in changes)}
    return RuleChanges(rule, list(dict.fromkeys(paths)), groups, _described(common))


def _described(change: Change) -> str:
    if "old" in change and "new" in change:
        attribute = f"{change['attribute']}: " if "attribute" in change else ""
        return f"{attribute}{text(change['old'])} → {text(change['new'])}"
    rest = (item for item in change.items() if item[0] not in _WHERE)
    return ", ".join(f"{key}: {text(value, 80)}" for key, value in rest)
