"""Reading the words that YAML and the command line leave as text."""

import re
from typing import Any


class Refusal(Exception):
    """An attribute cannot take a value. The arguments are the reason, then hints."""


def scalar(text: Any) -> Any:
    """What a word stands for that YAML or the command line left as a string."""
    if not isinstance(text, str):
        return text
    word = re.sub(r"^([+-]?)\.(?=inf|nan)", r"\1", text.strip().lower())
    constants = {"true": True, "false": False, "none": None, "null": None}
    if word in constants:
        return constants[word]
    for number in (int, float):
        try:
            return number(word)
        except ValueError:
            continue
    return text


def flag(value: Any) -> bool:
    value = scalar(value)
    if value not in (True, False):
        raise Refusal(f"should be true or false, got {value!r}.")
    return bool(value)
