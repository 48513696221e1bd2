"""The recipe's `stages` key: which stages run, and in what order."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

from trainprep import stages
from trainprep._protocol import validated
from trainprep._recipe.targets import instantiate, locate
from trainprep.core._errors import Problems, RecipeError, did_you_mean, problem

if TYPE_CHECKING:
    from trainprep._protocol import Effect, Stage

PLACEMENT = ("before", "after")
_END = "<end>"


@dataclass(frozen=True)
class Step:
    """One stage of a recipe."""

    name: str
    #: A built-in kind, or the `_target_` of a user's stage.
    kind: str
    cls: "type[Stage]"
    options: dict[str, Any]

    @property
    def effect(self) -> "Effect":
        return self.cls.effect

    def create(self) -> "Stage":
        from trainprep._protocol import Stage

        key = f"stages.{self.name}"
        if self.cls.__init__ is Stage.__init__:
            stage = self.cls.__new__(self.cls)
            stage.options = validated(self.cls.Options, self.options, key)
        else:
            stage = instantiate({**self.options, "_target_": self.kind}, key)
        stage.name = self.name
        return stage


def parse_step(name: str, entry: Any) -> Step:
    kind, options = _parts(name, entry)
    is_own = entry.get("_target_") is not None
    cls = _user_class(entry["_target_"], f"stages.{name}") if is_own else stages.stage_class(kind)
    step = Step(name, kind, cls, options)
    step.create()
    return step


def check_step(name: str, entry: Any) -> None:
    """Raise those of `parse_step`'s mistakes that show without torch."""
    kind, options = _parts(name, entry)
    if entry.get("_target_") is None:
        validated(stages.options_of(kind), options, f"stages.{name}")


def _parts(name: str, entry: Any) -> tuple[str, dict[str, Any]]:
    """A stage's kind and its options."""
    key = f"stages.{name}"
    if not isinstance(entry, dict):
        hint = f"Write `{name}: {{}}` for a stage without options, and null to switch one off."
        raise RecipeError(problem(key, f"should be a mapping, got {entry!r:.80}.", hint))
    options = {k: v for k, v in entry.items() if k not in ("kind", "_target_", *PLACEMENT)}
    if entry.get("_target_") is None:
        kind = kind_of(name, entry)
        if kind not in stages.kinds():
            text = f"{entry.get('kind') or name!r} is not a kind of stage."
            hint = "" if "kind" in entry else "A stage with a name of its own needs `kind:`."
            where = f"{key}.kind" if "kind" in entry else key
            raise RecipeError(problem(where, text, did_you_mean(kind, stages.kinds()), hint))
    elif entry.get("kind") is not None:
        raise RecipeError(problem(key, "has both `kind` and `_target_`.", "Keep one of them."))
    return kind_of(name, entry), options


def kind_of(name: str, entry: Any) -> str:
    keys = entry if isinstance(entry, dict) else {}
    return str(keys.get("_target_") or str(keys.get("kind") or name).lower())


def _user_class(target: str, key: str) -> "type[Stage]":
    from trainprep._protocol import Effect, Stage

    key = f"{key}._target_"
    cls = locate(target, key)
    if not (isinstance(cls, type) and issubclass(cls, Stage)):
        raise RecipeError(problem(key, f"{target} is not a subclass of trainprep.Stage."))
    if inspect.isabstract(cls):
        raise RecipeError(problem(key, f"{target} must define plan(model, context)."))
    if cls.effect not in get_args(Effect):
        text = f"{target}.effect is {cls.effect!r}."
        raise RecipeError(problem(key, text, did_you_mean(str(cls.effect), get_args(Effect))))
    return cls


def ordered(entries: dict[str, Any], written: Sequence[str], problems: Problems) -> dict[str, Any]:
    """The stages that are switched on, in running order, with `build` first.

    `written` is the order in the recipe's own file. Composition loses it: a stage that a group
    also defines takes the group's place.
    """
    entries = {name: None if entry == "None" else entry for name, entry in entries.items()}
    own = iter([name for name in written if name in entries])
    names = [next(own) if name in written else name for name in entries]
    kinds = {name: kind_of(name, entries[name]) for name in names}
    builds = [name for name in names if kinds[name] == "build" and entries[name] is not None]
    for name in builds[1:]:
        problems.add(f"stages.{name}", f"is a second build, after {builds[0]!r}.", "Keep one.")
    enabled = [name for name in written if entries.get(name) is not None]
    if builds and builds[0] in enabled[1:]:
        problems.add(f"stages.{builds[0]}", "must be the first stage: the others need its model.")
    if not builds:
        if entries.get("build") is not None:
            problems.add("stages.build", "is the name of the implied build stage.", "Rename it.")
        builds, entries = ["build"], {**entries, "build": {}}
    names = [builds[0], *(name for name in names if name != builds[0]), _END]

    anchors = {}
    for name in names:
        with problems.collect():
            if anchor := _anchor(name, entries.get(name), names, kinds, name in written):
                anchors[name] = anchor
    names = _placed(names, anchors, problems)
    if names[0] != builds[0]:
        problems.add(
            f"stages.{names[0]}", f"cannot run before {builds[0]!r}, which makes the model."
        )
    return {name: entries[name] for name in names if entries.get(name) is not None}


def _anchor(
    name: str, entry: Any, names: list[str], kinds: dict[str, str], written: bool
) -> tuple[str, str] | None:
    sides = [s for s in PLACEMENT if isinstance(entry, dict) and entry.get(s) is not None]
    if not sides:
        return None
    if len(sides) > 1:
        raise RecipeError(problem(f"stages.{name}", "has both `before` and `after`.", "Keep one."))
    side, other = sides[0], str(entry[sides[0]])
    # Presets say `before: verify`, which must suit any recipe, and yield to a written place.
    if (side, other) == ("before", "verify"):
        verifies = [n for n in names if kinds.get(n) == "verify" and n != name]
        other = other if other in names else [_END, *verifies][-1]
        if not written:  # mup scales what a preset draws
            earlier = (n for n in names[: names.index(other)] if n != name)
            other = next((n for n in earlier if kinds.get(n) == "mup"), other)
        if written and names.index(name) < names.index(other):
            return None
    if other not in names:
        hint = did_you_mean(other, (n for n in names if n not in (name, _END)))
        raise RecipeError(problem(f"stages.{name}.{side}", f"there is no stage {other!r}.", hint))
    return side, other


def _placed(names: list[str], anchors: dict[str, tuple[str, str]], problems: Problems) -> list[str]:
    def around(name: str) -> Iterator[str]:
        for side in PLACEMENT:
            if side == "after":
                yield name
            for other in names:
                if anchors.get(other) == (side, name):
                    yield from around(other)

    placed = [each for name in names if name not in anchors for each in around(name)]
    circle = [name for name in names if name not in placed]
    if circle:
        text = f"`before` and `after` form a circle among {', '.join(circle)}."
        problems.add(f"stages.{circle[0]}.{anchors[circle[0]][0]}", text, "Remove one of them.")
    return placed + circle
