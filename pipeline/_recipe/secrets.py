"""Keeping the values of environment variables out of what is saved."""

import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from html.entities import codepoint2name
from typing import Any

from trainprep._protocol.plain import map_leaves
from trainprep.core._errors import Problem, RecipeError, problem

#: The values of variables, by name.
Environment = Mapping[str, str]

_MARK = re.compile(r"\$\{oc\.env:(\w+)(?:\|(lower|upper))?\}")
_CREDENTIAL = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|(^|_)PASS|CREDENTIALS?|(API|ACCESS|PRIVATE)_?KEY)(_|$)", re.I
)
_NUMBER = re.compile(r"[+-]?\d{0,11}(\.\d*)?(e[+-]?\d+)?", re.I)
_WORDS = re.compile(r"[a-z]{1,12}\d{0,3}([._][a-z]{0,12}\d{0,3})*", re.I)
_URL_PASSWORD = re.compile(r"://[^/:@]*:([^/]+)@")
_NAME = re.compile(r"[\w.][\w./]*")
# These hold trainprep's own words and the model's paths, which a value may equal by chance.
_NAMING = {"path", "name", "kind", "effect", "status", "rule", "check", "severity", "mode"}


def named_in(text: str) -> dict[str, str]:
    """The variables that are set, of those that the text of a config refers to."""
    names = re.findall(r"oc\.env:\s*(\w+)", text)
    return {name: os.environ[name] for name in names if name in os.environ}


def secrets_of(environment: Environment) -> dict[str, str]:
    """The variables whose values are worth changing a library's file for, or warning of."""
    exists = os.path.exists  # Path.exists raises for a value that is too long for a name
    rare = ((name, value) for name, value in environment.items() if not _is_ordinary(name, value))
    return {name: value for name, value in rare if _CREDENTIAL.search(name) or not exists(value)}


def _is_ordinary(name: str, value: str) -> bool:
    if _CREDENTIAL.search(name):
        return len(value) < 4
    return len(value) < 8 or bool(_NUMBER.fullmatch(value) or _WORDS.fullmatch(value))


def _escapes(letter: str) -> str:
    """A regex for a character as it is, and as repr, JSON, YAML, URLs and HTML write it."""
    if letter.isascii() and letter.isalnum():
        return letter
    code, raw = ord(letter), letter.encode("utf-8", "surrogatepass")
    units = letter.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    forms = [
        "".join(rf"(?:%(?:25)?|\\+x){byte:02x}" for byte in raw),
        "".join(rf"\\+u{unit}" for unit in units),
        rf"\\+[xU]0*{code:x}",
        rf"&(?:amp;)?(?:#0*{code}|#x0*{code:x}|{codepoint2name.get(code, 'apos')});",
    ]
    plain = {
        "\\": r"\\{1,4}",
        "'": r"\\*''?",
        " ": r"\s+|\+",
        "\n": r"\n|\\+n",
        "\r": r"\r|\\+r",
        "\t": r"\t|\\+t",
    }
    forms.append(plain.get(letter) or r"\\*" * (letter in '"/') + re.escape(letter))
    return f"(?:{'|'.join(forms)})"


@lru_cache(maxsize=64)
def _spellings(value: str) -> re.Pattern[str]:
    """The value in any case and escaping; also its lines, a URL's password, and a long start."""
    passwords = [word for word in _URL_PASSWORD.findall(value) if not _is_ordinary("", word)]
    parts = [line for line in map(str.strip, value.splitlines()) if len(line) >= 8] + passwords
    forms = ["".join(map(_escapes, each)) for each in dict.fromkeys([value, *parts])]
    if len(value) > 64:  # messages cut long values short
        forms.append("".join(map(_escapes, value[:64])) + r"[^\s'\"]*")
    return re.compile("|".join(forms), re.IGNORECASE)


def hidden(text: str, environment: Environment, *, reversible: bool = False) -> str:
    """`text` with `${oc.env:NAME}` for each value. What is `reversible`, `revealed` undoes."""
    for name, value in sorted(environment.items(), key=lambda each: -len(each[1])):
        mark, ordinary = f"${{oc.env:{name}}}", _is_ordinary(name, value)
        if ordinary and (len(value) < 8 or _NUMBER.fullmatch(value)):
            text = mark if text == value and len(value) >= 4 else text
            continue
        parts = re.split(r"(\$\{oc\.env:[\w|]+\})", text)  # a name may hold a value
        for at in range(0, len(parts), 2):
            if not (ordinary or reversible):
                parts[at] = _spellings(value).sub(mark, parts[at])
                continue
            marks = {value.upper(): "|upper", value.lower(): "|lower", value: ""}
            parts[at] = re.sub("|".join(map(re.escape, marks)), _marker(name, marks), parts[at])
        text = "".join(parts)
    return text


def _marker(name: str, marks: dict[str, str]) -> Callable[[re.Match[str]], str]:
    return lambda match: f"${{oc.env:{name}{marks[match[0]]}}}"


def revealed(text: str, value_of: Callable[[str], str | None]) -> str:
    def value(match: re.Match[str]) -> str:
        if (found := value_of(match[1])) is None:
            return match[0]
        return {"lower": found.lower(), "upper": found.upper()}.get(match[2], found)

    return _MARK.sub(value, text)


def redacted(data: Any, environment: Environment, *, reversible: bool = False) -> Any:
    """trainprep's own plain data, such as a manifest, without the environment's values."""
    if not environment:
        return data
    if isinstance(data, Problem):
        text, *hints = redacted([data.text, *data.hints], environment)
        return problem(redacted(data.key, environment), text, *hints, code=data.code)
    if isinstance(data, list):
        return [redacted(item, environment, reversible=reversible) for item in data]
    if not isinstance(data, dict):
        return hidden(data, environment, reversible=reversible) if isinstance(data, str) else data

    def visit(value: Any, naming: bool, reversible: bool) -> Any:
        if naming and isinstance(value, str) and _NAME.fullmatch(value):
            rare = {n: v for n, v in environment.items() if len(v) >= 8 and not _is_ordinary(n, v)}
            return hidden(value, rare, reversible=reversible)
        return redacted(value, environment, reversible=reversible)

    return {
        key if reversible else visit(key, True, False): visit(
            value, key in _NAMING, reversible or key == "plan"
        )
        for key, value in data.items()
    }


def unredacted(plan: Any, key: str) -> Any:
    """Undo `redacted` for a stored plan, from this process's environment."""

    def value_of(name: str) -> str:
        if name not in os.environ:
            text = f"was saved with a value from the environment variable {name}."
            raise RecipeError(problem(key, text, "Set that variable."))
        return os.environ[name]

    return map_leaves(plan, lambda v: revealed(v, value_of) if isinstance(v, str) else v)
