"""The interpolations that mup's overrides act through, which a saved recipe has resolved."""

from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf

from trainprep._protocol.plain import entries_of, escaped
from trainprep._recipe.steps import Step
from trainprep.core._paths import join


def keep_links(stored: dict[str, Any], written: dict[str, Any], steps: list[Step]) -> None:
    """List them in each mup stage of `stored`, so that it runs again as it is."""
    for at, step in enumerate(steps):
        if step.kind == "mup" and "links" not in step.options:
            parts = {key: written.get(key) for key in ("vars", "model", "inputs")}
            entries = written.get("stages") or {}
            parts["stages"] = {each.name: entries.get(each.name) for each in steps[1:at]}
            if links := dict(_links(parts, "")):
                stored["stages"][step.name]["links"] = escaped(links)


def linked(composed: dict[str, Any], links: dict[str, str]) -> dict[str, Any]:
    """A copy of a saved recipe, with its interpolations back."""
    config = OmegaConf.create(composed)
    for key, text in links.items():
        OmegaConf.update(config, key, text, merge=False)
    data: Any = OmegaConf.to_container(config)
    return dict(data)


def _links(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, (dict, list)):
        for name, member in entries_of(value):
            yield from _links(member, join(key, str(name)))
    elif isinstance(value, str) and "${" in value:
        yield key, value
