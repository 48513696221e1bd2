"""The private names and stack frames of Python itself."""

import ast
import atexit
import importlib.util
import logging
import multiprocessing.util
import traceback
from pathlib import Path
from typing import Any

run_exit_handlers = atexit._run_exitfuncs


def forget_inherited_exit_handlers() -> None:
    """In a fork, keep only the standard library's handlers. The others clean up for the parent."""
    atexit._clear()
    atexit.register(logging.shutdown)
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]


def globals_along(error: BaseException) -> list[dict[str, Any]]:
    """The globals of each function that an error came through, the raising one's last."""
    return [frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)]


def source_of(package: str, *path: str) -> ast.Module:
    """A file of an installed package, parsed but not imported."""
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.origin is not None
    return ast.parse(Path(spec.origin).parent.joinpath(*path).read_bytes())


def exports_of(source: ast.Module) -> list[str]:
    """The names in a module's `__all__`."""
    assigned = (node for node in source.body if isinstance(node, ast.Assign))
    listed = next(node for node in assigned if ast.unparse(node.targets[0]) == "__all__")
    return list(ast.literal_eval(listed.value))
