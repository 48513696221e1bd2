"""Importing the optional libraries."""

import importlib
from typing import Any

from trainprep.core._errors import RecipeError, problem


def optional(module: str, extra: str, key: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        text = f"needs {module.partition('.')[0]}, which cannot be imported: {error}."
        hint = f"Install it: pip install 'trainprep[{extra}]'"
        raise RecipeError(problem(key, text, hint)) from error
