"""Reading what was typed as it is written, where YAML or Hydra would take it for something else."""

import re
import unicodedata
from collections.abc import Sequence

import yaml

from trainprep.core._errors import RecipeError, problem

_TAG = "tag:yaml.org,2002:"
_TEXT = f"{_TAG}str"
_SELECTING = r"(stages\.[^.]+\.(rules\.[^.]+|keep|remove)|optimizer\.groups\.[^.]+|inspect)"
#: The keys whose values name layers or stages.
_NAMING = re.compile(
    rf"{_SELECTING}(\.\d+|\.exclude)*(\.(type|path|param)(\.\d+)?)?"
    r"|stages\.[^.]+\.(fetch|feed|before|after)(\.[^.]+)?"
)
# YAML takes these for letters. They come with text that is pasted from a web page.
_ODD = r"[\xa0\u1680\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"
_MISPLACED = re.compile(rf"(^|[:, ]){_ODD}|{_ODD}($|[# ])|^-{_ODD}")
_QUOTE = re.compile("[\u2018\u201c\u201e].*[\u2018\u2019\u201c\u201d]")


def odd_space(text: str) -> str:
    """The name of the first character in `text` that only looks like a space, or nothing."""
    found = re.search(_ODD, text)
    return f"a {unicodedata.name(found[0]).lower()} (U+{ord(found[0]):04X})" if found else ""


def keep_name(name: yaml.ScalarNode) -> None:
    """Have a key such as `on`, `01` or `1.10` stay that text. A plain integer stays a number."""
    kind = name.tag.rpartition(":")[2]
    if kind in ("bool", "float", "null", "value") or (kind == "int" and not _is_plain(name.value)):
        name.tag = _TEXT


def keep_value(value: yaml.ScalarNode, key: str) -> None:
    """Read numbers in base 10, unlike YAML 1.1, and have a layer's name stay as it is spelled."""
    kind, text = value.tag.rpartition(":")[2], value.value
    # Without quotes, a tag or an anchor, which would make it longer than its text.
    bare = value.end_mark.index - value.start_mark.index == len(text)
    if kind in ("int", "float") and ":" in text:
        value.tag = _TEXT
    elif _NAMING.fullmatch(key):
        word = kind == "bool" and text.lower() not in ("true", "false")
        if word or (kind == "int" and not _is_plain(text)):
            value.tag = _TEXT
    elif kind == "int":
        value.value = re.sub(r"^([+-]?)[0_]+(?=\d)", r"\1", text)
    elif bare and re.fullmatch(r"[+-]?\.[0-9]+([eE][+-]?[0-9]+)?", text):
        value.tag = f"{_TAG}float"


def _is_plain(integer: str) -> bool:
    return bool(re.fullmatch(r"0|-?[1-9]\d*", integer))


def slip_in(scalar: yaml.ScalarNode, key: str) -> tuple[str, str] | None:
    """What is wrong with unquoted text that cannot be meant as it reads, and the fix."""
    if scalar.style:
        return None
    if _MISPLACED.search(scalar.value):
        hint = "Replace it with a plain space. If it is meant, put the text in quotes."
        return f"has {odd_space(scalar.value)}.", hint
    if _QUOTE.fullmatch(scalar.value):
        return f"{scalar.value} is in curly quotes.", "Replace them with straight ones: '...'."
    if not is_blank(scalar):
        return None
    # Inside braces, a comma ends the number, and its other digits become a key.
    mark = scalar.start_mark
    end = mark.pointer or 0
    before = str(mark.buffer)[max(end - 40, 0) : end]
    if number := re.search(r":\s+([+-]?\d+(,\d[\d.e+-]*)+)\s*$", before):
        return f"{number[1]} has a comma.", "Write a number as 0.05 or 1000, and a list as [1, 2]."
    if re.search(r":[^.]*(\.\d+)?$", key):
        return f"{key} has no value.", "Put a space after the colon."
    # YAML reads nothing as null, which here would do the opposite of how it looks.
    if re.fullmatch(r"stages\.(?!build$)[^.]+", key):
        return f"{key} has no value.", "Write `{}` to run the stage, or `null` to switch it off."
    if re.fullmatch(r"stages\.[^.]+\.rules\.[^.]+\.(type|path|param)(\.\d+)?", key):
        return f"{key} has no value.", "Name what to select, or leave the key out."
    return None


def is_blank(scalar: yaml.ScalarNode) -> bool:
    return not scalar.value and scalar.tag.endswith(":null")


def check_overrides(overrides: Sequence[str]) -> None:
    """Refuse the overrides that Hydra would misread, or refuse without saying why."""
    for override in overrides:
        key, equals, value = re.sub(r"'[^']*'|\"[^\"]*\"", "''", override).partition("=")
        if space := odd_space(key + value):
            hint = "Replace it with a plain space. If it is meant, put the value in quotes."
            raise RecipeError(problem(override, f"has {space}.", hint))
        if not equals or not _NAMING.fullmatch(key := key.lstrip("+")):
            continue
        if not value.strip():
            raise RecipeError(problem(key, "has no value.", f"To unset it, write {key}=null."))
        for word in re.split(r"[\s,\[\]{}]", value):
            if re.fullmatch(r"[1-9]\d*(_\d+)+", word):
                text = f"{word} would be read as the number {int(word)}."
                raise RecipeError(problem(key, text, f"Quote the path: \"{key}='{word}'\"."))
